//! Reads what earlier releases stored: format versions 1 and 2, and their journals of steps.
//! Nothing writes these. `docs/formats.md` describes them.

use bytes::Bytes;

use super::{
    OwnerToken, RunState, SpentCause, StorageKey,
    name::{Kind, Name},
    record::{Fingerprint, Head, OldJournal, RecordData, Stamp, read_replay_scope, read_status},
    time::UnixTime,
};
use crate::support::binary::{Hasher, Purpose, Reader, ShortBytes, Sink};

const PLAIN: u8 = 1;
const ENCRYPTED: u8 = 2;
const ENCRYPTED_ENDING: u8 = 0x10;

const RUNNING: u8 = 0;
const RESULT: u8 = 1;
const SPENT: u8 = 2;
const WITH_STEPS: u8 = 3;

/// No spent record was longer, so a search for those need not fetch any other.
#[cfg(any(feature = "postgres-base", feature = "sqlite-base"))]
pub(crate) const LARGEST_SPENT: usize = 512;

const EVENTS: u8 = b'e';
const SEAL: u8 = b's';
pub(crate) const ENCRYPTED_ENTRY: u8 = b'x';
/// It held a key for a moment, while an entry was written or a record deleted.
const PLACEHOLDER: u8 = 0;

/// Each stands for two bits of a job's name.
const BLANKS: [u8; 4] = *b" \t\n\r";
const REPLAY_HEADERS: [&[u8]; 2] = [b"idempotent-replay", b"idempotent-replayed"];
/// Comes before the name in a replay header that the service had named itself.
const OWN_HEADER_MARK: &[u8] = b"idem-name=";

pub(crate) fn is_earlier(data: &[u8]) -> bool {
    matches!(data, [PLAIN | ENCRYPTED, ..])
}

/// Whether a record is part of a journal, and so no request's own.
pub(crate) fn is_entry(data: &[u8]) -> bool {
    matches!(data, [EVENTS | ENCRYPTED_ENTRY, ..] | [SEAL | PLACEHOLDER])
}

pub(crate) fn read_head(bytes: &[u8]) -> Option<Head> {
    let mut reader = Reader(bytes);
    let (is_encrypted, mark) = match reader.byte()? {
        PLAIN => (false, 0),
        ENCRYPTED => (true, ENCRYPTED_ENDING),
        _ => return None,
    };
    let stamp = Stamp {
        birth: UnixTime(reader.number()?),
        fingerprint: Fingerprint { exact: reader.array()?, canonical: reader.array()? },
        replay_scope: read_replay_scope(&mut reader)?,
        ..Stamp::default()
    };
    let mut data = RecordData::new(RunState::Unfinished, stamp);
    let ending = reader.byte()? ^ mark;
    match ending {
        RUNNING => data.runs = 1,
        WITH_STEPS => (data.runs, data.has_effects) = (1, true),
        RESULT => (data.state, data.status) = (RunState::Completed, read_status(&mut reader)?),
        SPENT => {
            (data.state, data.status) = (RunState::Spent, read_status(&mut reader)?);
            data.cause = Some(SpentCause::from_code(reader.byte()?)?);
        }
        _ => return None,
    }
    data.stamp.name = match (is_encrypted, ending, data.status) {
        (true, ..) | (_, WITH_STEPS, _) => Name::stored(reader.field()?),
        (_, RESULT, None) => name_in_blanks(&mut reader),
        (_, RESULT, Some(_)) => name_in_header(reader.0).map(|(name, _)| name).unwrap_or_default(),
        _ => Name::stored(reader.field().unwrap_or_default()),
    };
    Some(Head { data, length: bytes.len() - reader.0.len(), is_encrypted })
}

/// Fills in what follows the head of `owner`'s record.
pub(crate) fn read_secret(data: &mut RecordData, owner: OwnerToken, secret: Bytes) {
    if data.has_effects {
        data.old_journal = Some(OldJournal { owner, entries: 0, events: secret });
    } else if data.state == RunState::Completed {
        let rest = data.status.and_then(|_| name_in_header(&secret));
        let without_name = rest.map(|(_, rest)| [&secret[..1], rest].concat().into());
        data.payload = without_name.unwrap_or(secret);
    }
}

/// A response had its name as its first header. Also gives what follows that header.
fn name_in_header(payload: &[u8]) -> Option<(Name, &[u8])> {
    // The headers follow the byte for the encoding.
    let mut reader = Reader(payload.get(1..)?);
    let (header, value) = (reader.field().filter(|header| !header.is_empty())?, reader.field()?);
    let name = match REPLAY_HEADERS.contains(&header) {
        true => value,
        false => value.strip_prefix(OWN_HEADER_MARK)?,
    };
    name.starts_with(&[Kind::Route as u8]).then(|| (Name::stored(name), reader.0))
}

/// A job's result had its name in blanks before the JSON.
fn name_in_blanks(reader: &mut Reader<'_>) -> Name {
    let byte = |blanks: &[u8; 4]| {
        blanks.iter().try_fold(0, |byte, blank| {
            Some(byte << 2 | BLANKS.iter().position(|known| known == blank)? as u8)
        })
    };
    let name: ShortBytes = reader.0.as_chunks().0.iter().map_while(byte).collect();
    reader.0 = &reader.0[name.len() * 4..];
    Name::stored(&name)
}

/// Each entry was a record of its own, under this key.
pub(crate) fn entry_key(record: &StorageKey, owner: OwnerToken, place: u32) -> StorageKey {
    let mut hasher = Hasher::new(Purpose::Journal);
    hasher.raw(&record.identity);
    hasher.raw(&owner.to_bytes());
    let mut identity = hasher.finish();
    identity[28..].copy_from_slice(&place.to_be_bytes());
    StorageKey { identity, ..record.clone() }
}

pub(crate) enum Entry {
    Events(Bytes),
    /// The journal ends here.
    Seal,
}

pub(crate) fn read_entry(plain: &Bytes) -> Option<Entry> {
    match plain[..] {
        [EVENTS, ..] => Some(Entry::Events(plain.slice(1..))),
        [SEAL] => Some(Entry::Seal),
        _ => None,
    }
}
