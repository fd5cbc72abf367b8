//! One key of the store under test, and the steps that the checks are written in.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::try_join_all;

use crate::{
    model::Prefix,
    store::{
        AnyStore, Claim, Claimed, OwnerToken, Record, RecordState, StorageKey, Store, StoreError,
    },
};

/// A check counts on `LONG` not passing and on `SHORT` passing, never on a store being quick.
pub(crate) const LONG: Duration = Duration::from_secs(120);
pub(super) const SHORT: Duration = Duration::from_millis(100);

pub(super) async fn let_short_pass() {
    tokio::time::sleep(SHORT * 5).await;
}

pub(crate) struct Problem(pub(crate) String);

impl From<StoreError> for Problem {
    fn from(error: StoreError) -> Self {
        Self(format!("a call failed: {error}"))
    }
}

pub(crate) type Checked<T = ()> = Result<T, Problem>;

pub(crate) fn ensure(holds: bool, rule: &str) -> Checked {
    if holds { Ok(()) } else { Err(Problem(rule.to_owned())) }
}

#[derive(Clone)]
pub(crate) struct Subject {
    pub(super) store: AnyStore,
    pub(crate) key: StorageKey,
}

impl Subject {
    pub(crate) fn new(store: AnyStore) -> Self {
        let key = StorageKey {
            prefix: Prefix::new("idem-conformance"),
            scope: [0; 8],
            identity: rand::random(),
        };
        Self { store, key }
    }

    /// The same store, and another key.
    pub(crate) fn sibling(&self) -> Self {
        Self::new(self.store.clone())
    }

    pub(super) fn new_claim(&self, lease: Duration, ttl: Duration) -> Claim {
        // No format starts with this byte, so a listing takes the record for one that is open.
        let data = [&[u8::MAX], &any_bytes(89)[..]].concat().into();
        Claim::new(self.key.clone(), OwnerToken::random(), data, lease, ttl)
    }

    pub(crate) async fn claimed(&self, lease: Duration, ttl: Duration) -> Checked<Claim> {
        let claim = self.new_claim(lease, ttl);
        ensure(
            self.store.claim(&claim).await? == Claimed::Won,
            "a claim on a key without a record must win",
        )?;
        Ok(claim)
    }

    /// A claim whose lease has ended.
    pub(super) async fn crashed(&self) -> Checked<Claim> {
        let claim = self.claimed(SHORT, LONG).await?;
        let_short_pass().await;
        Ok(claim)
    }

    pub(super) async fn renews(&self, owner: OwnerToken, lease: Duration) -> Checked<bool> {
        Ok(self.store.renew(&self.key, owner, lease, LONG).await?)
    }

    pub(crate) async fn completes(&self, owner: OwnerToken) -> Checked<bool> {
        Ok(self.store.complete(&self.key, owner, any_bytes(200), LONG).await?)
    }

    pub(super) async fn takes_over(&self, previous: OwnerToken) -> Checked<bool> {
        Ok(self.store.take_over(&self.new_claim(LONG, LONG), previous).await?)
    }

    pub(super) async fn complete(
        &self,
        claim: &Claim,
        data: Bytes,
        ttl: Duration,
    ) -> Checked<Record> {
        let is_done = self.store.complete(&self.key, claim.owner, data.clone(), ttl).await?;
        ensure(is_done, "the owner must be able to complete")?;
        Ok(Record::new(claim.owner, RecordState::Completed, data))
    }

    /// Both `get` and someone else's claim must find `expected`.
    pub(crate) async fn holds(&self, expected: &Record, rule: &str) -> Checked {
        let read = self.store.get(&self.key).await?;
        ensure(
            read.as_ref() == Some(expected),
            &format!("{rule}, but `get` gave {read:?} for {expected:?}"),
        )?;
        let found = self.store.claim(&self.new_claim(LONG, LONG)).await?;
        ensure(
            found == Claimed::Taken(expected.clone()),
            &format!("{rule}, but `claim` gave {found:?} for {expected:?}"),
        )
    }

    pub(super) async fn is_free(&self, rule: &str) -> Checked {
        ensure(self.store.get(&self.key).await?.is_none(), rule)?;
        let claim = self.claimed(LONG, LONG).await?;
        self.holds(
            &record(&claim, RecordState::Leased),
            "a new claim must replace all of an old record",
        )
        .await
    }
}

pub(crate) fn record(claim: &Claim, state: RecordState) -> Record {
    Record::new(claim.owner, state, claim.data.clone())
}

/// Long ones repeat, since a debug build is slow to draw megabytes.
pub(super) fn any_bytes(length: usize) -> Bytes {
    let mut block = vec![0; length.clamp(1, 8191)];
    rand::fill(&mut block[..]);
    Bytes::from(block.repeat(length.div_ceil(block.len()))).slice(..length)
}

pub(super) const RACES: usize = 20;
const RACERS: usize = 8;

/// Runs `racer` in several tasks at once, and counts those that say they won.
pub(super) async fn winners<F>(it: &Subject, racer: impl Fn(Subject) -> F) -> Checked<usize>
where
    F: Future<Output = Checked<bool>> + Send + 'static,
{
    let outcomes = try_join_all((0..RACERS).map(|_| tokio::spawn(racer(it.clone())))).await;
    let outcomes = outcomes.map_err(|panic| Problem(panic.to_string()))?;
    outcomes.into_iter().map(|won| won.map(usize::from)).sum()
}
