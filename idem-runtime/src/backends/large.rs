//! Large records travel apart from the rest, so that they delay no other key.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use tokio::sync::OnceCell;

use crate::{
    store::{OwnerToken, Record, StorageKey, StoreError},
    support::lock,
};

/// A record's data is large from this many bytes on.
pub(super) const LARGE: usize = 32 << 10;

type Read = Arc<OnceCell<Option<Record>>>;

/// Lets everyone who waits for the same large record share one read, and one copy in memory.
#[derive(Default)]
pub(super) struct LargeReads(Mutex<HashMap<(StorageKey, OwnerToken), Read>>);

impl LargeReads {
    /// Reads the record that was just seen as `owner`'s, in `state`. `None` if it has changed since.
    #[cfg(any(feature = "redis-base", feature = "sqlite-base"))]
    pub(super) async fn read_seen(
        &self,
        key: &StorageKey,
        owner: OwnerToken,
        state: crate::store::RecordState,
        fetch: impl Future<Output = Result<Option<Record>, StoreError>>,
    ) -> Result<Option<Record>, StoreError> {
        let is_completed = |state| state == crate::store::RecordState::Completed;
        let is_same =
            |read: &Record| read.owner == owner && is_completed(read.state) == is_completed(state);
        Ok(self.read(key, owner, fetch).await?.filter(is_same).map(|read| Record { state, ..read }))
    }

    /// Reads the record that was just seen as `owner`'s. Only its completion changes its data, so
    /// a read that began earlier is otherwise as good as a new one.
    pub(super) async fn read(
        &self,
        key: &StorageKey,
        owner: OwnerToken,
        fetch: impl Future<Output = Result<Option<Record>, StoreError>>,
    ) -> Result<Option<Record>, StoreError> {
        let record = (key.clone(), owner);
        let read = Arc::clone(lock(&self.0).entry(record.clone()).or_default());
        let reader = Reader { reads: self, record, read: Some(read) };
        let Some(read) = &reader.read else { return fetch.await };
        read.get_or_try_init(|| fetch).await.cloned()
    }
}

struct Reader<'a> {
    reads: &'a LargeReads,
    record: (StorageKey, OwnerToken),
    read: Option<Read>,
}

impl Drop for Reader<'_> {
    /// Whoever comes after a finished read starts a new one, and so finds a record that replaced it.
    fn drop(&mut self) {
        let mut reads = lock(&self.reads.0);
        let Some(read) = self.read.take() else { return };
        let is_current = reads.get(&self.record).is_some_and(|current| Arc::ptr_eq(current, &read));
        if is_current && (read.initialized() || Arc::strong_count(&read) == 2) {
            reads.remove(&self.record);
        }
        // Under the lock, so that exactly one leaver sees itself as the last.
        drop(read);
    }
}
