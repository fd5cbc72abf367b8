//! The calls that `records.lua` takes, and its replies.

use std::{fmt, io::Write, sync::LazyLock, time::Duration};

use bytes::Bytes;
use redis::{Cmd, Pipeline, RedisResult, RedisWrite, Script, Value};

use super::{connection::no_reply, quick_claim::QuickClaims};
use crate::{
    backends::large::LARGE,
    model::RunState,
    store::{
        Claim, Departure, OwnerToken, Query, Record, RecordState, StepRange, StorageKey, StoreError,
    },
};

const SOURCE: &str = include_str!("records.lua");
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));
const TTL_DIGITS: usize = 13;
/// What comes before the data: a letter, the owner and the ttl.
const LONGEST_PREAMBLE: usize = 1 + 16 + TTL_DIGITS;

/// An action on one key. A proxy may send a command wherever its first key lives, so no command
/// ever has two.
#[derive(Clone)]
pub(super) struct KeyCall {
    pub(super) key: Target,
    pub(super) action: Action,
    /// A cluster is moving the key's slot, and the node that receives it wants `ASKING` first.
    pub(super) is_asking: bool,
}

#[derive(Clone)]
pub(super) enum Target {
    Record(StorageKey),
    Index,
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Record(key) => key.fmt(f),
            Self::Index => f.write_str("idempotency:unfinished"),
        }
    }
}

#[derive(Clone)]
pub(super) enum IndexAction {
    Add { score: u64, member: String },
    AddEvenIfFull { score: u64, member: String },
    Remove(String),
    Read { from: String, count: usize },
}

#[derive(Clone)]
pub(super) enum Action {
    Index(IndexAction),
    Claim(Lease),
    QuickClaim(Lease),
    TakeOver {
        lease: Lease,
        previous: OwnerToken,
    },
    Renew {
        owner: OwnerToken,
        lease: Duration,
        ttl: Duration,
    },
    Complete {
        owner: OwnerToken,
        data: Bytes,
        ttl: Duration,
    },
    AppendStep {
        owner: OwnerToken,
        place: u32,
        data: Bytes,
    },
    ReadSteps(OwnerToken, StepRange),
    Replace {
        lease: Lease,
        previous: OwnerToken,
    },
    Amend {
        previous: OwnerToken,
        owner: OwnerToken,
        data: Bytes,
        ttl: Duration,
    },
    /// Reads the start of a record and its lifetime, for a listing.
    Peek {
        only_in_progress: bool,
    },
    Release(OwnerToken),
    Forget(OwnerToken),
    Get,
    /// Reads a large result with a plain `GET`, which spares the server the copy into Lua.
    GetLarge,
}

/// What a claim writes.
#[derive(Clone)]
pub(super) struct Lease {
    owner: OwnerToken,
    data: Bytes,
    length: Duration,
    ttl: Duration,
    state: RunState,
    departure: Departure,
}

impl Lease {
    pub(super) fn queued(claim: &Claim) -> Self {
        claim.departure.queue();
        Self {
            owner: claim.owner,
            data: claim.data.clone(),
            length: claim.lease,
            ttl: claim.ttl,
            state: claim.state,
            departure: claim.departure.clone(),
        }
    }

    fn append_to(&self, command: &mut Cmd) {
        self.append_record_to(command).arg(self.lifetime());
    }

    fn append_as_successor_to(&self, command: &mut Cmd, previous: OwnerToken) {
        self.append_to(command.arg(&previous.to_bytes()));
        command.arg(if self.state == RunState::Free { "drop" } else { "keep" });
    }

    fn append_record_to<'a>(&self, command: &'a mut Cmd) -> &'a mut Cmd {
        append_joined(command, &[b"P", &self.owner.to_bytes(), &ttl_digits(self.ttl), &self.data]);
        command
    }

    fn lifetime(&self) -> u64 {
        millis(self.length) + millis(self.ttl)
    }
}

/// How a command names the script.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Naming {
    Hash,
    /// For a server that lacks it. Unlike `SCRIPT LOAD`, this reaches the key's own server
    /// through any proxy.
    Source,
}

