//! The engine's two decisions. Each is a pure function, with its whole table as the test beside it.

mod answer;
mod ending;

pub(crate) use self::{
    answer::Reading,
    ending::{OnFailure, Standing},
};
pub(super) use self::{
    answer::{Verdict, judge},
    ending::{Commitment, Doubt, End, Ending, Facts, Reach, Trail, Transaction, ending},
};
