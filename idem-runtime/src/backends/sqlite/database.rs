//! The store's own connections, its reads, and the upkeep of its table.

use std::{sync::Arc, time::Duration};

use sqlx::SqlitePool;
use tokio::{
    sync::{OnceCell, Semaphore},
    time::Instant,
};

use super::{
    operator,
    statements::{self, Found},
    write_lock::{WriteLock, is_busy},
};
use crate::{
    backends::{
        large::{LARGE, LargeReads},
        sweep,
    },
    store::{OwnerToken, Page, Query, Record, StorageKey, StoreError},
    support::{
        alarm::{Alarm, Chore, Tick},
        lock,
    },
};

/// The first with the operator `->>`.
const OLDEST_VERSION: [u32; 2] = [3, 38];
const READING_CONNECTIONS: u32 = 3;
/// Creating or upgrading the tables waits this long for other writers.
const TIME_TO_SET_UP: Duration = Duration::from_secs(20);
const PAUSE_BETWEEN_SETUP_TRIES: Duration = Duration::from_millis(50);
/// How soon upkeep resumes after a use, if it had ended with its runtime.
const UPKEEP_RESUMES_WITHIN: Duration = Duration::from_secs(10);

pub(super) struct Database {
    pub(super) handlers: SqlitePool,
    /// One connection, which no read can keep from a renewal.
    pub(super) writing: SqlitePool,
    pub(super) write_lock: WriteLock,
    /// The handler's transaction that is open in this process.
    pub(super) open: std::sync::Mutex<Option<OpenSince>>,
    pub(super) reading: SqlitePool,
    large_reads: LargeReads,
    /// Large records are read one at a time, which leaves the other connections to other keys.
    large_reader: Semaphore,
    /// So are pages.
    lister: Semaphore,
    prepared: OnceCell<()>,
    alarm: Alarm,
}

#[derive(Clone, Copy)]
pub(super) struct OpenSince {
    pub(super) locked_at: i64,
    pub(super) owner: Option<OwnerToken>,
}

impl Database {
    pub(super) fn new(handlers: SqlitePool) -> Self {
        let own = |connections| {
            let settings = handlers.options().clone().min_connections(0);
            let settings = settings.max_connections(connections).test_before_acquire(false);
            settings.connect_lazy_with((*handlers.connect_options()).clone())
        };
        Self {
            writing: own(1),
            reading: own(READING_CONNECTIONS),
            handlers,
            write_lock: WriteLock::new(),
            open: std::sync::Mutex::default(),
            large_reads: LargeReads::default(),
            large_reader: Semaphore::new(1),
            lister: Semaphore::new(1),
            prepared: OnceCell::new(),
            alarm: Alarm::new(),
        }
    }

    pub(super) fn is_in_transaction(&self, owner: OwnerToken) -> bool {
        lock(&self.open).is_some_and(|open| open.owner == Some(owner))
    }

    pub(super) async fn read(
        self: &Arc<Self>,
        key: &StorageKey,
    ) -> Result<Option<Record>, StoreError> {
        self.prepare().await?;
        loop {
            match self.find(key, LARGE).await? {
                None => return Ok(None),
                Some(Found::Whole(record)) => return Ok(Some(record)),
                Some(Found::Large(owner, state)) => {
                    let read = self.large_reads.read_seen(key, owner, state, self.read_large(key));
                    if let Some(record) = read.await? {
                        return Ok(Some(record));
                    }
                }
            }
        }
    }

    async fn read_large(&self, key: &StorageKey) -> Result<Option<Record>, StoreError> {
        let _only_one = self.large_reader.acquire().await;
        match self.find(key, usize::MAX).await? {
            None => Ok(None),
            Some(Found::Whole(record)) => Ok(Some(record)),
            Some(Found::Large(..)) => Err(StoreError::unreadable()),
        }
    }

    async fn find(&self, key: &StorageKey, size_limit: usize) -> Result<Option<Found>, StoreError> {
        statements::get(key, self.leases_at(), size_limit, &self.reading).await
    }

    pub(super) async fn list(self: &Arc<Self>, query: &Query) -> Result<Page, StoreError> {
        self.prepare().await?;
        let _only_one = self.lister.acquire().await;
        operator::list(query, self.leases_at(), &self.reading).await
    }

