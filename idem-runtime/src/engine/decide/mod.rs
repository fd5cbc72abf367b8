//! The engine's decisions. Each is a pure function, with its whole table as the test beside it.

mod answer;
mod duty;
mod ending;

pub(crate) use self::{
    answer::Reading,
    ending::{OnFailure, Standing},
};
pub(super) use self::{
    answer::{Verdict, judge},
    duty::{Duty, duty},
    ending::{Commitment, Doubt, End, Ending, Facts, Reach, Trail, Transaction, ending, is_no},
};
