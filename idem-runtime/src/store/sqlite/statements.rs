//! The store's SQL. SQLite has no server, so its clock is the machine's.

use std::time::{Duration, SystemTime};

use sqlx::{Sqlite, SqliteConnection, SqlitePool, query::Query, sqlite::SqliteArguments};

use crate::store::{
    Claim, OwnerToken, Record, RecordState, StorageKey, StoreError, sweep, transaction::Completion,
};

pub(super) const SCHEMA: &str = include_str!("schema.sql");

type Statement = Query<'static, Sqlite, SqliteArguments>;

pub(super) enum Write {
    Claim(Claim),
    TakeOver(Claim, OwnerToken),
    Renew { key: StorageKey, owner: OwnerToken, lease: Duration, ttl: Duration },
    Complete(Completion),
    Release(StorageKey, OwnerToken),
    Forget(StorageKey, OwnerToken),
}

impl Write {
    /// Says whether it changed the record. The caller holds the write lock, so the time is current.
    pub(super) async fn apply(&self, connection: &mut SqliteConnection) -> sqlx::Result<bool> {
        changes(self.statement(), connection).await
    }

    fn statement(&self) -> Statement {
        match self {
            Self::Claim(claim) => claiming(
                "INSERT INTO idem_records (key, owner, lease_ends_at, expires_at, data) VALUES (?1, ?2, ?3 + ?4, ?3 + ?4 + ?5, ?6)
                 ON CONFLICT (key) DO UPDATE SET owner = ?2, lease_ends_at = ?3 + ?4, expires_at = ?3 + ?4 + ?5, data = ?6
                 WHERE expires_at <= ?3",
                claim,
            ),
            Self::TakeOver(claim, previous) => claiming(
                "UPDATE idem_records SET owner = ?2, lease_ends_at = ?3 + ?4, expires_at = ?3 + ?4 + ?5, data = ?6
                 WHERE key = ?1 AND owner = ?7 AND expires_at > ?3 AND lease_ends_at <= ?3",
                claim,
            )
            .bind(previous.to_bytes().to_vec()),
            Self::Renew { key, owner, lease, ttl } => owned(
                "UPDATE idem_records SET lease_ends_at = ?3 + ?4, expires_at = ?3 + ?4 + ?5
                 WHERE key = ?1 AND owner = ?2 AND expires_at > ?3 AND lease_ends_at IS NOT NULL",
                key,
                *owner,
            )
            .bind(millis(*lease))
            .bind(millis(*ttl)),
            Self::Complete(completion) => completing(
                "UPDATE idem_records SET lease_ends_at = NULL,
                   expires_at = iif(lease_ends_at IS NULL, expires_at, ?3 + ?4), data = iif(lease_ends_at IS NULL, data, ?5)
                 WHERE key = ?1 AND owner = ?2 AND expires_at > ?3",
                completion,
            ),
            Self::Release(key, owner) => owned(
                "DELETE FROM idem_records WHERE key = ?1 AND owner = ?2 AND expires_at > ?3 AND lease_ends_at IS NOT NULL",
                key,
                *owner,
            ),
            Self::Forget(key, owner) => owned("DELETE FROM idem_records WHERE key = ?1 AND owner = ?2 AND expires_at > ?3", key, *owner),
        }
    }
}

/// It ignores expiry: the transaction's own write lock has kept its renewals out.
pub(super) async fn complete_in_transaction(
    completion: &Completion,
    connection: &mut SqliteConnection,
) -> sqlx::Result<bool> {
    let sql = "UPDATE idem_records SET lease_ends_at = NULL, expires_at = ?3 + ?4, data = ?5
               WHERE key = ?1 AND owner = ?2 AND lease_ends_at IS NOT NULL";
    changes(completing(sql, completion), connection).await
}

/// Adds the time since `locked_at` to each lease that was live then.
pub(super) async fn extend_leases(
    locked_at: i64,
    connection: &mut SqliteConnection,
) -> sqlx::Result<()> {
    let sql =
        "UPDATE idem_records SET lease_ends_at = lease_ends_at + ?2, expires_at = expires_at + ?2
               WHERE lease_ends_at > ?1";
    sqlx::query(sql).bind(locked_at).bind(now() - locked_at).execute(connection).await.map(drop)
}

/// A lease counts as ended if it had by `leases_at`.
pub(super) async fn get(
    key: &StorageKey,
    leases_at: i64,
    pool: &SqlitePool,
) -> Result<Option<Record>, StoreError> {
    let sql = "SELECT owner, lease_ends_at <= ?3, data FROM idem_records WHERE key = ?1 AND expires_at > ?2";
    let row: Option<(Vec<u8>, Option<bool>, Vec<u8>)> = sqlx::query_as(sql)
        .bind(key.to_string())
        .bind(now())
        .bind(leases_at)
        .fetch_optional(pool)
        .await
        .map_err(StoreError::new)?;
    let Some((owner, lease_has_ended, data)) = row else { return Ok(None) };
    let owner = OwnerToken::from_bytes(owner.try_into().map_err(|_| StoreError::unreadable())?);
    Ok(Some(Record::new(
        owner,
        lease_has_ended.map_or(RecordState::Completed, RecordState::in_progress),
        data,
    )))
}

pub(super) async fn has_expired_rows(pool: &SqlitePool) -> sqlx::Result<bool> {
    sqlx::query_scalar("SELECT EXISTS (SELECT 1 FROM idem_records WHERE expires_at <= ?1)")
        .bind(now())
        .fetch_one(pool)
        .await
}

pub(super) async fn sweep(pool: &SqlitePool) -> sqlx::Result<u64> {
    let sql = "DELETE FROM idem_records WHERE rowid IN (SELECT rowid FROM idem_records WHERE expires_at <= ?1 LIMIT ?2)";
    Ok(sqlx::query(sql).bind(now()).bind(sweep::BATCH).execute(pool).await?.rows_affected())
}

async fn changes(statement: Statement, connection: &mut SqliteConnection) -> sqlx::Result<bool> {
    Ok(statement.execute(connection).await?.rows_affected() == 1)
}

/// Binds the key, the owner and the time.
fn owned(sql: &'static str, key: &StorageKey, owner: OwnerToken) -> Statement {
    sqlx::query(sql).bind(key.to_string()).bind(owner.to_bytes().to_vec()).bind(now())
}

/// After those of [`owned`], binds the lease, the ttl and the data.
fn claiming(sql: &'static str, claim: &Claim) -> Statement {
    owned(sql, &claim.key, claim.owner)
        .bind(millis(claim.lease))
        .bind(millis(claim.ttl))
        .bind(claim.data.to_vec())
}

/// After those of [`owned`], binds the ttl and the data.
fn completing(sql: &'static str, completion: &Completion) -> Statement {
    owned(sql, &completion.key, completion.owner)
        .bind(millis(completion.ttl))
        .bind(completion.data.to_vec())
}

pub(super) fn now() -> i64 {
    millis(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}

pub(super) fn millis(duration: Duration) -> i64 {
    duration.as_millis().try_into().unwrap_or(i64::MAX)
}
