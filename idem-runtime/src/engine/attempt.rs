//! One arrival of a keyed request.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::time::Instant;

use super::{calls::Calls, decide::OnFailure, encryption::Encryption};
use crate::{
    model::{
        OwnerToken, RunState, StorageKey, StoreError,
        identity::ReplayScopeDigest,
        provider_keys::Epoch,
        record::{Fingerprint, RecordData, Stamp},
        resumption::{LONGEST_PAUSE, Queue, Resumption},
        time::UnixTime,
    },
    store::{Claim, Due},
};

/// What holds for one endpoint's keys.
#[derive(Clone, Copy)]
pub(crate) struct Policy {
    pub(crate) ttl: Duration,
    pub(crate) lease: Duration,
    pub(crate) max_run: Duration,
    pub(crate) wait: Duration,
    pub(crate) on_failure: OnFailure,
}

/// All that is needed to write its record.
#[derive(Clone)]
pub(crate) struct Attempt {
    pub(super) key: StorageKey,
    pub(super) owner: OwnerToken,
    /// What its claim writes, and so what a crash leaves.
    pub(super) data: RecordData,
    /// The record that it takes over.
    pub(super) found: Option<Arc<RecordData>>,
    pub(super) policy: Policy,
    /// No later than its lease began.
    pub(super) began: Instant,
    /// The resumer sent it.
    pub(super) is_unattended: bool,
}

impl Attempt {
    pub(crate) fn new(
        key: StorageKey,
        fingerprint: Fingerprint,
        replay_scope: Option<ReplayScopeDigest>,
        policy: Policy,
    ) -> Self {
        let (birth, ttl) = (UnixTime::now(), policy.ttl);
        let epoch = Epoch::at(birth.0, ttl, &key.identity);
        let stamp = Stamp { birth, fingerprint, replay_scope, ttl, epoch, ..Stamp::default() };
        Self::writing(
            key,
            RecordData { runs: 1, ..RecordData::new(RunState::Unfinished, stamp) },
            policy,
        )
    }

    pub(super) fn writing(key: StorageKey, data: RecordData, policy: Policy) -> Self {
        let (owner, began) = (OwnerToken::random(), Instant::now());
        Self { key, owner, data, found: None, policy, began, is_unattended: false }
    }

    /// The resumer's next run of the operation in `found`.
    pub(super) fn unattended(key: StorageKey, found: RecordData, policy: Policy) -> Self {
        let stamp = Stamp { ttl: policy.ttl, ..found.stamp.clone() };
        let asked = Self::writing(key, RecordData::new(RunState::Unfinished, stamp), policy);
        let mut attempt = Self { is_unattended: true, ..asked.after(found) };
        if let Some(Resumption { attempts, .. }) = &mut attempt.data.resumption {
            *attempts = attempts.saturating_add(1);
        }
        attempt
    }

    /// Its claim holds `request`, from which the resumer of `queue` can run it again.
    pub(crate) fn save(&mut self, queue: Queue, request: Bytes) {
        (self.data.resumption, self.data.payload) = (Some(Resumption::new(queue)), request);
    }

    pub(crate) fn key(&self) -> &StorageKey {
        &self.key
    }

    pub(crate) fn policy(&self) -> Policy {
        self.policy
    }

    /// The same request later on. It needs a token of its own: the first may still be undone.
    pub(super) fn again(&self) -> Self {
        let mut data = self.data.clone();
        data.stamp.birth = UnixTime::now();
        data.stamp.epoch = Epoch::at(data.stamp.birth.0, self.policy.ttl, &self.key.identity);
        Self::writing(self.key.clone(), data, self.policy)
    }

    /// The same request, as the next run of the operation in `found`. The provider keys stay.
    pub(super) fn after(&self, mut found: RecordData) -> Self {
        let mut data = self.data.clone();
        // An earlier release did not note whether its run could take steps.
        found.has_effects |= found.stamp.ttl.is_zero() && found.state.is_open() && data.has_effects;
        found.stamp.ttl = self.policy.ttl;
        data.stamp.epoch = found.stamp.epoch;
        if found.stamp.fingerprint.matches(&data.stamp.fingerprint) {
            data.stamp.fingerprint = found.stamp.fingerprint;
        }
        if found.state != RunState::Free {
            (data.stamp.birth, data.runs) = (found.stamp.birth, found.runs.saturating_add(1));
            data.has_effects |= found.has_effects;
            data.old_journal.clone_from(&found.old_journal);
        }
        if let Some(earlier) = found.resumption {
            if data.resumption.is_none() {
                data.payload = found.payload.clone();
            }
            let earlier = Resumption { crashes: found.crashes(), ..earlier };
            data.resumption = Some(earlier.due_in(Duration::ZERO));
        }
        Self { found: Some(Arc::new(found)), ..Self::writing(self.key.clone(), data, self.policy) }
    }

    /// The record of the runs before it, if there were any.
    pub(super) fn earlier_runs(&self) -> Option<&RecordData> {
        self.found.as_deref().filter(|found| found.state != RunState::Free)
    }

    pub(super) fn claim(&self, encryption: &Encryption) -> Claim {
        claim_of(&self.key, self.owner, &self.data, self.policy.lease, encryption)
    }

    /// Puts `data` in the record under a token that nobody holds, which fences this attempt out.
    pub(super) fn leaving(&self, data: &RecordData, encryption: &Encryption) -> Claim {
        unheld(&self.key, data, encryption)
    }

    pub(super) fn holding(&self) -> Holding {
        Holding {
            key: self.key.clone(),
            owner: self.owner,
            lease: self.policy.lease,
            ttl: self.data.ttl(),
        }
    }
}

/// A claim whose lease has ended, under a token that nobody holds.
pub(super) fn unheld(key: &StorageKey, data: &RecordData, encryption: &Encryption) -> Claim {
    claim_of(key, OwnerToken::random(), data, Duration::ZERO, encryption)
}

fn claim_of(
    key: &StorageKey,
    owner: OwnerToken,
    data: &RecordData,
    lease: Duration,
    encryption: &Encryption,
) -> Claim {
    let bytes = encryption.write_record(key, Some(owner), data.encode());
    let due = data.resumption.and_then(|Resumption { queue, next, .. }| {
        // Another instance's clock may be far ahead.
        let pause = next?.time_left().min(LONGEST_PAUSE);
        Some(Due { queue: queue.0, after: if lease.is_zero() { pause } else { lease } })
    });
    Claim { state: data.state, due, ..Claim::new(key.clone(), owner, bytes, lease, data.ttl()) }
}

/// What it takes to keep a lease.
#[derive(Clone)]
pub(super) struct Holding {
    pub(super) key: StorageKey,
    pub(super) owner: OwnerToken,
    pub(super) lease: Duration,
    pub(super) ttl: Duration,
}

impl Holding {
    /// Says whether the record is still this holder's.
    pub(super) async fn renew(&self, store: &Calls) -> Result<bool, StoreError> {
        store.renew(&self.key, self.owner, self.lease, self.ttl).await
    }

    /// Renews, and says whether the lease is certain to be live now.
    pub(super) async fn confirm(&self, store: &Calls) -> Result<bool, StoreError> {
        let asked = Instant::now();
        match self.renew(store).await? {
            true if asked.elapsed() >= self.lease => Err(StoreError::new(
                "the store takes longer to answer than a lease lasts: raise `lock_ttl`",
            )),
            is_held => Ok(is_held),
        }
    }
}
