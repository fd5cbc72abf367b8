//! What a record that has fallen due means for the resumer.

use std::time::Duration;

use super::answer::Reading;
use crate::model::RunState;

/// After this many crashes an operation may be their cause.
const CRASHES_TO_SUSPECT: u32 = 2;
const CRASHES_TO_PARK: u32 = 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::engine) enum Duty {
    Resume,
    /// So that its crash does not count against any other.
    ResumeAlone,
    Park,
    /// Tell the service that it waits for a person.
    Report,
}

/// `spent` is how much of the allowance has passed.
pub(in crate::engine) fn duty(
    reading: &Reading,
    spent: Duration,
    allowance: Duration,
) -> Option<Duty> {
    let resumption = reading.data.resumption.filter(|resumption| resumption.next.is_some())?;
    let is_just_revived = resumption.revived.is_some() && resumption.attempts == 0;
    let crashes = reading.data.crashes();
    Some(match reading.state() {
        RunState::Unfinished if spent >= allowance && !is_just_revived => Duty::Park,
        RunState::Unfinished if crashes >= CRASHES_TO_PARK => Duty::Park,
        RunState::Unfinished if crashes >= CRASHES_TO_SUSPECT => Duty::ResumeAlone,
        RunState::Unfinished => Duty::Resume,
        RunState::InDoubt | RunState::Parked => Duty::Report,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::{Duty::*, *};
    use crate::model::{
        RunState::*,
        SpentCause,
        record::{RecordData, Stamp},
        resumption::{Queue, Resumption},
    };

    #[test]
    fn every_due_record_gives_the_resumer_its_duty() {
        let new = Resumption::new(Queue(0));
        let failed = |state, resumption| Reading {
            data: RecordData {
                resumption,
                cause: Some(SpentCause::Failed),
                ..RecordData::new(state, Stamp::default())
            },
            is_leased: false,
        };
        let crashed = |crashes| {
            let mut reading = failed(Unfinished, Some(Resumption { crashes, ..new }));
            reading.data.cause = None;
            reading
        };
        let waiting = Some(Resumption { next: None, ..new });
        let tried_since = Resumption { attempts: 1, ..new.revive() };
        // The columns: within its allowance, and past it.
        let table = [
            (failed(Unfinished, Some(new)), [Some(Resume), Some(Park)]),
            (failed(Unfinished, Some(new.revive())), [Some(Resume); 2]),
            (failed(Unfinished, Some(tried_since)), [Some(Resume), Some(Park)]),
            (crashed(0), [Some(Resume), Some(Park)]),
            (crashed(1), [Some(ResumeAlone), Some(Park)]),
            (crashed(8), [Some(ResumeAlone), Some(Park)]),
            (crashed(9), [Some(Park); 2]),
            (failed(Parked, Some(new)), [Some(Report); 2]),
            (failed(InDoubt, Some(new)), [Some(Report); 2]),
            (failed(Parked, waiting), [None; 2]),
            (failed(Unfinished, waiting), [None; 2]),
            (failed(Unfinished, None), [None; 2]),
            (failed(Failed, Some(new)), [None; 2]),
            (Reading { is_leased: true, ..crashed(9) }, [None; 2]),
        ];
        let allowance = Duration::from_hours(12);
        for (row, (reading, expected)) in table.into_iter().enumerate() {
            let duties = [allowance / 2, allowance].map(|spent| duty(&reading, spent, allowance));
            assert_eq!(duties, expected, "row {row}");
        }
    }
}
