//! The store's SQL.
//!
//! It goes out as simple queries: one round trip and one transaction for several statements, behind
//! any pooler, and with no plan cached from when the table was empty. Those take no parameters, so
//! values are written into the text. Each is a number, hex digits or a [`StorageKey`], none of
//! which can hold a quote or anything that a client chose.

use std::{fmt::Display, fmt::Write, time::Duration};

use sqlx::{Row, postgres::PgRow};

use super::PostgresStore;
use crate::store::{
    Claim, OwnerToken, Record, RecordState, StorageKey, StoreError, sweep,
    transaction::{Completion, Holder},
};
use crate::support::binary::Hex;

const NOW: &str = "clock_timestamp()";
const BEGIN: &str = "BEGIN; SET LOCAL idem.in_transaction = true";
/// Fails once the transaction that [`BEGIN`] opened is aborted, or the handler has ended it.
pub(super) const IS_IN_TRANSACTION: &str = "SELECT current_setting('idem.in_transaction')::bool";
const MICROSECOND: &str = "interval '1 microsecond'";

/// The quoted names of the store's tables.
///
/// Renewals go to a table of their own. Written to the record, they would make its completion fail
/// inside a REPEATABLE READ or SERIALIZABLE transaction that began before them.
pub(super) struct Tables {
    pub(super) records: String,
    leases: String,
    /// The records table's name, without schema or quotes.
    stem: String,
}

impl Default for Tables {
    fn default() -> Self {
        Self::quoted(None, PostgresStore::DEFAULT_TABLE)
    }
}

