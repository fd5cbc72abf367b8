//! A cache and a lock in one map.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use axum::body::Bytes;
use idem_runtime::store::{Cache, Lock, OwnerToken, StoreError};
use tokio::{task::yield_now, time::Instant};

type Entries = HashMap<String, (Bytes, Instant)>;

/// It yields before each step, as a server's round trip would.
#[derive(Clone, Default)]
pub struct Table {
    entries: Arc<Mutex<Entries>>,
    fails_to_unlock: Arc<AtomicBool>,
    next_set_delay: Arc<Mutex<Option<Duration>>>,
}

impl Table {
    pub fn fail_to_unlock(&self) {
        self.fails_to_unlock.store(true, SeqCst);
    }

    pub fn delay_next_set(&self, delay: Duration) {
        *self.next_set_delay.lock().unwrap() = Some(delay);
    }

    async fn step<T>(&self, step: impl FnOnce(&mut Entries) -> T) -> Result<T, StoreError> {
        yield_now().await;
        let mut entries = self.entries.lock().unwrap();
        entries.retain(|_, (_, expiry)| *expiry > Instant::now());
        Ok(step(&mut entries))
    }
}

impl Cache for Table {
    async fn get(&self, key: &str) -> Result<Option<Bytes>, StoreError> {
        self.step(|entries| entries.get(key).map(|(value, _)| value.clone())).await
    }

    async fn set(&self, key: &str, value: Bytes, ttl: Duration) -> Result<(), StoreError> {
        let delay = self.next_set_delay.lock().unwrap().take();
        if let Some(delay) = delay {
            tokio::time::sleep(delay).await;
        }
        self.step(|entries| drop(entries.insert(key.to_owned(), (value, Instant::now() + ttl))))
            .await
    }

    async fn remove(&self, key: &str) -> Result<(), StoreError> {
        self.step(|entries| drop(entries.remove(key))).await
    }
}

impl Lock for Table {
    async fn try_lock(
        &self,
        key: &str,
        owner: OwnerToken,
        ttl: Duration,
    ) -> Result<bool, StoreError> {
        let mine = (Bytes::from(owner.to_string()), Instant::now() + ttl);
        self.step(|entries| {
            let is_free = entries.get(key).is_none_or(|(holder, _)| *holder == mine.0);
            entries.extend(is_free.then(|| (key.to_owned(), mine)));
            is_free
        })
        .await
    }

    async fn unlock(&self, key: &str, owner: OwnerToken) -> Result<(), StoreError> {
        if self.fails_to_unlock.load(SeqCst) {
            return Err(StoreError::new("the lock was told to fail"));
        }
        self.step(|entries| {
            entries.retain(|name, (holder, _)| name != key || *holder != owner.to_string())
        })
        .await
    }
}