    /// While a transaction keeps every renewal out, leases stand still.
    pub(super) fn leases_at(&self) -> i64 {
        lock(&self.open).map_or_else(statements::now, |open| open.locked_at)
    }

    /// Creates the table if it is missing, and keeps the upkeep going.
    pub(super) async fn prepare(self: &Arc<Self>) -> Result<(), StoreError> {
        let set_up = async || {
            // Changing the journal mode does not wait for other processes, as other statements do.
            let deadline = Instant::now() + TIME_TO_SET_UP;
            while Instant::now() < deadline {
                match self.set_up().await {
                    Err(error) if is_busy(&error) => {
                        tokio::time::sleep(PAUSE_BETWEEN_SETUP_TRIES).await
                    }
                    outcome => return outcome,
                }
            }
            self.set_up().await
        };
        self.prepared.get_or_try_init(set_up).await.map_err(|error| self.cannot_set_up(error))?;
        self.run_by(self.alarm.now().plus(UPKEEP_RESUMES_WITHIN));
        Ok(())
    }

    pub(super) async fn require_table(&self) -> Result<(), StoreError> {
        match statements::exists("idem_records", &self.reading).await {
            Ok(true) => Ok(()),
            Ok(false) => Err(self.cannot_set_up(
                "it has no table `idem_records`: check the path, or start the service once",
            )),
            Err(error) => Err(self.cannot_set_up(error)),
        }
    }

    fn cannot_set_up(
        &self,
        cause: impl Into<Box<dyn std::error::Error + Send + Sync>>,
    ) -> StoreError {
        let file = self.reading.connect_options().get_filename().display().to_string();
        StoreError::context(format!("cannot set up the SQLite database {file:?}"), cause)
    }

    async fn set_up(self: &Arc<Self>) -> sqlx::Result<()> {
        let version: String =
            sqlx::query_scalar("SELECT sqlite_version()").fetch_one(&self.reading).await?;
        check_version(&version).map_err(|fix| sqlx::Error::Configuration(fix.into()))?;
        let mode: String =
            sqlx::query_scalar("PRAGMA journal_mode = WAL").fetch_one(&self.reading).await?;
        if mode != "wal" {
            let fix = "it must be a file that allows write-ahead logging; for a store in memory, use `memory:`";
            return Err(sqlx::Error::Configuration(fix.into()));
        }
        if !statements::has_tables(&self.reading).await? {
            let mut transaction = self.reading.begin_with("BEGIN IMMEDIATE").await?;
            let locked_at = statements::now();
            statements::create_schema(&mut transaction).await?;
            // Indexing an earlier release's large table keeps renewals out for seconds.
            statements::extend_leases(locked_at, &mut transaction).await?;
            transaction.commit().await?;
        }
        self.run_by(self.alarm.now());
        Ok(())
    }

    async fn sweep_batch(&self) -> sqlx::Result<u64> {
        if !statements::has_expired_rows(&self.reading).await? {
            return Ok(0);
        }
        let (mut transaction, _turn) =
            self.write_lock.begin_behind_the_store(&self.reading).await?;
        let deleted = statements::sweep(&mut transaction).await?;
        transaction.commit().await.map(|()| deleted)
    }
}

fn check_version(version: &str) -> Result<(), String> {
    let [major, minor] = OLDEST_VERSION;
    match version.split('.').map_while(|number| number.parse::<u32>().ok()).lt(OLDEST_VERSION) {
        true => {
            Err(format!("the library is SQLite {version}, and idem needs {major}.{minor} or later"))
        }
        false => Ok(()),
    }
}

impl Chore for Database {
    fn alarm(&self) -> &Alarm {
        &self.alarm
    }

    async fn run(self: &Arc<Self>) -> Tick {
        sweep::sweep(&self.alarm, || async { self.sweep_batch().await.map_err(StoreError::new) })
            .await
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_library_that_is_too_old_is_refused_by_name() {
        let versions = ["3.7.17", "3.37.2", "3.38.0", "3.40.1", "4.0.0"];
        assert_eq!(
            versions.map(|it| super::check_version(it).is_ok()),
            [false, false, true, true, true]
        );
        assert!(
            super::check_version("3.37.2")
                .unwrap_err()
                .contains("SQLite 3.37.2, and idem needs 3.38")
        );
    }
}
