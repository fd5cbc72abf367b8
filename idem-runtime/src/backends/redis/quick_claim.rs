//! A claim as `GETRANGE` and `SET NX` in one round trip, which cost the server far less than the script.
//!
//! They decide the two usual cases: the key is free, or it has a small result. In any other they
//! change nothing, and the script decides.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use redis::{RedisResult, Value};

use super::connection::is_broken;
use crate::backends::large::LARGE;

/// What one server's answers have shown.
#[derive(Default)]
pub(super) struct QuickClaims {
    /// Without the script no result can be stored, so no key may be claimed without it either.
    script_works: AtomicBool,
    /// The user need not have that right, and a refusal for each request would fill the server's log.
    getrange_is_refused: AtomicBool,
}

impl QuickClaims {
    pub(super) fn are_possible(&self) -> bool {
        self.script_works.load(Relaxed) && !self.getrange_is_refused.load(Relaxed)
    }

    pub(super) fn note_script(&self, answer: &RedisResult<Value>) {
        self.script_works.store(answer.is_ok(), Relaxed);
    }

    /// What the script would have answered, or `Nil` if it has to be asked.
    pub(super) fn decide(
        &self,
        getrange: RedisResult<Value>,
        set: RedisResult<Value>,
    ) -> RedisResult<Value> {
        // A record with steps is a hash.
        if getrange.as_ref().is_err_and(|error| error.code() != Some("WRONGTYPE")) && set.is_ok() {
            self.getrange_is_refused.store(true, Relaxed);
        }
        match (getrange, set) {
            (_, Ok(Value::Okay)) => Ok(Value::Int(1)),
            (_, Err(error)) if is_broken(&error) => Err(error),
            (getrange, Ok(Value::Nil)) => small_result(getrange),
            _ => Ok(Value::Nil),
        }
    }
}

/// The answer to `GETRANGE` if that is all of a completed record, and otherwise `Nil`.
pub(super) fn small_result(getrange: RedisResult<Value>) -> RedisResult<Value> {
    match getrange {
        Ok(Value::BulkString(start)) if start.starts_with(b"C") && start.len() <= LARGE => {
            Ok(Value::BulkString(start))
        }
        Err(error) if is_broken(&error) => Err(error),
        _ => Ok(Value::Nil),
    }
}
