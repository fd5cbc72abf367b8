//! Stands between the network and the store, and checks what the store has promised to whom.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::body::Bytes;
use idem_runtime::store::{Claim, Claimed, OwnerToken, Record, StorageKey, Store, StoreError};
use idem_tests::stores::ModelStore;
use tokio::time::Instant;

#[derive(Clone)]
pub struct Referee {
    store: ModelStore,
    books: Arc<Mutex<Books>>,
}

#[derive(Default)]
struct Books {
    /// When each lease that the store has granted ends.
    leases: HashMap<StorageKey, HashMap<OwnerToken, Instant>>,
    completed: HashSet<StorageKey>,
    /// The leases under which a handler has started.
    used: HashSet<OwnerToken>,
    violations: Vec<String>,
}

impl Books {
    fn holder(&self, key: &StorageKey) -> Option<OwnerToken> {
        self.leases
            .get(key)?
            .iter()
            .find(|(_, end)| **end > Instant::now())
            .map(|(owner, _)| *owner)
    }

    fn grant(&mut self, key: &StorageKey, owner: OwnerToken, lease: Duration) {
        if self.holder(key).is_some_and(|holder| holder != owner) {
            self.violations.push("two runs were given the key together".to_owned());
        }
        self.leases.entry(key.clone()).or_default().insert(owner, Instant::now() + lease);
    }
}

impl Referee {
    pub fn new(store: ModelStore) -> Self {
        Self { store, books: Arc::default() }
    }

    pub fn expect(&self, holds: bool, rule: &str) {
        self.books.lock().unwrap().violations.extend((!holds).then(|| rule.to_owned()));
    }

    pub fn violations(&self) -> Vec<String> {
        self.books.lock().unwrap().violations.clone()
    }

    pub fn run_starts(&self, key: &StorageKey) {
        let (is_completed, has_own_lease) = {
            let mut books = self.books.lock().unwrap();
            (
                books.completed.contains(key),
                books.holder(key).is_some_and(|holder| books.used.insert(holder)),
            )
        };
        self.expect(!is_completed, "a run started after a result was stored");
        self.expect(has_own_lease, "a run started without a live lease of its own");
    }

    fn grant_if(&self, granted: bool, key: &StorageKey, owner: OwnerToken, lease: Duration) {
        if granted {
            self.books.lock().unwrap().grant(key, owner, lease);
        }
    }
}

impl Store for Referee {
    async fn claim(&self, claim: &Claim) -> Result<Claimed, StoreError> {
        let claimed = self.store.claim(claim).await?;
        self.grant_if(claimed == Claimed::Won, &claim.key, claim.owner, claim.lease);
        Ok(claimed)
    }

    async fn take_over(&self, claim: &Claim, previous: OwnerToken) -> Result<bool, StoreError> {
        self.store
            .take_over(claim, previous)
            .await
            .inspect(|&won| self.grant_if(won, &claim.key, claim.owner, claim.lease))
    }

    async fn renew(
        &self,
        key: &StorageKey,
        owner: OwnerToken,
        lease: Duration,
        ttl: Duration,
    ) -> Result<bool, StoreError> {
        self.store
            .renew(key, owner, lease, ttl)
            .await
            .inspect(|&renewed| self.grant_if(renewed, key, owner, lease))
    }

    async fn complete(
        &self,
        key: &StorageKey,
        owner: OwnerToken,
        data: Bytes,
        ttl: Duration,
    ) -> Result<bool, StoreError> {
        let is_done = self.store.complete(key, owner, data, ttl).await?;
        self.grant_if(is_done, key, owner, Duration::ZERO);
        self.books.lock().unwrap().completed.extend(is_done.then(|| key.clone()));
        Ok(is_done)
    }

    async fn release(&self, key: &StorageKey, owner: OwnerToken) -> Result<(), StoreError> {
        self.books.lock().unwrap().leases.entry(key.clone()).or_default().remove(&owner);
        self.store.release(key, owner).await
    }

    async fn get(&self, key: &StorageKey) -> Result<Option<Record>, StoreError> {
        self.store.get(key).await
    }

    async fn forget(&self, key: &StorageKey, owner: OwnerToken) -> Result<bool, StoreError> {
        self.store.forget(key, owner).await
    }
}
