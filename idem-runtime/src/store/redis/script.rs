//! The steps that `records.lua` takes, and its replies.

use std::{
    fmt::Write,
    sync::{Arc, LazyLock},
    time::Duration,
};

use bytes::Bytes;
use redis::{Cmd, ErrorKind, RedisResult, Script, ServerErrorKind, Value};

use super::link::Link;
use crate::store::{
    Claim, OwnerToken, Record, RecordState, StorageKey, StoreError,
    batch::{Executor, Pace},
};

const SOURCE: &str = include_str!("records.lua");
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));
const TTL_DIGITS: usize = 13;

pub(super) struct Step {
    key: String,
    order: [u8; 17],
    value: Vec<u8>,
    lifetime: u64,
}

impl Step {
    fn new(letter: u8, key: &StorageKey, owner: OwnerToken) -> Self {
        let mut order = [letter; 17];
        order[1..].copy_from_slice(&owner.to_bytes());
        let mut text = String::with_capacity(128);
        write!(text, "{key}").ok();
        Self { key: text, order, value: Vec::new(), lifetime: 0 }
    }

    fn writing(self, claim: &Claim) -> Self {
        let value =
            [b"P", &claim.owner.to_bytes()[..], ttl_digits(claim.ttl).as_bytes(), &claim.data]
                .concat();
        Self { value, lifetime: millis(claim.lease) + millis(claim.ttl), ..self }
    }

    pub(super) fn claim(claim: &Claim) -> Self {
        Self::new(b'c', &claim.key, claim.owner).writing(claim)
    }

    pub(super) fn take_over(claim: &Claim, previous: OwnerToken) -> Self {
        Self::new(b't', &claim.key, previous).writing(claim)
    }

    pub(super) fn renew(
        key: &StorageKey,
        owner: OwnerToken,
        lease: Duration,
        ttl: Duration,
    ) -> Self {
        Self {
            value: ttl_digits(ttl).into(),
            lifetime: millis(lease) + millis(ttl),
            ..Self::new(b'r', key, owner)
        }
    }

    pub(super) fn complete(
        key: &StorageKey,
        owner: OwnerToken,
        data: &[u8],
        ttl: Duration,
    ) -> Self {
        Self {
            value: [b"C", &owner.to_bytes()[..], data].concat(),
            lifetime: millis(ttl),
            ..Self::new(b's', key, owner)
        }
    }

    pub(super) fn release(key: &StorageKey, owner: OwnerToken) -> Self {
        Self::new(b'x', key, owner)
    }

    pub(super) fn get(key: &StorageKey) -> Self {
        Self::new(b'g', key, OwnerToken::from_bytes([0; 16]))
    }

    pub(super) fn forget(key: &StorageKey, owner: OwnerToken) -> Self {
        Self::new(b'f', key, owner)
    }
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis().min(10_u128.pow(TTL_DIGITS as u32) - 1) as u64
}

fn ttl_digits(ttl: Duration) -> String {
    format!("{:0TTL_DIGITS$}", millis(ttl))
}

pub(super) enum Reply {
    Done,
    NotDone,
    Found(Record),
}

impl Reply {
    fn read(value: Value) -> Result<Self, StoreError> {
        let record = match value {
            Value::Int(0) => return Ok(Self::NotDone),
            Value::Int(1) => return Ok(Self::Done),
            Value::SimpleString(failure) => {
                return Err(StoreError::context("Redis refused the call", failure));
            }
            Value::BulkString(stored) => record(stored.into(), RecordState::Leased),
            Value::Array(mut wrapped) => match wrapped.pop() {
                Some(Value::BulkString(stored)) => record(stored.into(), RecordState::LeaseEnded),
                _ => None,
            },
            _ => None,
        };
        record.map(Self::Found).ok_or_else(StoreError::unreadable)
    }
}

fn record(stored: Bytes, if_in_progress: RecordState) -> Option<Record> {
    let (letter, rest) = stored.split_first()?;
    let (owner, rest) = rest.split_first_chunk()?;
    let (state, data) = match letter {
        b'P' => (if_in_progress, rest.get(TTL_DIGITS..)?),
        b'C' => (RecordState::Completed, rest),
        _ => return None,
    };
    Some(Record::new(OwnerToken::from_bytes(*owner), state, stored.slice_ref(data)))
}

pub(super) struct Runner(pub(super) Arc<Link>);

impl Runner {
    async fn evaluate(&self, steps: &[Step]) -> RedisResult<Value> {
        let command = |name: &str, script: &str| {
            let size: usize = steps.iter().map(|step| step.key.len() + step.value.len() + 32).sum();
            let mut command = Cmd::with_capacity(3 + 4 * steps.len(), 16 + script.len() + size);
            command.arg(name).arg(script).arg(steps.len());
            for step in steps {
                command.arg(&step.key);
            }
            for step in steps {
                command.arg(&step.order[..]).arg(&step.value[..]).arg(step.lifetime);
            }
            command
        };
        match self.0.send(&command("EVALSHA", SCRIPT.get_hash())).await {
            // A server forgets its scripts when it restarts or fails over.
            Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) => {
                self.0.send(&command("EVAL", SOURCE)).await
            }
            reply => reply,
        }
    }
}

impl Executor for Runner {
    type Call = Step;
    type Reply = Result<Reply, StoreError>;
    /// Half the callers then prepare their next call while the server works for the other half.
    const PACE: Pace = Pace { lanes: 2, backlog: 24, yields_first: false };

    fn size(step: &Step) -> usize {
        step.value.len()
    }

    async fn execute(&self, steps: &[Step]) -> Result<Vec<Self::Reply>, StoreError> {
        match self.evaluate(steps).await.map_err(StoreError::new)? {
            Value::Array(replies) if replies.len() == steps.len() => {
                Ok(replies.into_iter().map(Reply::read).collect())
            }
            _ => Err(StoreError::new("Redis gave a reply of an unexpected shape")),
        }
    }
}
