//! What the store is told when a run has ended.

use std::time::Duration;

use bytes::Bytes;

use super::{attempt::Attempt, calls::Calls};
use crate::{
    model::StoreError,
    store::{Claim, Claimed},
};

/// Before the resumer comes back to an operation whose run could not start.
const PAUSE_AFTER_NO_RUN: Duration = Duration::from_secs(5);

pub(super) enum Settlement {
    /// With this data, as it is stored.
    Complete(Bytes),
    Release,
    Replace(Claim),
}

impl Settlement {
    pub(super) fn completing(attempt: &Attempt, plain: Bytes, store: &Calls) -> Self {
        Self::Complete(store.encryption.write_record(&attempt.key, None, plain))
    }

    /// Puts back what the attempt's claim has replaced.
    pub(super) fn restoring(attempt: &Attempt, store: &Calls) -> Self {
        let Some(found) = &attempt.found else { return Self::Release };
        let mut claim = attempt.leaving(found, &store.encryption);
        if let Some(due) = &mut claim.due {
            due.after = due.after.max(PAUSE_AFTER_NO_RUN);
        }
        Self::Replace(claim)
    }

    /// `false` if the key was found in other hands.
    pub(super) async fn write(
        &self,
        attempt: &Attempt,
        is_lost_by_store: impl FnOnce() -> bool,
        store: &Calls,
    ) -> Result<bool, StoreError> {
        let Attempt { key, owner, policy, .. } = attempt;
        let data = match self {
            Self::Release => return store.release(key, *owner).await.map(|()| true),
            Self::Replace(claim) => return Box::pin(store.replace(claim, *owner)).await,
            Self::Complete(data) => data,
        };
        let complete = || store.complete(key, *owner, data.clone(), policy.ttl);
        if complete().await? {
            return Ok(true);
        }
        if !is_lost_by_store() {
            return Ok(false);
        }
        // As after its restart. If nobody has the key by now, the result can still be stored.
        Box::pin(async {
            match store.claim(&attempt.claim(&store.encryption)).await? {
                Claimed::Taken(record) if record.owner != *owner => Ok(false),
                Claimed::Contended => Err(StoreError::new("the key is contended")),
                Claimed::Won | Claimed::Taken(_) => complete().await,
            }
        })
        .await
    }
}
