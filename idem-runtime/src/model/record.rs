//! What a record's data holds, in format version 3. `docs/formats.md` describes it.

use std::time::Duration;

use bytes::Bytes;

use super::{
    RunState, SpentCause,
    identity::ReplayScopeDigest,
    name::Name,
    provider_keys::{Epoch, Seed},
    resumption::Resumption,
    steps::StepName,
    storage_key::{OwnerToken, StorageKey},
    time::{UnixTime, millis},
};
use crate::support::binary::{Digest, Reader, Sink};

pub(crate) const VERSION: u8 = 3;
/// Added to the state's byte, so that no change to one byte makes an encrypted record a plain one.
pub(crate) const ENCRYPTED_STATE: u8 = 0x10;
/// One of these is a head's last byte.
pub(crate) const PLAIN: u8 = b'p';
pub(crate) const ENCRYPTED: u8 = b'x';

/// A state's byte is its place here. Only the store's lease tells that a record is running.
const STORED_STATES: [RunState; 7] = [
    RunState::Unfinished,
    RunState::InDoubt,
    RunState::Parked,
    RunState::Failed,
    RunState::Free,
    RunState::Spent,
    RunState::Completed,
];

/// The `ttl` of a record that never expires. Every store and clock can hold it.
pub(crate) const FOREVER: Duration = Duration::from_hours(36_500 * 24);

pub(crate) fn is_forever(time_left: Duration) -> bool {
    time_left > FOREVER / 2
}

pub(crate) fn state_byte(state: RunState) -> u8 {
    STORED_STATES.iter().position(|stored| *stored == state).unwrap_or(0) as u8
}

/// The state that data of this version was written with.
pub(crate) fn stored_state(data: &[u8]) -> Option<RunState> {
    let [VERSION, state, ..] = data else { return None };
    STORED_STATES.get(usize::from(state & !ENCRYPTED_STATE)).copied()
}

/// Two digests of one request.
#[derive(Clone, Copy, Default)]
pub(crate) struct Fingerprint {
    /// Of the body's bytes, which no deploy can change.
    pub(crate) exact: Digest,
    /// Of the values in the body, which no respelling can change.
    pub(crate) canonical: Digest,
}

impl Fingerprint {
    pub(crate) fn matches(&self, other: &Self) -> bool {
        self.exact == other.exact || self.canonical == other.canonical
    }
}

/// Which operation a record belongs to.
#[derive(Clone, Default)]
pub(crate) struct Stamp {
    /// When it first claimed its key. Its steps carry this too.
    pub(crate) birth: UnixTime,
    pub(crate) fingerprint: Fingerprint,
    pub(crate) replay_scope: Option<ReplayScopeDigest>,
    pub(crate) name: Name,
    /// Its endpoint's. Zero in an earlier release's record.
    pub(crate) ttl: Duration,
    pub(crate) epoch: Epoch,
}

impl Stamp {
    pub(crate) fn seed(&self, key: &StorageKey) -> Seed {
        Seed::new(key.identity, self.fingerprint.canonical, self.epoch)
    }

    /// A response has a status, and a job's result has none.
    pub(crate) fn result(&self, status: Option<u16>, payload_size: usize) -> Draft {
        let data = RecordData { status, ..RecordData::new(RunState::Completed, self.clone()) };
        Draft(data.head(payload_size))
    }

    pub(crate) fn spent(&self, cause: SpentCause, status: Option<u16>) -> Bytes {
        let spent = RecordData::new(RunState::Spent, self.clone());
        RecordData { status, cause: Some(cause), ..spent }.encode()
    }
}

/// Where an earlier release kept an operation's steps, until a run has brought them into the record.
#[derive(Clone)]
pub(crate) struct OldJournal {
    pub(crate) owner: OwnerToken,
    /// How many entries it is known to have had. They expire, and must not go missing unnoticed.
    pub(crate) entries: u32,
    /// Those that the record itself held.
    pub(crate) events: Bytes,
}

#[derive(Clone)]
pub(crate) struct RecordData {
    pub(crate) state: RunState,
    pub(crate) stamp: Stamp,
    /// Of its response, or of its last run's.
    pub(crate) status: Option<u16>,
    /// Why it is spent, or how its last run ended. `None` while that run has not said.
    pub(crate) cause: Option<SpentCause>,
    pub(crate) runs: u32,
    /// A step may have had an effect.
    pub(crate) has_effects: bool,
    /// `None` unless its request is saved, for the resumer.
    pub(crate) resumption: Option<Resumption>,
    // Encryption hides the rest.
    pub(crate) failed_step: Option<StepName>,
    pub(crate) old_journal: Option<OldJournal>,
    /// The result or the saved request, as its door wrote it.
    pub(crate) payload: Bytes,
}

impl RecordData {
    pub(crate) fn new(state: RunState, stamp: Stamp) -> Self {
        Self {
            state,
            stamp,
            status: None,
            cause: None,
            runs: 0,
            has_effects: false,
            resumption: None,
            failed_step: None,
            old_journal: None,
            payload: Bytes::new(),
        }
    }

    /// Its last run never said how it ended: it died, or is only late.
    pub(crate) fn is_cut_off(&self) -> bool {
        self.state.is_open() && self.cause.is_none()
    }

