//! The store in Postgres.

mod batches;
mod database;
mod statements;
pub(crate) mod transaction;

use std::{fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use sqlx::{
    ConnectOptions, Connection, PgPool,
    postgres::{PgConnectOptions, PgPoolOptions},
};
use url::Url;

use self::{
    batches::{Claims, Completions},
    database::{Database, has_code},
    statements::Tables,
};
use super::{
    Claim, Claimed, OwnerToken, Record, StorageKey, Store, StoreError, batch::Batcher, dial,
    transaction::Completion,
};

const TABLE_PARAMETER: &str = "idem_table";
const LOCK_NOT_AVAILABLE: &str = "55P03";

/// Keeps records in Postgres, where a handler's [`Tx`](crate::Tx) can commit together with them.
///
/// It creates its two tables on first use and sweeps expired rows by itself. Claims and renewals
/// go over up to eight connections of its own, so that a pool full of handlers cannot starve them.
/// It prepares no named statement, and so works behind any transaction pooler. Cheap to clone.
#[derive(Clone)]
pub struct PostgresStore(Arc<Inner>);

struct Inner {
    database: Arc<Database>,
    claims: Batcher<Claims>,
    completions: Batcher<Completions>,
}

impl PostgresStore {
    /// The table that holds the records unless another is named.
    pub const DEFAULT_TABLE: &str = "idem_records";

    /// Connects to `postgres://user:password@host/database`, and creates the tables if they are
    /// missing.
    ///
    /// The URL takes sqlx's parameters, such as `sslmode` and `sslrootcert`, and `idem_table` for
    /// the table's name.
    ///
    /// # Errors
    ///
    /// If the URL is wrong, the server cannot be reached, or the tables cannot be created.
    pub async fn connect(url: &str) -> Result<Self, StoreError> {
        let (options, table) = parse_url(url)
            .map_err(|error| StoreError::context("the Postgres URL is not valid", error))?;
        let tables = Tables::new(&table)?;
        // A pool would retry a refused connection until it timed out, and then report only that.
        dial::first_contact("Postgres", url, options.connect()).await?.close().await.ok();
        let store = Self::with_tables(PgPoolOptions::new().connect_lazy_with(options), tables);
        store.0.database.prepare().await?;
        Ok(store)
    }

    /// Uses the service's pool for handlers' transactions, and its settings for the store's own
    /// connections.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn from_pool(pool: PgPool) -> Self {
        Self::with_tables(pool, Tables::default())
    }

    /// As [`from_pool`](Self::from_pool), with the records in `table`, or `schema.table`.
    ///
    /// # Errors
    ///
    /// Unless each part of the name is 1 to 48 ASCII letters, digits and `_`.
    pub fn from_pool_with_table(pool: PgPool, table: &str) -> Result<Self, StoreError> {
        Ok(Self::with_tables(pool, Tables::new(table)?))
    }

    /// The SQL that creates the store's tables, for a team that runs its own migrations. Where
    /// they exist, the store needs no right to create any.
    ///
    /// # Errors
    ///
    /// As [`from_pool_with_table`](Self::from_pool_with_table).
    pub fn schema(table: &str) -> Result<String, StoreError> {
        Ok(Tables::new(table)?.schema())
    }

    /// The pool that [`Tx`](crate::Tx) draws from.
    pub fn pool(&self) -> &PgPool {
        &self.0.database.handlers
    }

    fn with_tables(pool: PgPool, tables: Tables) -> Self {
        let database = Arc::new(Database::new(pool, tables));
        Self(Arc::new(Inner {
            claims: Batcher::new(Claims(Arc::clone(&database))),
            completions: Batcher::new(Completions(Arc::clone(&database))),
            database,
        }))
    }

    fn tables(&self) -> &Tables {
        &self.0.database.tables
    }

    /// Whether the statements changed a row. Each of them returns the rows that it changes.
    async fn changes(&self, sql: String) -> Result<bool, StoreError> {
        Ok(!self.0.database.query(sql).await?.is_empty())
    }
}

fn parse_url(
    url: &str,
) -> Result<(PgConnectOptions, String), Box<dyn std::error::Error + Send + Sync>> {
    let mut url = Url::parse(url)?;
    let (ours, others): (Vec<_>, Vec<_>) =
        url.query_pairs().into_owned().partition(|(name, _)| name == TABLE_PARAMETER);
    url.query_pairs_mut().clear().extend_pairs(others);
    let table = ours
        .into_iter()
        .next_back()
        .map_or_else(|| PostgresStore::DEFAULT_TABLE.to_owned(), |(_, table)| table);
    Ok((PgConnectOptions::from_url(&url)?, table))
}

impl Store for PostgresStore {
    async fn claim(&self, claim: &Claim) -> Result<Claimed, StoreError> {
        self.0.claims.call(claim.clone()).await?
    }

    async fn take_over(&self, claim: &Claim, previous: OwnerToken) -> Result<bool, StoreError> {
        match self.0.database.query(self.tables().take_over(claim, previous)).await {
            Ok(rows) => Ok(rows.iter().any(statements::is_takeover)),
            // The row is being completed, renewed or taken over at this very moment.
            Err(error) if has_code(&error, LOCK_NOT_AVAILABLE) => Ok(false),
            Err(error) => Err(error),
        }
    }

    async fn renew(
        &self,
        key: &StorageKey,
        owner: OwnerToken,
        lease: Duration,
        ttl: Duration,
    ) -> Result<bool, StoreError> {
        self.changes(self.tables().renew(key, owner, lease, ttl)).await
    }

    async fn complete(
        &self,
        key: &StorageKey,
        owner: OwnerToken,
        data: Bytes,
        ttl: Duration,
    ) -> Result<bool, StoreError> {
        self.0.completions.call(Completion { key: key.clone(), owner, data, ttl }).await
    }

    async fn release(&self, key: &StorageKey, owner: OwnerToken) -> Result<(), StoreError> {
        self.changes(self.tables().release(key, owner)).await.map(drop)
    }

    async fn get(&self, key: &StorageKey) -> Result<Option<Record>, StoreError> {
        let rows = self.0.database.query(self.tables().get(key)).await?;
        rows.first().map(statements::record).transpose()
    }

    async fn forget(&self, key: &StorageKey, owner: OwnerToken) -> Result<bool, StoreError> {
        self.changes(self.tables().forget(key, owner)).await
    }
}

impl fmt::Debug for PostgresStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresStore")
            .field("table", &self.tables().records)
            .finish_non_exhaustive()
    }
}
