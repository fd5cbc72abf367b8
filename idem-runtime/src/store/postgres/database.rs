//! The store's own connections, and the upkeep of its tables.

use std::{error::Error, sync::Arc, time::Duration};

use sqlx::{
    AssertSqlSafe, ConnectOptions, PgPool, Postgres, pool::PoolConnection, postgres::PgRow,
};
use tokio::sync::OnceCell;

use super::statements::Tables;
use crate::{
    store::{StoreError, sweep},
    support::alarm::{Alarm, Chore, Tick},
};

const OWN_CONNECTIONS: u32 = 8;
/// sqlx retries a refused connection for this long, with pauses of up to a fifth of it.
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(4);
/// The server has ended this session: a restart, or an administrator.
const SESSION_ENDED: &str = "57P01";

pub(super) struct Database {
    pub(super) handlers: PgPool,
    pub(super) tables: Tables,
    own: PgPool,
    prepared: OnceCell<()>,
    alarm: Alarm,
}

impl Database {
    pub(super) fn new(handlers: PgPool, tables: Tables) -> Self {
        let settings =
            handlers.options().clone().min_connections(0).max_connections(OWN_CONNECTIONS);
        // Testing a connection first would be a second round trip. A dead one is retried instead.
        let settings = settings.test_before_acquire(false).acquire_timeout(ACQUIRE_TIMEOUT);
        let own = settings.connect_lazy_with(own_options(&handlers));
        Self { handlers, tables, own, prepared: OnceCell::new(), alarm: Alarm::new() }
    }

    /// Creates the tables if they are missing, and starts the sweeps.
    pub(super) async fn prepare(self: &Arc<Self>) -> Result<(), StoreError> {
        if self.prepared.initialized() {
            return Ok(());
        }
        let create = async || {
            if !self.send(self.tables.find_missing()).await?.is_empty() {
                self.send(self.tables.create()).await?;
            }
            self.run_by(self.alarm.now());
            Ok(())
        };
        let prepared = Box::pin(self.prepared.get_or_try_init(create)).await;
        prepared.copied().map_err(|error: sqlx::Error| {
            StoreError::context(format!("cannot set up the table {}", self.tables.records), error)
        })
    }

    /// Runs the statements as one transaction, and returns the rows of them all.
    pub(super) async fn query(
        self: &Arc<Self>,
        statements: String,
    ) -> Result<Vec<PgRow>, StoreError> {
        self.prepare().await?;
        self.send(statements).await.map_err(StoreError::new)
    }

    async fn send(&self, statements: String) -> sqlx::Result<Vec<PgRow>> {
        // Whatever the database's default is: the statements count on a new snapshot for each.
        let sql = Arc::new(format!("SET TRANSACTION ISOLATION LEVEL READ COMMITTED; {statements}"));
        let mut idle_connections_left = OWN_CONNECTIONS;
        loop {
            // The service may have been given new credentials since the last connection.
            let acquired = self
                .own
                .acquire()
                .await
                .inspect_err(|_| self.own.set_connect_options(own_options(&self.handlers)));
            let mut in_use = InUse(None);
            let connection = in_use.0.insert(acquired?);
            match sqlx::raw_sql(AssertSqlSafe(Arc::clone(&sql))).fetch_all(&mut **connection).await
            {
                // After a restart every idle connection is dead. Each statement is safe to repeat.
                Err(error) if is_disconnect(&error) && idle_connections_left > 0 => {
                    idle_connections_left -= 1
                }
                result => {
                    drop(in_use.0.take());
                    return result;
                }
            }
        }
    }
}

/// Statements are not logged: a completion's holds a response.
fn own_options(handlers: &PgPool) -> sqlx::postgres::PgConnectOptions {
    (*handlers.connect_options()).clone().disable_statement_logging()
}

/// Closes a connection that is dropped in mid-query. The pool would wait on it, perhaps for ever.
struct InUse(Option<PoolConnection<Postgres>>);

impl Drop for InUse {
    fn drop(&mut self) {
        drop(self.0.take().map(PoolConnection::detach));
    }
}

fn code_is(error: &sqlx::Error, code: &str) -> bool {
    error.as_database_error().and_then(|error| error.code()).is_some_and(|found| found == code)
}

fn is_disconnect(error: &sqlx::Error) -> bool {
    matches!(error, sqlx::Error::Io(_)) || code_is(error, SESSION_ENDED)
}

pub(super) fn has_code(error: &StoreError, code: &str) -> bool {
    error
        .source()
        .and_then(|source| source.downcast_ref())
        .is_some_and(|error| code_is(error, code))
}

impl Chore for Database {
    fn alarm(&self) -> &Alarm {
        &self.alarm
    }

    async fn run(self: &Arc<Self>) -> Tick {
        let delete_batch = || async {
            self.send(self.tables.sweep())
                .await
                .map(|rows| rows.len() as u64)
                .map_err(StoreError::new)
        };
        sweep::sweep(&self.alarm, delete_batch).await
    }
}
