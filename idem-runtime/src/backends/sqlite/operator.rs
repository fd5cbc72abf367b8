//! The reads that only an operator makes: listing and checking.

use std::time::Duration;

use sqlx::{AssertSqlSafe, Row, SqlitePool, sqlite::SqliteRow};

use super::statements::{self, Found};
use crate::{
    backends::listing::sql::{self, Dialect},
    store::{Finding, Listed, Page, Query, StoreError},
};

const DIALECT: Dialect =
    Dialect { matches: ("GLOB", "*"), bytes: |bytes| format!("x'{}'", hex::encode(bytes)) };
/// `PRAGMA synchronous` from which every commit is synced.
const FULL: i64 = 2;

/// A lease counts as ended if it had by `leases_at`.
pub(super) async fn list(
    query: &Query,
    leases_at: i64,
    pool: &SqlitePool,
) -> Result<Page, StoreError> {
    // The inner query sorts nothing but keys, and can often do with an index alone.
    let statement = format!(
        "SELECT key, owner, lease_ends_at <= ?1 AS lease_has_ended, expires_at - ?2 AS millis_left, substr(data, 1, {}) AS data
         FROM idem_records WHERE rowid IN (SELECT rowid FROM idem_records {} {})",
        Query::DATA_NEEDED,
        if query.wants_only_open() { "INDEXED BY idem_records_open" } else { "" },
        sql::clauses(query, &DIALECT)?
    );
    let statement = sqlx::query(AssertSqlSafe(statement))
        .persistent(false)
        .bind(leases_at)
        .bind(statements::now());
    let rows = statement.fetch_all(pool).await.map_err(StoreError::new)?;
    let rows = rows.iter().map(|row| Ok((row.try_get("key")?, listed(row))));
    Ok(sql::page(query, rows.collect::<sqlx::Result<_>>().map_err(StoreError::new)?))
}

/// `None` if it has expired, or is no record of idem's.
fn listed(row: &SqliteRow) -> Option<Listed> {
    let key = row.try_get::<&str, _>("key").ok()?.parse().ok()?;
    let left = row.try_get::<i64, _>("millis_left").ok().filter(|left| *left > 0)?;
    let Found::Whole(record) = statements::found(row).ok()? else { return None };
    Some(Listed::new(key, record, Duration::from_millis(left.unsigned_abs())))
}

pub(super) async fn findings(pool: &SqlitePool) -> sqlx::Result<Vec<Finding>> {
    let synchronous: i64 = sqlx::query_scalar("PRAGMA synchronous").fetch_one(pool).await?;
    let durability = match synchronous {
        FULL.. => Finding::ok("durability", "this connection syncs every commit"),
        _ => Finding::warning(
            "durability",
            "`synchronous` is below FULL, so a power cut can lose records, and their requests then run again",
            "give the pool `SqliteSynchronous::Full`",
        ),
    };
    let indexes = match statements::has_tables(pool).await? {
        true => Finding::ok("indexes", "the table has its indexes"),
        false => Finding::warning(
            "indexes",
            "the table lacks an index, so sweeps or transactions read all of it",
            "start the service, which adds it, or run what `idem schema` prints",
        ),
    };
    Ok(vec![durability, indexes])
}