impl Tables {
    pub(super) fn new(name: &str) -> Result<Self, StoreError> {
        let (schema, table) =
            name.split_once('.').map_or((None, name), |(schema, table)| (Some(schema), table));
        let is_plain = |part: &str| {
            (1..=48).contains(&part.len())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        if !schema.into_iter().chain([table]).all(is_plain) {
            return Err(StoreError::new(format!(
                "{name:?} is not a table name: write `table` or `schema.table`, each 1 to 48 ASCII letters, digits and `_`"
            )));
        }
        Ok(Self::quoted(schema, table))
    }

    fn quoted(schema: Option<&str>, table: &str) -> Self {
        let schema = schema.map(|schema| format!("\"{schema}\".")).unwrap_or_default();
        Self {
            records: format!("{schema}\"{table}\""),
            leases: format!("{schema}\"{table}_leases\""),
            stem: table.to_owned(),
        }
    }

    pub(super) fn schema(&self) -> String {
        include_str!("schema.sql")
            .replace("{records}", &self.records)
            .replace("{leases}", &self.leases)
            .replace("{stem}", &self.stem)
    }

    /// Returns a row if a table is missing.
    pub(super) fn find_missing(&self) -> String {
        format!(
            "SELECT 1 WHERE to_regclass('{}') IS NULL OR to_regclass('{}') IS NULL",
            self.records, self.leases
        )
    }

    /// `IF NOT EXISTS` alone fails when two instances run it at once.
    pub(super) fn create(&self) -> String {
        format!("SELECT pg_advisory_xact_lock(hashtext('idem tables')); {}", self.schema())
    }

    /// The condition that the record `r` has not expired.
    fn is_live(&self) -> String {
        format!(
            "CASE WHEN r.expires_at > {NOW} THEN true WHEN r.lease_ends_at IS NULL THEN false \
             ELSE coalesce((SELECT l.expires_at > {NOW} FROM {} l WHERE l.owner = r.owner), false) END",
            self.leases
        )
    }

    /// Whether the lease of the record `r` has ended, or null if it is completed.
    fn lease_has_ended(&self) -> String {
        format!(
            "CASE WHEN r.lease_ends_at IS NOT NULL THEN \
             coalesce((SELECT l.lease_ends_at FROM {} l WHERE l.owner = r.owner), r.lease_ends_at) <= {NOW} END",
            self.leases
        )
    }

    /// The columns of the record `r` that [`key`] and [`record`] read.
    fn columns(&self) -> String {
        format!("r.key, encode(r.owner, 'hex'), {}, encode(r.data, 'hex')", self.lease_has_ended())
    }

    pub(super) fn get(&self, key: &StorageKey) -> String {
        format!(
            "SELECT {} FROM {} r WHERE r.key = '{key}' AND {}",
            self.columns(),
            self.records,
            self.is_live()
        )
    }

    /// Returns each key's record, which for a winner is its own. A key that a racer is inserting has
    /// none. Check each with [`has_expired`].
    ///
    /// It looks before it inserts, because even `DO NOTHING` waits for a row that is being updated.
    /// It inserts in key order, so that two batches cannot deadlock. `LIMIT` keeps the planner on
    /// the index.
    pub(super) fn claim(&self, claims: &[Claim]) -> String {
        let keys = texts(claims.iter().map(|claim| &claim.key));
        let owners = texts(claims.iter().map(|claim| claim.owner));
        let data = texts(claims.iter().map(|claim| Hex(&claim.data)));
        let leases = durations(claims.iter().map(|claim| claim.lease));
        let lifetimes = durations(claims.iter().map(|claim| claim.lease + claim.ttl));
        let (records, columns, is_live) = (&self.records, self.columns(), self.is_live());
        format!(
            "WITH c AS (\
               SELECT * FROM unnest({keys}, {owners}, {data}, {leases}, {lifetimes}) c (key, owner, data, lease, lifetime) \
               LEFT JOIN LATERAL (SELECT {columns}, {is_live} FROM {records} r WHERE r.key = c.key LIMIT 1) \
                 found (found_key, found_owner, lease_has_ended, found_data, is_live) ON true), \
             won AS (\
               INSERT INTO {records} (key, owner, data, lease_ends_at, expires_at) \
               SELECT key, decode(owner, 'hex'), decode(data, 'hex'), \
                 {NOW} + lease * {MICROSECOND}, {NOW} + lifetime * {MICROSECOND} \
               FROM c WHERE found_key IS NULL ORDER BY key COLLATE \"C\" \
               ON CONFLICT DO NOTHING RETURNING key, encode(owner, 'hex'), false, encode(data, 'hex'), true) \
             SELECT found_key, found_owner, lease_has_ended, found_data, is_live FROM c WHERE found_key IS NOT NULL \
             UNION ALL SELECT * FROM won"
        )
    }

    /// Deletes those of these keys' records that have expired.
    pub(super) fn clear(&self, claims: &[Claim]) -> String {
        self.delete_expired(&format!("key = ANY({})", texts(claims.iter().map(|claim| &claim.key))))
    }

    /// Locking first spares a row that was just reclaimed.
    fn delete_expired(&self, among: &str) -> String {
        let (records, is_live, batch) = (&self.records, self.is_live(), sweep::BATCH);
        format!(
            "DELETE FROM {records} WHERE key = ANY(ARRAY(SELECT key FROM {records} r \
             WHERE {among} AND NOT {is_live} LIMIT {batch} FOR UPDATE SKIP LOCKED))"
        )
    }

    /// Returns the owner of each record that is now completed.
    pub(super) fn complete(&self, completions: &[Completion]) -> String {
        let keys = texts(completions.iter().map(|completion| &completion.key));
        let owners = texts(completions.iter().map(|completion| completion.owner));
        let data = texts(completions.iter().map(|completion| Hex(&completion.data)));
        let ttls = durations(completions.iter().map(|completion| completion.ttl));
        format!(
            "UPDATE {} r SET lease_ends_at = NULL, \
               data = CASE WHEN r.lease_ends_at IS NULL THEN r.data ELSE decode(c.data, 'hex') END, \
               expires_at = CASE WHEN r.lease_ends_at IS NULL THEN r.expires_at ELSE {NOW} + c.ttl * {MICROSECOND} END \
             FROM unnest({keys}, {owners}, {data}, {ttls}) c (key, owner, data, ttl) \
             WHERE r.key = c.key AND r.owner = decode(c.owner, 'hex') AND {} RETURNING r.key, c.owner",
            self.records,
            self.is_live()
        )
    }

    /// The condition that `r` is the live record of `key`, and is `owner`'s.
    fn is_owners(&self, key: &StorageKey, owner: OwnerToken) -> String {
        format!("r.key = '{key}' AND r.owner = {} AND {}", bytes(owner), self.is_live())
    }

    /// Returns a row for [`is_takeover`] if it won.
    ///
    /// The row is locked first, so that the update's snapshot has any renewal that came before.
    /// Then the old holder's transaction is ended: it can no longer commit, and its process may be
    /// frozen with locks that the new run needs.
    pub(super) fn take_over(&self, claim: &Claim, previous: OwnerToken) -> String {
        let (records, is_previous) = (&self.records, self.is_owners(&claim.key, previous));
        format!(
            "SELECT false FROM {records} r WHERE {is_previous} FOR UPDATE NOWAIT; \
             UPDATE {records} r SET owner = {owner}, data = {data}, lease_ends_at = {lease_end}, expires_at = {expiry} \
             WHERE {is_previous} AND {has_ended} RETURNING true; \
             SELECT false, pg_terminate_backend(pid) FROM pg_stat_activity \
             WHERE application_name = '{tag}' AND usename = current_user \
               AND EXISTS (SELECT FROM {records} WHERE key = '{key}' AND owner = {owner})",
            key = claim.key,
            owner = bytes(claim.owner),
            data = bytes(Hex(&claim.data)),
            lease_end = from_now(claim.lease),
            expiry = from_now(claim.lease + claim.ttl),
            has_ended = self.lease_has_ended(),
            tag = transaction_tag(previous),
        )
    }

    /// The share lock keeps a takeover out until this has committed.
    pub(super) fn renew(
        &self,
        key: &StorageKey,
        owner: OwnerToken,
        lease: Duration,
        ttl: Duration,
    ) -> String {
        format!(
            "INSERT INTO {} (owner, lease_ends_at, expires_at) \
             SELECT r.owner, {}, {} FROM {} r WHERE {} AND r.lease_ends_at IS NOT NULL FOR SHARE \
             ON CONFLICT (owner) DO UPDATE SET lease_ends_at = excluded.lease_ends_at, expires_at = excluded.expires_at \
             RETURNING true",
            self.leases,
            from_now(lease),
            from_now(lease + ttl),
            self.records,
            self.is_owners(key, owner)
        )
    }

    pub(super) fn release(&self, key: &StorageKey, owner: OwnerToken) -> String {
        format!(
            "DELETE FROM {} r WHERE {} AND r.lease_ends_at IS NOT NULL RETURNING true",
            self.records,
            self.is_owners(key, owner)
        )
    }

    pub(super) fn forget(&self, key: &StorageKey, owner: OwnerToken) -> String {
        format!(
            "DELETE FROM {} r WHERE {} RETURNING true",
            self.records,
            self.is_owners(key, owner)
        )
    }

    /// Returns a row for each that it deletes.
    pub(super) fn sweep(&self) -> String {
        let (leases, batch) = (&self.leases, sweep::BATCH);
        format!(
            "{} RETURNING true; DELETE FROM {leases} WHERE owner = ANY(ARRAY(SELECT owner FROM {leases} \
             WHERE expires_at <= now() LIMIT {batch} FOR UPDATE SKIP LOCKED)) RETURNING true",
            self.delete_expired("expires_at <= now()")
        )
    }

    /// Completes a record inside a handler's transaction, and returns `true` if it was the owner's
    /// to complete. Its parameters are the data, the key, the owner, the ttl in microseconds, and
    /// the lease in milliseconds as text.
    ///
    /// It is an upsert only because an `UPDATE` would read the index, which under SERIALIZABLE
    /// makes unrelated handlers fail each other. A row that it inserts gets rolled back.
    ///
    /// From here on the row is locked and no handler code runs, so a session that then stays idle
    /// for a lease is frozen, and the server ends it.
    pub(super) fn complete_in_transaction(&self) -> String {
        format!(
            "INSERT INTO {} AS r (key, owner, data, lease_ends_at, expires_at) \
             SELECT $2, $3, '', now(), now() FROM set_config('idle_in_transaction_session_timeout', $5, true) \
             WHERE ({IS_IN_TRANSACTION}) \
             ON CONFLICT (key) DO UPDATE SET data = $1, lease_ends_at = NULL, expires_at = {NOW} + $4 * {MICROSECOND} \
             WHERE r.owner = $3 AND r.lease_ends_at IS NOT NULL RETURNING r.lease_ends_at IS NULL",
            self.records
        )
    }
}

/// Takes no snapshot, so the handler can still choose an isolation level.
pub(super) fn begin(holder: Option<Holder>) -> String {
    match holder {
        Some(holder) => {
            format!("{BEGIN}; SET LOCAL application_name = '{}'", transaction_tag(holder.owner))
        }
        None => BEGIN.to_owned(),
    }
}

/// The `application_name` by which a successor finds a holder's transaction.
fn transaction_tag(owner: OwnerToken) -> String {
    format!("idem {owner}")
}

fn bytes(hex: impl Display) -> String {
    format!("decode('{hex}', 'hex')")
}

fn from_now(duration: Duration) -> String {
    format!("{NOW} + {} * {MICROSECOND}", duration.as_micros())
}

fn texts(items: impl IntoIterator<Item: Display>) -> String {
    array(items, "text")
}

fn durations(items: impl Iterator<Item = Duration>) -> String {
    array(items.map(|duration| duration.as_micros()), "int8")
}

fn array(items: impl IntoIterator<Item: Display>, element_type: &str) -> String {
    let mut literal = String::from("'{");
    for item in items {
        write!(literal, "\"{item}\",").ok();
    }
    literal.pop();
    literal + "}'::" + element_type + "[]"
}

pub(super) fn is_takeover(row: &PgRow) -> bool {
    row.try_get(0).unwrap_or(false)
}

pub(super) fn has_expired(row: &PgRow) -> bool {
    matches!(row.try_get(4), Ok(false))
}

pub(super) fn key(row: &PgRow) -> Result<&str, StoreError> {
    row.try_get(0).map_err(StoreError::new)
}

pub(super) fn owner(row: &PgRow) -> Result<OwnerToken, StoreError> {
    let digits: &str = row.try_get(1).map_err(StoreError::new)?;
    hex::FromHex::from_hex(digits).map(OwnerToken::from_bytes).map_err(|_| StoreError::unreadable())
}

pub(super) fn record(row: &PgRow) -> Result<Record, StoreError> {
    let lease_has_ended: Option<bool> = row.try_get(2).map_err(StoreError::new)?;
    let data: &str = row.try_get(3).map_err(StoreError::new)?;
    let state = lease_has_ended.map_or(RecordState::Completed, RecordState::in_progress);
    Ok(Record::new(owner(row)?, state, hex::decode(data).map_err(StoreError::new)?))
}
