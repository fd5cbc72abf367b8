//! What a run's end means for its record.

use crate::model::{RunState, SpentCause};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum OnFailure {
    Release,
    Spend,
}

/// What the value that some work returned means for its key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Standing {
    /// Stored, and its transaction commits.
    Result,
    /// A result that reports an error, so it is stored even if its transaction was aborted.
    ErrorResult,
    /// Stored, and its transaction rolls back.
    Refusal,
    Failure,
    /// A failure that the wire convention replays all the same. Its transaction rolls back.
    ReplayedFailure,
    /// The work had no effect, so its key is freed whatever the policy.
    NotStarted,
}

/// How a run ended. A status is its response's, if it had one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::engine) enum End {
    /// The work was never polled.
    NeverRan,
    Returned(Standing, Option<u16>),
    Panicked,
    /// It panicked after its request had gone.
    PanickedAway,
    /// It was dropped, timed out or was interrupted, or its commit failed.
    CutOff(SpentCause),
    /// It succeeded, and its result broke off or timed out before it was stored.
    ResultLost(SpentCause, Option<u16>),
    /// It succeeded, with a live feed that the service passes through.
    PassedThrough(Option<u16>),
}

impl End {
    pub(in crate::engine) fn cause(self) -> SpentCause {
        match self {
            Self::NeverRan | Self::Returned(..) => SpentCause::Failed,
            Self::Panicked | Self::PanickedAway => SpentCause::Panicked,
            Self::CutOff(cause) | Self::ResultLost(cause, _) => cause,
            Self::PassedThrough(_) => SpentCause::LiveConnection,
        }
    }

    pub(in crate::engine) fn status(self) -> Option<u16> {
        match self {
            Self::Returned(_, status)
            | Self::ResultLost(_, status)
            | Self::PassedThrough(status) => status,
            _ => None,
        }
    }

    /// Whether its caller has had its last word, and has no reason to come back.
    fn is_final(self) -> bool {
        matches!(self, Self::PassedThrough(_)) || self.status().is_some_and(is_no)
    }
}

/// Whether a client takes this status to mean that its request will not be carried out.
pub(in crate::engine) fn is_no(status: u16) -> bool {
    (400..500).contains(&status) && ![408, 425, 429].contains(&status)
}

/// How far a run came among the operation's steps.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(in crate::engine) enum Reach {
    #[default]
    NoStep,
    /// It did not come to every step that is recorded.
    Partway,
    Everything,
}

/// Whether a step is in doubt.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(in crate::engine) enum Doubt {
    #[default]
    No,
    Yes,
    /// Only the stored steps can tell: they were not read, or a write has no answer.
    Unknown,
}

/// What an operation's steps have left behind.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::engine) struct Trail {
    /// A step of this run or an earlier one may have had an effect.
    pub(in crate::engine) has_effects: bool,
    /// This run has handed out a provider key.
    pub(in crate::engine) gave_key: bool,
    pub(in crate::engine) reach: Reach,
    pub(in crate::engine) doubt: Doubt,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::engine) enum Transaction {
    None,
    Open,
    /// Its rollback got no answer, so the database may still have it.
    Stuck,
}

#[derive(Clone, Copy, Debug)]
pub(in crate::engine) struct Facts {
    pub(in crate::engine) on_failure: OnFailure,
    /// The state in which the run found the record, if there was one.
    pub(in crate::engine) found: Option<RunState>,
    pub(in crate::engine) trail: Trail,
    pub(in crate::engine) transaction: Transaction,
    /// The resumer runs it again if it is left unfinished.
    pub(in crate::engine) is_resumable: bool,
}

/// What becomes of the transaction of work whose value is stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::engine) enum Commitment {
    Commit,
    /// If it turns out to be aborted, the value is stored without it.
    CommitUnlessAborted,
    RollBack,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::engine) enum Ending {
    /// The door stores the value.
    Record(Commitment),
    /// The record is completed with nothing to replay.
    Spend(Commitment),
    /// The record is as it was before the claim.
    Restore,
    /// The lease ends, and the record stays in this state with its steps.
    Leave(RunState),
}

pub(in crate::engine) fn ending(end: End, facts: Facts) -> Ending {
    use {Commitment::*, End::*, Ending::*};
    let Facts { on_failure, trail: Trail { has_effects, doubt, .. }, transaction, .. } = facts;
    let is_owed = facts.is_resumable && facts.found.is_some_and(RunState::is_open);
    match end {
        NeverRan if doubt == Doubt::Yes => Leave(RunState::InDoubt),
        NeverRan => Restore,
        Returned(Standing::Result, _) => Record(Commit),
        Returned(Standing::ErrorResult, _) => Record(CommitUnlessAborted),
        Returned(Standing::Refusal, _) => Record(RollBack),
        // After a step, replaying a failure would leave the operation half done for good.
        Returned(Standing::ReplayedFailure, _) if !has_effects && (!is_owed || end.is_final()) => {
            Record(RollBack)
        }
        Returned(Standing::NotStarted, _) if !has_effects => as_found(end, facts),
        // Once a transaction commits, its key can never be free again.
        PassedThrough(_) if transaction == Transaction::Open => Spend(Commit),
        PassedThrough(_) if is_owed => Spend(RollBack),
        // Without a transaction, the effect has happened.
        ResultLost(..) if transaction == Transaction::None => Spend(RollBack),
        // Away from its request a handler has lost its task-locals, and that may be why it panicked,
        // after its effect. A retry would not be safe, unless its effects are steps.
        PanickedAway if !has_effects => Spend(RollBack),
        _ if on_failure == OnFailure::Spend => Spend(RollBack),
        _ if doubt == Doubt::Yes => Leave(RunState::InDoubt),
        CutOff(_) | ResultLost(..) => Leave(RunState::Unfinished),
        _ if doubt == Doubt::Unknown => Leave(RunState::Unfinished),
        _ => match (has_effects, facts.trail.reach, end.is_final()) {
            (true, Reach::Everything, true) => Leave(RunState::Failed),
            (true, Reach::Partway | Reach::Everything, false) => Leave(RunState::Unfinished),
            _ => as_found(end, facts),
        },
    }
}

