//! Turns what a store holds into what it means.

use super::{calls::Calls, decide::Reading, steps::loading};
use crate::{
    model::{RunState, StorageKey, StoreError, record::RecordData},
    store::{Record, RecordState},
};

/// Checks that the data fits the store's own view of the record.
pub(super) fn reading(state: RecordState, data: RecordData) -> Result<Reading, StoreError> {
    let has_ended = matches!(data.state, RunState::Completed | RunState::Spent);
    match has_ended == (state == RecordState::Completed) || data.state == RunState::Free {
        true => Ok(Reading { data, is_leased: state == RecordState::Leased }),
        false => Err(StoreError::unreadable()),
    }
}

impl Calls {
    /// It asks the store only where a run was cut off, and may have left a step in doubt.
    pub(super) async fn read(
        &self,
        key: &StorageKey,
        record: &Record,
    ) -> Result<Reading, StoreError> {
        let mut reading = reading(record.state, self.encryption.read_record(key, record)?)?;
        if !reading.is_leased {
            self.look_for_doubt(key, record, &mut reading.data).await?;
        }
        Ok(reading)
    }

    pub(super) async fn look_for_doubt(
        &self,
        key: &StorageKey,
        record: &Record,
        data: &mut RecordData,
    ) -> Result<(), StoreError> {
        if data.is_cut_off()
            && data.has_effects
            && Box::pin(loading::is_in_doubt(self, key, record.owner, data)).await?
        {
            data.state = RunState::InDoubt;
        }
        Ok(())
    }
}
