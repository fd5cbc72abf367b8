//! Deletes a record and its steps, unless a run holds it.

use std::time::Duration;

use crate::{
    engine::{Engine, Policy, attempt::Attempt},
    model::{
        RunState, StorageKey, StoreError,
        provider_keys::Epoch,
        record::{RecordData, Stamp},
    },
    store::{Claimed, Record, RecordState},
};

/// How long the key stays blocked if this process dies with it in its hands.
pub(super) const LEASE: Duration = Duration::from_secs(10);

/// What a deletion leaves under the key.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Remains {
    /// A free record, which gives the key's next use provider keys of its own.
    NewEpoch,
    Nothing,
}

pub(crate) enum Removal {
    Removed,
    AlreadyGone,
    /// A run holds the key, or has had it since the record was read.
    Running,
}

impl Engine {
    /// The record need not be readable, or whole.
    pub(crate) async fn remove(
        &self,
        key: &StorageKey,
        record: &Record,
        remains: Remains,
        policy: Policy,
    ) -> Result<Removal, StoreError> {
        let store = &self.store;
        let data = store.encryption.read_head(&record.data).ok().map(|head| head.data);
        let has_holder = data.as_ref().is_none_or(RecordData::is_cut_off);
        let ttl = match remains {
            Remains::NewEpoch => {
                policy.ttl.max(data.map(|data| data.stamp.ttl).unwrap_or_default())
            }
            Remains::Nothing => Duration::ZERO,
        };
        let stamp = Stamp { ttl, epoch: Epoch::random(), ..Stamp::default() };
        let free = RecordData::new(RunState::Free, stamp);
        let free = Attempt::writing(key.clone(), free, Policy { lease: LEASE, ..policy });
        let end_lease = || store.renew(key, free.owner, Duration::ZERO, ttl);

        let is_removed = match record.state {
            RecordState::Leased => return Ok(Removal::Running),
            // Its holder may only be late. A takeover fails if that has renewed or finished.
            RecordState::LeaseEnded if has_holder || remains == Remains::NewEpoch => {
                match store.take_over(&free.claim(&store.encryption), record.owner).await {
                    // A store that is full refuses takeovers, and deleting is what frees it.
                    Err(_) if self.is_unchanged(key, record).await? => {
                        store.forget(key, record.owner).await?
                    }
                    // One that was sent twice wins and answers `false`, so this tells whether it won.
                    _ if remains == Remains::NewEpoch => end_lease().await?,
                    _ => store.forget(key, free.owner).await?,
                }
            }
            _ => {
                let is_removed = store.forget(key, record.owner).await?;
                if is_removed
                    && remains == Remains::NewEpoch
                    && store
                        .claim(&free.claim(&store.encryption))
                        .await
                        .is_ok_and(|claimed| claimed != Claimed::Contended)
                {
                    end_lease().await?;
                }
                is_removed
            }
        };
        Ok(match is_removed {
            true => Removal::Removed,
            false if self.get_own(key).await?.is_some() => Removal::Running,
            false => Removal::AlreadyGone,
        })
    }

    async fn is_unchanged(&self, key: &StorageKey, record: &Record) -> Result<bool, StoreError> {
        let now = self.store.get(key).await?;
        Ok(now.is_some_and(|now| (now.owner, now.state) == (record.owner, record.state)))
    }
}
