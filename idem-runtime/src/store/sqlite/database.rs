//! The store's own connections, the order of writers, and the upkeep of its table.

use std::{sync::Arc, time::Duration};

use sqlx::SqlitePool;
use tokio::sync::{Mutex, OnceCell};

use super::statements::{self, Write};
use crate::{
    store::{
        OwnerToken, Record, StorageKey, StoreError,
        batch::{Executor, Pace},
        sweep,
    },
    support::{
        alarm::{Alarm, Chore, Tick},
        lock,
    },
};

/// One writes, and the rest read.
const OWN_CONNECTIONS: u32 = 4;
const SETUP_TRIES: u32 = 100;
const PAUSE_BETWEEN_SETUP_TRIES: Duration = Duration::from_millis(50);
const SQLITE_BUSY: i32 = 5;

pub(super) struct Database {
    pub(super) handlers: SqlitePool,
    /// Whoever writes in this process holds it. It is fair, which SQLite's own lock is not.
    pub(super) write_turn: Arc<Mutex<()>>,
    /// Handlers queue here first, so that a claim waits for one of them at most.
    pub(super) handler_turn: Arc<Mutex<()>>,
    /// The handler's transaction that is open in this process.
    pub(super) open: std::sync::Mutex<Option<OpenSince>>,
    own: SqlitePool,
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
        let settings =
            handlers.options().clone().min_connections(0).max_connections(OWN_CONNECTIONS);
        let own = settings
            .test_before_acquire(false)
            .connect_lazy_with((*handlers.connect_options()).clone());
        Self {
            handlers,
            own,
            write_turn: Arc::default(),
            handler_turn: Arc::default(),
            open: std::sync::Mutex::default(),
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
        // While a transaction keeps every renewal out, leases stand still.
        let leases_at = lock(&self.open).map_or_else(statements::now, |open| open.locked_at);
        statements::get(key, leases_at, &self.own).await
    }

    /// Creates the table if it is missing, and starts the sweeps.
    pub(super) async fn prepare(self: &Arc<Self>) -> Result<(), StoreError> {
        let set_up = async || {
            // Changing the journal mode does not wait for other processes, as other statements do.
            for _ in 1..SETUP_TRIES {
                match self.set_up().await {
                    Err(error) if is_busy(&error) => {
                        tokio::time::sleep(PAUSE_BETWEEN_SETUP_TRIES).await
                    }
                    outcome => return outcome,
                }
            }
            self.set_up().await
        };
        self.prepared.get_or_try_init(set_up).await.copied().map_err(|error| {
            let file = self.own.connect_options().get_filename().display().to_string();
            StoreError::context(format!("cannot set up the SQLite database {file:?}"), error)
        })
    }

    async fn set_up(self: &Arc<Self>) -> sqlx::Result<()> {
        let mode: String =
            sqlx::query_scalar("PRAGMA journal_mode = WAL").fetch_one(&self.own).await?;
        if mode != "wal" {
            let fix = "it must be a file that allows write-ahead logging; for a store in memory, use `memory:`";
            return Err(sqlx::Error::Configuration(fix.into()));
        }
        sqlx::raw_sql(statements::SCHEMA).execute(&self.own).await?;
        self.run_by(self.alarm.now());
        Ok(())
    }

    async fn sweep_batch(&self) -> sqlx::Result<u64> {
        if !statements::has_expired_rows(&self.own).await? {
            return Ok(0);
        }
        let _turn = self.write_turn.lock().await;
        statements::sweep(&self.own).await
    }
}

fn is_busy(error: &sqlx::Error) -> bool {
    let code = error.as_database_error().and_then(|error| error.code()?.parse::<i32>().ok());
    code.is_some_and(|extended| extended & 0xff == SQLITE_BUSY)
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

/// Applies whatever writes are queued in one transaction, and so with one sync to disk.
pub(super) struct Writer(pub(super) Arc<Database>);

impl Executor for Writer {
    type Call = Write;
    type Reply = bool;
    const PACE: Pace = Pace { lanes: 1, backlog: usize::MAX, yields_first: false };

    fn size(write: &Write) -> usize {
        if let Write::Complete(completion) = write { completion.data.len() } else { 0 }
    }

    async fn execute(&self, writes: &[Write]) -> Result<Vec<bool>, StoreError> {
        self.0.prepare().await?;
        let _turn = self.0.write_turn.lock().await;
        let applied = async {
            let mut transaction = self.0.own.begin_with("BEGIN IMMEDIATE").await?;
            let mut replies = Vec::with_capacity(writes.len());
            for write in writes {
                replies.push(write.apply(&mut transaction).await?);
            }
            transaction.commit().await.map(|()| replies)
        };
        applied.await.map_err(StoreError::new)
    }
}