/// For a run that has told nothing new about its operation. So a crash is not forgotten.
fn as_found(end: End, Facts { found, trail, transaction, is_resumable, .. }: Facts) -> Ending {
    let stops_the_resumer = is_resumable && end.is_final() && !trail.has_effects;
    match found {
        // Unlike a release, this tells whether it came before a resumer did.
        None | Some(RunState::Free) if stops_the_resumer && transaction != Transaction::Stuck => {
            Ending::Leave(RunState::Free)
        }
        _ if stops_the_resumer => Ending::Leave(RunState::Failed),
        // Whoever changes the record's owner ends a transaction that was left behind.
        None | Some(RunState::Free) if transaction == Transaction::Stuck => {
            Ending::Leave(RunState::Unfinished)
        }
        None if trail.gave_key => Ending::Leave(RunState::Free),
        None => Ending::Restore,
        Some(state) => Ending::Leave(state),
    }
}

#[cfg(test)]
mod tests {
    use super::{Commitment::*, End::*, Ending::*, *};
    use crate::model::RunState::{Failed, Free, InDoubt, Parked, Unfinished};

    #[test]
    fn every_end_of_a_run_gives_its_record_a_state() {
        let plain = Facts {
            on_failure: OnFailure::Release,
            found: None,
            trail: Trail::default(),
            transaction: Transaction::None,
            is_resumable: false,
        };
        let steps = |found, reach, doubt| Facts {
            found,
            trail: Trail { has_effects: true, gave_key: true, reach, doubt },
            ..plain
        };
        let columns = [
            plain,
            Facts { trail: Trail { gave_key: true, ..plain.trail }, ..plain },
            Facts { found: Some(Unfinished), ..plain },
            Facts { on_failure: OnFailure::Spend, ..plain },
            Facts { transaction: Transaction::Open, ..plain },
            Facts { transaction: Transaction::Stuck, ..plain },
            steps(None, Reach::Everything, Doubt::No),
            steps(Some(Parked), Reach::Partway, Doubt::No),
            steps(Some(Failed), Reach::NoStep, Doubt::No),
            steps(None, Reach::Everything, Doubt::Yes),
            steps(None, Reach::Everything, Doubt::Unknown),
            Facts { is_resumable: true, ..plain },
            Facts { is_resumable: true, transaction: Transaction::Stuck, ..plain },
            Facts { is_resumable: true, found: Some(Unfinished), ..plain },
            Facts { is_resumable: true, ..steps(Some(Unfinished), Reach::NoStep, Doubt::No) },
        ];
        // R is restored, S spent, C spent with a commit, and * recorded with a rollback. The others
        // are the states free (f), unfinished, failed (F), parked and in doubt (d).
        let failure = |status| Returned(Standing::Failure, status);
        let table = [
            // plain, gave a key, takeover, at most once, open, stuck
            //     | steps: all, partway, none, doubt, unknown
            //     | resumable: first run, stuck, takeover, steps that it did not reach
            (NeverRan, "RRRRRR RRRdR RRRR"),
            (failure(Some(500)), "RfuSRu uuFdu Ruuu"),
            (failure(Some(429)), "RfuSRu uuFdu Ruuu"),
            (failure(None), "RfuSRu uuFdu Ruuu"),
            (failure(Some(402)), "RfuSRu FpFdu fFFu"),
            (Returned(Standing::ReplayedFailure, Some(502)), "****** uuFdu **uu"),
            (Returned(Standing::ReplayedFailure, Some(402)), "****** FpFdu ***u"),
            (Returned(Standing::NotStarted, Some(503)), "RfuRRu uuFdu Ruuu"),
            (Returned(Standing::Refusal, Some(402)), "****** ***** ****"),
            (Panicked, "RfuSRu uuFdu Ruuu"),
            (PanickedAway, "SSSSSS uuFdu SSSu"),
            (CutOff(SpentCause::TimedOut), "uuuSuu uuudu uuuu"),
            (ResultLost(SpentCause::StreamFailed, Some(200)), "SSSSuu SSSSS SuSS"),
            (PassedThrough(Some(200)), "RfuSCu FpFdu fFSS"),
        ];
        let letter = |ending| match ending {
            Restore => 'R',
            Spend(RollBack) => 'S',
            Spend(Commit) => 'C',
            Record(RollBack) => '*',
            Leave(Free) => 'f',
            Leave(Unfinished) => 'u',
            Leave(Failed) => 'F',
            Leave(Parked) => 'p',
            Leave(InDoubt) => 'd',
            _ => '?',
        };
        for (end, expected) in table {
            let row = String::from_iter(columns.map(|facts| letter(ending(end, facts))));
            assert_eq!(row, expected.replace(' ', ""), "{end:?}");
        }
        for facts in columns {
            assert_eq!(ending(Returned(Standing::Result, None), facts), Record(Commit));
            let error = Returned(Standing::ErrorResult, Some(402));
            assert_eq!(ending(error, facts), Record(CommitUnlessAborted));
        }
    }
}
