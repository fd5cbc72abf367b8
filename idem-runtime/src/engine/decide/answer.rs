//! What a record means for an attempt.

use super::ending::OnFailure;
use crate::model::{
    Error, RunState, SpentCause,
    record::{RecordData, Stamp},
};

/// A record, as idem understands it.
#[derive(Clone)]
pub(crate) struct Reading {
    pub(crate) data: RecordData,
    pub(crate) is_leased: bool,
}

impl Reading {
    pub(crate) fn state(&self) -> RunState {
        if self.is_leased { RunState::Running } else { self.data.state }
    }
}

pub(in crate::engine) enum Verdict {
    Replay,
    TakeOver,
}

pub(in crate::engine) fn judge(
    asked: &Stamp,
    on_failure: OnFailure,
    reading: &Reading,
) -> Result<Verdict, Error> {
    let RecordData { stamp, status, cause, has_effects, .. } = &reading.data;
    let is_free = reading.data.state == RunState::Free;
    if !is_free && !stamp.fingerprint.matches(&asked.fingerprint) {
        return Err(Error::KeyReused);
    }
    let has_other_rights = stamp.replay_scope != asked.replay_scope;
    let spent = |cause, status| Err(Error::NotReplayable { cause, status });
    match reading.state() {
        RunState::Running => Err(Error::InProgress),
        RunState::Free => Ok(Verdict::TakeOver),
        RunState::Completed | RunState::Spent if has_other_rights => Err(Error::ReplayScope),
        RunState::Completed => Ok(Verdict::Replay),
        RunState::Spent => spent(cause.unwrap_or(SpentCause::Failed), *status),
        _ if on_failure == OnFailure::Spend => spent(SpentCause::Crashed, None),
        // Resuming hands out the steps' results, as a replay hands out the response.
        _ if *has_effects && has_other_rights => Err(Error::ReplayScope),
        RunState::InDoubt => spent(SpentCause::StepInDoubt, None),
        _ => Ok(Verdict::TakeOver),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{RunState::*, record::Fingerprint};

    fn stamp([exact, canonical]: [u8; 2], replay_scope: u8) -> Stamp {
        Stamp {
            fingerprint: Fingerprint { exact: [exact; 32], canonical: [canonical; 32] },
            replay_scope: Some([replay_scope; 16]),
            ..Stamp::default()
        }
    }

    #[test]
    fn every_record_gives_every_attempt_its_answer() {
        let ended =
            |state| Reading { data: RecordData::new(state, stamp([1, 1], 1)), is_leased: false };
        let leased = |state| Reading { is_leased: true, ..ended(state) };
        let changed = |mut reading: Reading, change: fn(&mut RecordData)| {
            change(&mut reading.data);
            reading
        };
        let with_steps = |state| changed(ended(state), |data| data.has_effects = true);
        let spent = changed(ended(Spent), |data| data.cause = Some(SpentCause::TooLarge));
        // The columns: the same request, under `release_on_error = false`, under another replay
        // scope, and another request.
        let table = [
            (leased(Unfinished), ["in_progress", "in_progress", "in_progress", "key_reused"]),
            (ended(Unfinished), ["take over", "crashed", "take over", "key_reused"]),
            (with_steps(Unfinished), ["take over", "crashed", "replay_scope", "key_reused"]),
            (with_steps(Parked), ["take over", "crashed", "replay_scope", "key_reused"]),
            (with_steps(Failed), ["take over", "crashed", "replay_scope", "key_reused"]),
            (with_steps(InDoubt), ["step_in_doubt", "crashed", "replay_scope", "key_reused"]),
            (ended(Free), ["take over"; 4]),
            (leased(Free), ["in_progress"; 4]),
            (ended(Completed), ["replay", "replay", "replay_scope", "key_reused"]),
            (spent, ["too_large", "too_large", "replay_scope", "key_reused"]),
        ];
        for (row, (reading, expected)) in table.into_iter().enumerate() {
            let answer = |(asked, on_failure)| match judge(&asked, on_failure, &reading) {
                Ok(Verdict::Replay) => "replay",
                Ok(Verdict::TakeOver) => "take over",
                Err(Error::NotReplayable { cause, .. }) => cause.code(),
                Err(error) => error.code(),
            };
            // Either digest is enough to match.
            for same in [[1, 1], [1, 2], [2, 1]] {
                let attempts = [
                    (stamp(same, 1), OnFailure::Release),
                    (stamp(same, 1), OnFailure::Spend),
                    (stamp(same, 2), OnFailure::Release),
                    (stamp([2, 2], 1), OnFailure::Release),
                ];
                assert_eq!(attempts.map(answer), expected, "row {row}");
            }
        }
    }
}