impl KeyCall {
    /// The bytes of data that it sends.
    pub(super) fn size(&self) -> usize {
        match &self.action {
            Action::Claim(lease)
            | Action::QuickClaim(lease)
            | Action::TakeOver { lease, .. }
            | Action::Replace { lease, .. } => lease.data.len(),
            Action::Complete { data, .. }
            | Action::AppendStep { data, .. }
            | Action::Amend { data, .. } => data.len(),
            _ => 0,
        }
    }

    /// The lease that it asks for, if winning would start a run.
    pub(super) fn claim(&self) -> Option<&Lease> {
        match &self.action {
            Action::Claim(lease) | Action::QuickClaim(lease) | Action::TakeOver { lease, .. } => {
                Some(lease)
            }
            _ => None,
        }
    }

    /// `false` for a claim that was abandoned, and must not be sent.
    pub(super) fn depart(&self) -> bool {
        self.claim().is_none_or(|lease| lease.departure.depart())
    }

    pub(super) fn add_to(&self, commands: &mut Pipeline, naming: Naming) {
        if let Action::QuickClaim(_) = self.action {
            let mut read = Cmd::with_capacity(4, 160);
            read.arg("GETRANGE").write_arg_fmt(&self.key);
            read.arg("0").arg(LARGE);
            commands.add_command(read);
        } else if self.is_asking {
            commands.cmd("ASKING");
        }
        commands.add_command(self.command(naming));
    }

    /// Takes the answers to the commands that [`add_to`](Self::add_to) added.
    pub(super) fn take_reply(
        &self,
        answers: &mut impl Iterator<Item = RedisResult<Value>>,
        quick_claims: &QuickClaims,
    ) -> RedisResult<Value> {
        let mut after = |skipped| answers.nth(skipped).unwrap_or_else(no_reply);
        match self.action {
            Action::QuickClaim(_) => quick_claims.decide(after(0), after(0)),
            Action::GetLarge | Action::Index(_) => after(self.is_asking.into()),
            _ => {
                let answer = after(self.is_asking.into());
                quick_claims.note_script(&answer);
                answer
            }
        }
    }

    fn command(&self, naming: Naming) -> Cmd {
        let mut command = Cmd::with_capacity(8, 256 + self.size());
        match (&self.action, naming) {
            (Action::GetLarge, _) => command.arg("GET"),
            (Action::QuickClaim(_), _) => command.arg("SET"),
            (Action::Index(IndexAction::Add { .. }), _) => command.arg("ZADD"),
            (Action::Index(IndexAction::Remove(_)), _) => command.arg("ZREM"),
            (Action::Index(IndexAction::Read { .. }), _) => command.arg("ZRANGEBYSCORE"),
            (_, Naming::Hash) => command.arg("EVALSHA").arg(SCRIPT.get_hash()).arg("1"),
            (_, Naming::Source) => command.arg("EVAL").arg(SOURCE).arg("1"),
        };
        command.write_arg_fmt(&self.key);
        match &self.action {
            Action::Claim(lease) => lease.append_to(command.arg("claim").arg(LARGE)),
            Action::QuickClaim(lease) => {
                lease.append_record_to(&mut command).arg("PX").arg(lease.lifetime()).arg("NX");
            }
            Action::TakeOver { lease, previous } => {
                lease.append_as_successor_to(command.arg("take_over"), *previous);
            }
            Action::Renew { owner, lease, ttl } => {
                command.arg("renew").arg(&owner.to_bytes()).arg(&ttl_digits(*ttl));
                command.arg(millis(*lease) + millis(*ttl));
            }
            Action::Replace { lease, previous } => {
                lease.append_as_successor_to(command.arg("replace"), *previous);
            }
            Action::AppendStep { owner, place, data } => {
                command.arg("append_step").arg(&owner.to_bytes()).arg(&data[..]).arg(place);
            }
            Action::ReadSteps(owner, StepRange::From(first)) => {
                command.arg("read_steps").arg(&owner.to_bytes()).arg(first).arg(StepRange::PAGE);
            }
            Action::ReadSteps(owner, StepRange::Last) => {
                command.arg("last_step").arg(&owner.to_bytes()).arg("").arg(StepRange::HEAD);
            }
            Action::Index(IndexAction::Add { score, member }) => _ = command.arg(score).arg(member),
            Action::Index(IndexAction::AddEvenIfFull { score, member }) => {
                command.arg("index").arg(score).arg(member);
            }
            Action::Index(IndexAction::Remove(member)) => _ = command.arg(member),
            Action::Index(IndexAction::Read { from, count }) => {
                command.arg(from).arg(&["+inf", "WITHSCORES", "LIMIT", "0"]).arg(count);
            }
            Action::Complete { owner, data, ttl } => {
                command.arg("complete").arg(&owner.to_bytes());
                append_joined(&mut command, &[b"C", &owner.to_bytes(), data]);
                command.arg(millis(*ttl));
            }
            Action::Amend { previous, owner, data, ttl } => {
                command.arg("amend").arg(&previous.to_bytes());
                append_joined(&mut command, &[b"C", &owner.to_bytes(), data]);
                command.arg(millis(*ttl));
            }
            Action::Peek { only_in_progress } => {
                command.arg("peek").arg(LONGEST_PREAMBLE + Query::DATA_NEEDED);
                command.arg(if *only_in_progress { "P" } else { "PC" });
            }
            Action::Release(owner) => _ = command.arg("release").arg(&owner.to_bytes()),
            Action::Forget(owner) => _ = command.arg("forget").arg(&owner.to_bytes()),
            Action::Get => _ = command.arg("get").arg(LARGE),
            Action::GetLarge => {}
        }
        command
    }
}