    /// How many of its runs have crashed, given that no run holds it now.
    pub(crate) fn crashes(&self) -> u32 {
        let earlier = self.resumption.map_or(0, |resumption| resumption.crashes);
        earlier.saturating_add(self.is_cut_off().into())
    }

    /// How long the record is kept once no run holds it.
    pub(crate) fn ttl(&self) -> Duration {
        match self.state {
            RunState::InDoubt | RunState::Parked => FOREVER,
            RunState::Unfinished if self.has_effects || self.resumption.is_some() => FOREVER,
            _ => self.stamp.ttl,
        }
    }

    pub(crate) fn encode(&self) -> Bytes {
        let mut data = self.head(self.payload.len());
        if self.state != RunState::Completed {
            data.field(self.failed_step.as_ref().map_or(&[], StepName::encoded));
            data.byte(self.old_journal.is_some().into());
            if let Some(OldJournal { owner, entries, events }) = &self.old_journal {
                data.raw(&owner.to_bytes());
                data.number((*entries).into());
                data.field(events);
            }
        }
        data.raw(&self.payload);
        data.into()
    }

    fn head(&self, room: usize) -> Vec<u8> {
        let (stamp, mut data) = (&self.stamp, Vec::with_capacity(160 + room));
        data.raw(&[VERSION, state_byte(self.state)]);
        data.number(stamp.birth.0);
        data.raw(&stamp.fingerprint.exact);
        data.raw(&stamp.fingerprint.canonical);
        data.field(stamp.replay_scope.as_ref().map_or(&[], |digest| digest));
        data.field(stamp.name.encoded());
        data.number(millis(stamp.ttl));
        data.number(stamp.epoch.0);
        data.number(self.status.unwrap_or(0).into());
        data.byte(self.cause.map_or(0, |cause| cause as u8));
        data.number(self.runs.into());
        data.raw(&[self.has_effects.into(), self.resumption.is_some().into()]);
        if let Some(resumption) = &self.resumption {
            resumption.write(&mut data);
        }
        data.byte(PLAIN);
        data
    }

    /// Fills in what follows the head.
    pub(crate) fn read_secret(&mut self, secret: Bytes) -> Option<()> {
        let mut reader = Reader(&secret);
        if self.state != RunState::Completed {
            let failed_step = reader.shared_field(&secret)?;
            self.failed_step = (!failed_step.is_empty()).then(|| StepName::stored(failed_step));
            if reader.flag()? {
                self.old_journal = Some(OldJournal {
                    owner: OwnerToken::from_bytes(reader.array()?),
                    entries: reader.number()?.try_into().ok()?,
                    events: reader.shared_field(&secret)?,
                });
            }
        }
        self.payload = secret.slice_ref(reader.0);
        Some(())
    }
}

/// A record as far as it can be read without a key, or from the start of its data.
pub(crate) struct Head {
    pub(crate) data: RecordData,
    pub(crate) length: usize,
    pub(crate) is_encrypted: bool,
}

pub(crate) fn read_head(bytes: &[u8]) -> Option<Head> {
    let (state, mut reader) = (stored_state(bytes)?, Reader(bytes));
    let is_encrypted = reader.array::<2>()?[1] & ENCRYPTED_STATE != 0;
    let stamp = Stamp {
        birth: UnixTime(reader.number()?),
        fingerprint: Fingerprint { exact: reader.array()?, canonical: reader.array()? },
        replay_scope: read_replay_scope(&mut reader)?,
        name: Name::stored(reader.field()?),
        ttl: Duration::from_millis(reader.number()?).min(FOREVER),
        epoch: Epoch(reader.number()?),
    };
    let data = RecordData {
        status: read_status(&mut reader)?,
        cause: match reader.byte()? {
            0 if state != RunState::Spent => None,
            code => Some(SpentCause::from_code(code)?),
        },
        runs: reader.number()?.try_into().ok()?,
        has_effects: reader.flag()?,
        resumption: if reader.flag()? { Some(Resumption::read(&mut reader)?) } else { None },
        ..RecordData::new(state, stamp)
    };
    let is_whole = reader.byte()? == if is_encrypted { ENCRYPTED } else { PLAIN };
    is_whole.then(|| Head { data, length: bytes.len() - reader.0.len(), is_encrypted })
}

pub(super) fn read_replay_scope(reader: &mut Reader<'_>) -> Option<Option<ReplayScopeDigest>> {
    match reader.field()? {
        [] => Some(None),
        digest => digest.try_into().ok().map(Some),
    }
}

pub(super) fn read_status(reader: &mut Reader<'_>) -> Option<Option<u16>> {
    let status = u16::try_from(reader.number()?).ok()?;
    Some((status != 0).then_some(status))
}

/// A result's record, to which its door appends the payload.
pub(crate) struct Draft(Vec<u8>);

impl Draft {
    pub(crate) fn finish(self) -> Bytes {
        self.0.into()
    }
}

impl Sink for Draft {
    fn raw(&mut self, bytes: &[u8]) {
        self.0.raw(bytes);
    }
}

/// The largest response body, value or saved request that is stored.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ResultLimit(usize);

impl ResultLimit {
    pub(crate) fn bytes(count: usize) -> Self {
        Self(count)
    }

    pub(crate) fn in_bytes(self) -> usize {
        self.0
    }

    pub(crate) fn check(self, size: usize) -> Result<(), SpentCause> {
        if size > self.0 { Err(SpentCause::TooLarge) } else { Ok(()) }
    }
}
