//! The states of a record, and the reasons for which a run leaves nothing to replay.

use std::{fmt, str::FromStr};

use super::ParseError;

/// How far a record's request has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RunState {
    /// A run holds the key, or its holder died less than a lease ago.
    Running,
    /// It was cut off, or failed after a step began. A retry resumes it. If a step may have had an
    /// effect, it never expires.
    Unfinished,
    /// It is unfinished at a step whose outcome only an operator can tell. It never expires.
    InDoubt,
    /// It is unfinished, and the resumer has given up. It never expires.
    Parked,
    /// Its handler said no, with a 4xx after its steps. A retry resumes it, but nobody need act.
    Failed,
    /// It holds only what keeps its provider keys. Any request may claim it, and no listing has it.
    Free,
    /// It ran, and there is nothing to replay.
    Spent,
    /// Its result is stored.
    Completed,
    /// It or its steps are damaged, from a later release, or encrypted with a key that this service
    /// lacks. Only a listing has such records: `lookup` gives the error.
    Unreadable,
}

impl RunState {
    const ALL: [Self; 9] = [
        Self::Running,
        Self::Unfinished,
        Self::InDoubt,
        Self::Parked,
        Self::Failed,
        Self::Free,
        Self::Spent,
        Self::Completed,
        Self::Unreadable,
    ];

    /// The stable name of this state, such as `in-doubt`. It parses from the same text.
    pub fn code(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Unfinished => "unfinished",
            Self::InDoubt => "in-doubt",
            Self::Parked => "parked",
            Self::Failed => "failed",
            Self::Free => "free",
            Self::Spent => "spent",
            Self::Completed => "completed",
            Self::Unreadable => "unreadable",
        }
    }

    /// Whether the operation has yet to end. A store should find such records without a search.
    pub fn is_open(self) -> bool {
        matches!(self, Self::Running | Self::Unfinished | Self::InDoubt | Self::Parked)
    }
}

impl FromStr for RunState {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        Self::ALL.into_iter().find(|state| state.code() == text).ok_or(ParseError(
            "a state is running, unfinished, in-doubt, parked, failed, spent, completed or unreadable",
        ))
    }
}

/// Why a request that has run cannot be replayed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SpentCause {
    /// It failed, under `release_on_error = false`.
    Failed = 1,
    /// It panicked.
    Panicked = 2,
    /// Its process died, or its future was dropped, under `release_on_error = false`.
    Crashed = 3,
    /// It, or its response's stream, passed `max_run`.
    TimedOut = 4,
    /// Its result was larger than the response limit.
    TooLarge = 5,
    /// Its response's stream failed.
    StreamFailed = 6,
    /// It answered with server-sent events or an upgrade.
    LiveConnection = 7,
    /// Its result cannot take the form that is asked for: it does not serialize, no longer
    /// deserializes, or has a content encoding that the retry does not accept.
    Incompatible = 8,
    /// One of its at-most-once steps began and nothing says whether it took effect, or a step's
    /// result could not be stored.
    StepInDoubt = 9,
    /// Its response was a secret, which the handler kept out of the store.
    Withheld = 10,
}

impl SpentCause {
    /// A step in doubt is never stored as a cause, since it leaves its operation unfinished.
    pub(super) fn from_code(code: u8) -> Option<Self> {
        use SpentCause::*;
        [Failed, Panicked, Crashed, TimedOut, TooLarge, StreamFailed, LiveConnection, Incompatible]
            .into_iter()
            .chain([Withheld])
            .find(|cause| *cause as u8 == code)
    }

    /// The stable name of this cause, such as `too_large`.
    pub fn code(self) -> &'static str {
        match self {
            Self::Failed => "failed",
            Self::Panicked => "panicked",
            Self::Crashed => "crashed",
            Self::TimedOut => "timed_out",
            Self::TooLarge => "too_large",
            Self::StreamFailed => "stream_failed",
            Self::LiveConnection => "live_connection",
            Self::Incompatible => "incompatible",
            Self::StepInDoubt => "step_in_doubt",
            Self::Withheld => "withheld",
        }
    }
}

impl fmt::Display for SpentCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Failed => "it failed",
            Self::Panicked => "it panicked",
            Self::Crashed => "it was cut off before it finished",
            Self::TimedOut => "it ran too long",
            Self::TooLarge => "its result was too large to store",
            Self::StreamFailed => "its response broke off",
            Self::LiveConnection => "it opened an event stream or upgraded the connection",
            Self::Incompatible => "its result cannot be given in the form that is asked for",
            Self::StepInDoubt => "one of its steps may or may not have taken effect",
            Self::Withheld => "its response held a secret, which is shown only once",
        })
    }
}