fn append_joined(command: &mut Cmd, pieces: &[&[u8]]) {
    let mut argument = command.writer_for_next_arg();
    for piece in pieces {
        // It writes to memory.
        argument.write_all(piece).ok();
    }
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis().min(10_u128.pow(TTL_DIGITS as u32) - 1) as u64
}

fn ttl_digits(ttl: Duration) -> [u8; TTL_DIGITS] {
    let (mut digits, mut number) = ([b'0'; TTL_DIGITS], itoa::Buffer::new());
    let number = number.format(millis(ttl));
    digits[TTL_DIGITS - number.len()..].copy_from_slice(number.as_bytes());
    digits
}

pub(super) enum ScriptReply {
    Done,
    NotDone,
    Found(Record),
    /// This owner completed the record, with a result that [`Action::GetLarge`] must fetch.
    FoundLarge(OwnerToken),
}

impl ScriptReply {
    pub(super) fn read(value: Value) -> Result<Self, StoreError> {
        match value {
            Value::Int(0) | Value::Nil => Some(Self::NotDone),
            Value::Int(1) => Some(Self::Done),
            Value::BulkString(stored) => record(stored, RecordState::Leased).map(Self::Found),
            Value::Array(pair) => Self::read_labelled(pair),
            _ => None,
        }
        .ok_or_else(StoreError::unreadable)
    }

    fn read_labelled(pair: Vec<Value>) -> Option<Self> {
        let [Value::BulkString(label), Value::BulkString(stored)] =
            <[Value; 2]>::try_from(pair).ok()?
        else {
            return None;
        };
        let record = record(stored, RecordState::LeaseEnded)?;
        match &label[..] {
            b"lease_ended" => Some(Self::Found(record)),
            b"large" => Some(Self::FoundLarge(record.owner)),
            _ => None,
        }
    }
}

/// The reply to [`Action::Peek`]. `None` if the key has no such record.
pub(super) fn peeked(reply: Value) -> Option<(Record, Duration)> {
    let (start, millis_left, lease_has_ended): (Vec<u8>, i64, bool) =
        redis::from_redis_value(reply).ok()?;
    // A key without an expiry has -1.
    let expires_in = Duration::from_millis(millis_left.try_into().unwrap_or(millis(Duration::MAX)));
    Some((record(start, RecordState::in_progress(lease_has_ended))?, expires_in))
}

fn record(stored: Vec<u8>, if_in_progress: RecordState) -> Option<Record> {
    let stored = Bytes::from(stored);
    let (letter, rest) = stored.split_first()?;
    let (owner, rest) = rest.split_first_chunk()?;
    let (state, data) = match letter {
        b'P' => (if_in_progress, rest.get(TTL_DIGITS..)?),
        b'C' => (RecordState::Completed, rest),
        _ => return None,
    };
    Some(Record::new(OwnerToken::from_bytes(*owner), state, stored.slice_ref(data)))
}
