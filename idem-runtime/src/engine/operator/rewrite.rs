//! Changes what a record says of its operation, without running it.

use crate::{
    engine::{Engine, attempt::unheld},
    model::{OperatorError, RunState, StorageKey, StoreError, record::RecordData},
    store::{Record, RecordState},
};

impl Engine {
    /// Gives the record as it is now. `None` if a run holds it, or has had it since it was read.
    pub(in crate::engine) async fn rewrite(
        &self,
        key: &StorageKey,
        record: &Record,
        data: &RecordData,
    ) -> Result<Option<Record>, StoreError> {
        let (store, claim) = (&self.store, unheld(key, data, &self.store.encryption));
        // A takeover that was sent twice wins and answers `false`.
        let has_won = store.take_over(&claim, record.owner).await?
            || store.get(key).await?.is_some_and(|now| now.owner == claim.owner);
        Ok(has_won.then(|| Record::new(claim.owner, RecordState::LeaseEnded, claim.data)))
    }

    /// Makes an operation due now, with a fresh allowance.
    pub(crate) async fn revive(&self, key: &StorageKey) -> Result<(), OperatorError> {
        let record = self.get_own(key).await?.ok_or(OperatorError::NotFound)?;
        let reading = self.store.read(key, &record).await?;
        let invalid = |reason| Err(OperatorError::Invalid { reason });
        let resumption = match (reading.state(), reading.data.resumption) {
            (RunState::Running, _) => return Err(OperatorError::Running),
            (RunState::Completed, _) => return Err(OperatorError::HasResult),
            (RunState::InDoubt, _) => return invalid("a step is in doubt: settle that first"),
            (RunState::Unfinished | RunState::Parked, Some(resumption)) => resumption.revive(),
            (RunState::Unfinished | RunState::Parked, None) => {
                return invalid("its request was not saved, so only its client can retry it");
            }
            _ => return invalid("the operation has ended, so there is nothing to resume"),
        };
        let (state, resumption) = (RunState::Unfinished, Some(resumption));
        match self.rewrite(key, &record, &RecordData { state, resumption, ..reading.data }).await? {
            Some(_) => Ok(()),
            None => Err(OperatorError::Running),
        }
    }
}
