//! The SQL that the store sends over its own connections.
//!
//! It goes out as simple queries: one round trip and one transaction for several statements, behind
//! any pooler. Those take no parameters, so values are written into the text. Each is a number, hex
//! digits or a [`StorageKey`], none of which can hold a quote, a `$` or anything that a client chose.
//!
//! A statement skips a row that is locked, so that one key never holds up its batch.

use std::{
    fmt::{Display, Write},
    time::Duration,
};

use super::{
    calls::{Deletion, Reach, Renewal},
    sql::Sql,
    tables::Tables,
    tag::Tag,
};
use crate::{
    backends::{
        large::LARGE,
        listing::sql::{self, Dialect},
        sweep,
    },
    model::RunState,
    store::{
        Claim, OwnerToken, Query, StepRange, StorageKey, StoreError,
        transaction::{Completion, StepEntry},
    },
    support::binary::Hex,
};

const NOW: &str = "clock_timestamp()";
const MICROSECOND: &str = "interval '1 microsecond'";

/// Which records a read returns the data of.
#[derive(Clone, Copy)]
pub(super) enum Data {
    UnlessLarge,
    Always,
}

/// From whom a record may be taken.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Holder {
    WhoseLeaseHasEnded,
    Any,
}

/// What a takeover does about the transaction of the holder before it.
#[derive(Clone, Copy)]
pub(super) enum OldTransaction {
    End,
    Leave,
}

impl Tables {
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

    /// The record `r`, as `rows::found` reads it.
    fn columns(&self, data: Data) -> String {
        let is_wanted = match data {
            Data::UnlessLarge => format!("octet_length(r.data) < {LARGE}"),
            Data::Always => "true".to_owned(),
        };
        format!(
            "r.key, encode(r.owner, 'hex') AS owner, {} AS lease_has_ended, \
             CASE WHEN {is_wanted} THEN encode(r.data, 'hex') END AS data",
            self.lease_has_ended()
        )
    }

    /// The condition that `r` is the live record of `key`, and is `owner`'s.
    fn is_owners(&self, key: &StorageKey, owner: OwnerToken) -> String {
        format!("r.key = '{key}' AND r.owner = {} AND {}", bytes(owner), self.is_live())
    }

    /// The condition that `r` is the live record of the call `c`'s key, and is its owner's.
    fn is_callers(&self) -> String {
        format!("r.key = c.key AND r.owner = decode(c.owner, 'hex') AND {}", self.is_live())
    }

    /// The condition that `r` is one of `keys`, and that nobody else has it locked.
    fn can_lock(&self, keys: &str) -> String {
        format!(
            "r.key = ANY(ARRAY(SELECT key FROM {} WHERE key = ANY({keys}) FOR UPDATE SKIP LOCKED))",
            self.records
        )
    }

    /// A lock on a whole table holds up every key alike, so this waits for it. From then on the
    /// transaction waits `for_a_row` at most.
    pub(super) fn enter(&self, for_a_row: Duration) -> String {
        format!(
            "LOCK TABLE {}, {}, {} IN ROW EXCLUSIVE MODE; SET LOCAL lock_timeout = {}",
            self.records,
            self.leases,
            self.steps,
            for_a_row.as_millis()
        )
    }

    pub(super) fn get(&self, key: &StorageKey, data: Data) -> String {
        format!(
            "SELECT {} FROM {} r WHERE r.key = '{key}' AND {}",
            self.columns(data),
            self.records,
            self.is_live()
        )
    }

    /// Returns each step's `place` and `data`, or one row of nulls if the record has none there.
    pub(super) fn read_steps(
        &self,
        key: &StorageKey,
        owner: OwnerToken,
        range: StepRange,
        data: Data,
    ) -> String {
        let of_record = format!("FROM {} WHERE key = r.key", self.steps);
        let most = if matches!(data, Data::Always) { i64::MAX as usize } else { LARGE };
        let steps = match range {
            StepRange::Last => format!(
                "SELECT place, substr(data, 1, {}) AS data {of_record} ORDER BY place DESC LIMIT 1",
                StepRange::HEAD
            ),
            StepRange::From(first) => format!(
                "SELECT place, CASE WHEN total < {most} THEN data END AS data FROM (\
                   SELECT place, data, sum(octet_length(data)) OVER () AS total, \
                     sum(octet_length(data)) OVER (ORDER BY place) - octet_length(data) AS before \
                   {of_record} AND place >= {first}) sized WHERE before < {}",
                StepRange::PAGE
            ),
        };
        format!(
            "SELECT s.place, encode(s.data, 'hex') AS data FROM {} r LEFT JOIN LATERAL ({steps}) s ON true \
             WHERE {} AND r.lease_ends_at IS NOT NULL ORDER BY s.place",
            self.records,
            self.is_owners(key, owner)
        )
    }

    /// Returns the `key` and `owner` of each record that it has appended to. The share lock keeps a
    /// takeover out until this has committed, and does not disturb a handler's open transaction.
    pub(super) fn append(&self, steps: &[StepEntry]) -> Sql {
        let arguments = [
            list(steps.iter().map(|step| &step.key)),
            list(steps.iter().map(|step| step.owner)),
            list(steps.iter().map(|step| step.place)),
            list(steps.iter().map(|step| Hex(&step.data))),
        ];
        let statement = format!(
            "WITH held AS (\
               SELECT c.* FROM unnest($1::text[], $2::text[], $3::int8[], $4::text[]) c (key, owner, place, data), \
               LATERAL (SELECT FROM {} r WHERE {} AND r.lease_ends_at IS NOT NULL LIMIT 1 FOR SHARE SKIP LOCKED) r), \
             written AS (\
               INSERT INTO {} (key, place, data) SELECT DISTINCT ON (key, place) key, place, decode(data, 'hex') FROM held \
               ON CONFLICT (key, place) DO UPDATE SET data = excluded.data) \
             SELECT key, owner FROM held",
            self.records,
            self.is_callers(),
            self.steps
        );
        Sql::new(statement, arguments)
    }

    /// Also deletes the steps of each record whose `key` the statement returns, and returns its rows.
    fn with_their_steps(&self, statement: &str) -> String {
        format!(
            "WITH ended AS ({statement}), steps AS (DELETE FROM {} WHERE key = ANY(ARRAY(SELECT key FROM ended))) \
             SELECT * FROM ended",
            self.steps
        )
    }

    /// Returns a page of records, also expired ones, each with its `micros_left`. Compiling the
    /// query would take longer than running it.
    pub(super) fn list(&self, query: &Query) -> Result<String, StoreError> {
        const DIALECT: Dialect = Dialect { matches: ("LIKE", "%"), bytes: |data| bytes(Hex(data)) };
        Ok(format!(
            "SET LOCAL jit = off; SET LOCAL enable_sort = {}; \
             SELECT r.key, encode(r.owner, 'hex') AS owner, {} AS lease_has_ended, encode(substr(r.data, 1, {}), 'hex') AS data, \
               (1e6 * extract(epoch FROM greatest(r.expires_at, \
                 (SELECT l.expires_at FROM {} l WHERE l.owner = r.owner AND r.lease_ends_at IS NOT NULL)) - {NOW}))::int8 AS micros_left \
             FROM (SELECT * FROM {} {}) r",
            sql::is_search(query),
            self.lease_has_ended(),
            Query::DATA_NEEDED,
            self.leases,
            self.records,
            sql::clauses(query, &DIALECT)?
        ))
    }

    /// Returns a row if the record is now its new owner's.
    pub(super) fn amend(&self, record: &Completion, previous: OwnerToken) -> String {
        let (records, Completion { key, owner, data, ttl }) = (&self.records, record);
        format!(
            "UPDATE {records} r SET owner = {}, data = {}, expires_at = {} WHERE {} AND r.lease_ends_at IS NULL; \
             SELECT true FROM {records} r WHERE {}",
            bytes(owner),
            bytes(Hex(data)),
            from_now(*ttl),
            self.is_owners(key, previous),
            self.is_owners(key, *owner)
        )
    }

    /// Returns each key's record and whether it `is_live`. A winner's is its own. A key that a
    /// racer has just inserted has none.
    ///
    /// It looks before it inserts, because even `DO NOTHING` waits for a row that is being updated.
    /// It still waits for one that is being inserted, which no statement can skip. It inserts in
    /// key order, so that two batches cannot deadlock. `LIMIT` keeps the planner on the index.
    pub(super) fn claim(&self, claims: &[&Claim]) -> Sql {
        let arguments = [
            list(claims.iter().map(|claim| &claim.key)),
            list(claims.iter().map(|claim| claim.owner)),
            list(claims.iter().map(|claim| Hex(&claim.data))),
            micros(claims.iter().map(|claim| claim.lease)),
            micros(claims.iter().map(|claim| claim.lease + claim.ttl)),
            list(claims.iter().map(|claim| claim.state.is_open())),
            list(claims.iter().map(|claim| claim.due.map_or(-1, |due| i64::from(due.queue)))),
            micros(claims.iter().map(|claim| claim.due.map_or(Duration::ZERO, |due| due.after))),
        ];
        let (records, is_live) = (&self.records, self.is_live());
        let columns = self.columns(Data::UnlessLarge);
        let statement = format!(
            "WITH c AS (\
               SELECT * FROM unnest($1::text[], $2::text[], $3::text[], $4::int8[], $5::int8[], $6::bool[], $7::int8[], $8::int8[]) \
                 c (new_key, new_owner, new_data, lease, lifetime, is_open, queue, due_after) \
               LEFT JOIN LATERAL (SELECT {columns}, {is_live} AS is_live FROM {records} r WHERE r.key = c.new_key LIMIT 1) found ON true), \
             won AS (\
               INSERT INTO {records} (key, owner, data, lease_ends_at, expires_at, queue, due_at) \
               SELECT new_key, decode(new_owner, 'hex'), decode(new_data, 'hex'), \
                 {NOW} + lease * {MICROSECOND}, {NOW} + lifetime * {MICROSECOND}, nullif(queue, -1), \
                 CASE WHEN queue >= 0 THEN {NOW} + due_after * {MICROSECOND} WHEN is_open THEN 'infinity'::timestamptz END \
               FROM c WHERE key IS NULL ORDER BY new_key COLLATE \"C\" \
               ON CONFLICT DO NOTHING RETURNING key, encode(owner, 'hex'), false, NULL, true) \
             SELECT key, owner, lease_has_ended, data, is_live FROM c WHERE key IS NOT NULL \
             UNION ALL SELECT * FROM won"
        );
        Sql::new(statement, arguments)
    }

    /// Deletes those of these keys' records that have expired.
    pub(super) fn clear(&self, claims: &[&Claim]) -> String {
        let keys = texts(claims.iter().map(|claim| &claim.key));
        self.delete_expired(&format!("key = ANY({keys})")) + " WHERE false"
    }

    /// Locking first spares a row that was just reclaimed.
    fn delete_expired(&self, among: &str) -> String {
        let (records, is_live, batch) = (&self.records, self.is_live(), sweep::BATCH);
        self.with_their_steps(&format!(
            "DELETE FROM {records} WHERE key = ANY(ARRAY(SELECT key FROM {records} r \
             WHERE {among} AND NOT {is_live} LIMIT {batch} FOR UPDATE SKIP LOCKED)) RETURNING key"
        ))
    }

    /// Returns the `key` and `owner` of each record that it has completed.
    pub(super) fn complete(&self, completions: &[Completion]) -> Sql {
        let arguments = [
            list(completions.iter().map(|completion| &completion.key)),
            list(completions.iter().map(|completion| completion.owner)),
            list(completions.iter().map(|completion| Hex(&completion.data))),
            micros(completions.iter().map(|completion| completion.ttl)),
        ];
        let statement = format!(
            "UPDATE {} r SET lease_ends_at = NULL, data = decode(c.data, 'hex'), expires_at = {NOW} + c.ttl * {MICROSECOND} \
             FROM unnest($1::text[], $2::text[], $3::text[], $4::int8[]) c (key, owner, data, ttl) \
             WHERE {} AND r.lease_ends_at IS NOT NULL AND {} RETURNING c.key, c.owner",
            self.records,
            self.is_callers(),
            self.can_lock("$1::text[]")
        );
        Sql::new(self.with_their_steps(&statement), arguments)
    }

    /// Returns the `key` and `owner` of each record that it has deleted.
    pub(super) fn delete(&self, calls: &[Deletion]) -> Sql {
        let arguments = [
            list(calls.iter().map(|call| &call.key)),
            list(calls.iter().map(|call| call.owner)),
            list(calls.iter().map(|call| call.reach == Reach::AnyState)),
        ];
        let statement = format!(
            "DELETE FROM {} r USING unnest($1::text[], $2::text[], $3::bool[]) c (key, owner, in_any_state) \
             WHERE {} AND (c.in_any_state OR r.lease_ends_at IS NOT NULL) AND {} RETURNING c.key, c.owner",
            self.records,
            self.is_callers(),
            self.can_lock("$1::text[]")
        );
        Sql::new(self.with_their_steps(&statement), arguments)
    }

    /// Returns each `key` and `owner` that has its record, and whether that `is_completed`.
    pub(super) fn find_owned(&self, holdings: &[(&StorageKey, OwnerToken)]) -> String {
        let keys = texts(holdings.iter().map(|(key, _)| key));
        let owners = texts(holdings.iter().map(|(_, owner)| owner));
        format!(
            "SELECT c.key, c.owner, found.is_completed FROM unnest({keys}, {owners}) c (key, owner), \
             LATERAL (SELECT r.lease_ends_at IS NULL AS is_completed FROM {} r WHERE {} LIMIT 1) found",
            self.records,
            self.is_callers()
        )
    }

    /// Returns a row if the record is now the claim's.
    ///
    /// The row is locked first, so that the update's snapshot has any renewal that came before.
    /// The old holder's transaction can no longer commit, but its process may be frozen with locks
    /// that the new run needs. Only the role that logged in may end it, not one that was set later.
    pub(super) fn take_over(
        &self,
        claim: &Claim,
        previous: OwnerToken,
        from: Holder,
        old_transaction: OldTransaction,
    ) -> String {
        let (records, is_previous) = (&self.records, self.is_owners(&claim.key, previous));
        let mut take_over = format!(
            "{note_lock}; \
             UPDATE {records} r SET owner = {owner}, data = {data}, lease_ends_at = {lease_end}, expires_at = {expiry}, queue = {queue}, due_at = {due} \
             WHERE {is_previous} AND {has_ended} AND current_setting('idem.has_lock')::bool; \
             {note_win}; SELECT true WHERE current_setting('idem.has_won')::bool",
            note_lock = note_whether(
                "idem.has_lock",
                &format!("SELECT FROM {records} r WHERE {is_previous} FOR UPDATE SKIP LOCKED")
            ),
            note_win = note_whether(
                "idem.has_won",
                &format!(
                    "SELECT FROM {records} r WHERE {}",
                    self.is_owners(&claim.key, claim.owner)
                )
            ),
            owner = bytes(claim.owner),
            data = bytes(Hex(&claim.data)),
            lease_end = from_now(claim.lease),
            expiry = from_now(claim.lease + claim.ttl),
            queue = claim.due.map_or("NULL".to_owned(), |due| due.queue.to_string()),
            due = match claim.due {
                Some(due) => from_now(due.after),
                None if claim.state.is_open() => "'infinity'".to_owned(),
                None => "NULL".to_owned(),
            },
            has_ended = match from {
                Holder::WhoseLeaseHasEnded => self.lease_has_ended(),
                Holder::Any => "r.lease_ends_at IS NOT NULL".to_owned(),
            },
        );
        if claim.state == RunState::Free {
            let (steps, key) = (&self.steps, &claim.key);
            write!(take_over, "; DELETE FROM {steps} WHERE key = '{key}' AND current_setting('idem.has_won')::bool").ok();
        }
        match old_transaction {
            OldTransaction::Leave => take_over,
            OldTransaction::End => format!(
                "{take_over}; SET LOCAL ROLE NONE; SELECT pg_terminate_backend(pid) FROM pg_stat_activity \
                 WHERE application_name = '{}' AND current_setting('idem.has_won')::bool",
                Tag::of_transaction(previous)
            ),
        }
    }

    /// Returns each `owner` whose record is in progress, and whether its renewal `is_certain`.
    ///
    /// It is certain under a share lock, which keeps a takeover out until this has committed. If
    /// someone else has the row, the lease is written all the same: that may be anyone, for any
    /// length of time, and the holder is alive.
    pub(super) fn renew(&self, renewals: &[&Renewal]) -> String {
        let (records, is_callers) = (&self.records, self.is_callers());
        let record = format!(
            "SELECT r.lease_ends_at FROM {records} r WHERE {is_callers} AND r.lease_ends_at IS NOT NULL"
        );
        format!(
            "WITH held AS (SELECT c.*, ({record} FOR SHARE SKIP LOCKED) AS is_locked, ({record}) AS first_end FROM {} WHERE ({record}) IS NOT NULL), \
             written AS ({} RETURNING owner) \
             SELECT held.owner, is_locked IS NOT NULL AND written.owner IS NOT NULL AS is_certain \
             FROM held LEFT JOIN written ON written.owner = decode(held.owner, 'hex')",
            renewal_rows(renewals),
            self.write_leases("held c", "c.first_end")
        )
    }

    /// Writes the leases without a look at their records, for when that table is locked. The lease
    /// of an owner that has no record means nothing.
    pub(super) fn renew_unchecked(&self, renewals: &[&Renewal]) -> String {
        self.write_leases(&renewal_rows(renewals), "NULL")
    }

    /// A row stays until `first_end`, the end of the lease in its record, which would otherwise count again.
    fn write_leases(&self, renewals: &str, first_end: &str) -> String {
        let leases = &self.leases;
        let lease = format!("SELECT true FROM {leases} l WHERE l.owner = decode(c.owner, 'hex')");
        format!(
            "INSERT INTO {leases} (owner, lease_ends_at, expires_at) \
             SELECT decode(c.owner, 'hex'), {NOW} + c.lease * {MICROSECOND}, greatest({NOW} + c.lifetime * {MICROSECOND}, {first_end}) \
             FROM {renewals} WHERE coalesce(({lease} FOR UPDATE SKIP LOCKED), ({lease}) IS NULL) \
             ON CONFLICT (owner) DO UPDATE SET lease_ends_at = excluded.lease_ends_at, expires_at = excluded.expires_at"
        )
    }

    /// Returns the `key` of each record that it has put off, longest due first. One whose lease is
    /// live is not even locked: an update would fail its holder's REPEATABLE READ transaction.
    pub(super) fn take_due(&self, queue: u32, limit: usize, hold: Duration) -> Sql {
        let limit = i64::try_from(limit).unwrap_or(i64::MAX);
        let arguments = [queue.to_string(), limit.to_string(), hold.as_micros().to_string()];
        let (records, has_ended, is_live) = (&self.records, self.lease_has_ended(), self.is_live());
        let statement = format!(
            "WITH due AS (SELECT key, due_at FROM {records} r WHERE queue = $1::int8 AND due_at <= now() \
               AND lease_ends_at IS NOT NULL AND {has_ended} AND {is_live} \
               ORDER BY due_at LIMIT $2::int8 FOR UPDATE SKIP LOCKED), \
             held AS (UPDATE {records} SET due_at = {NOW} + $3::int8 * {MICROSECOND} WHERE key = ANY(ARRAY(SELECT key FROM due))) \
             SELECT key FROM due ORDER BY due_at"
        );
        Sql::new(statement, arguments)
    }

    /// Returns a row for each that it deletes.
    pub(super) fn sweep(&self) -> String {
        let (leases, batch) = (&self.leases, sweep::BATCH);
        format!(
            "{}; DELETE FROM {leases} WHERE owner = ANY(ARRAY(SELECT owner FROM {leases} \
             WHERE expires_at <= now() LIMIT {batch} FOR UPDATE SKIP LOCKED)) RETURNING true",
            self.delete_expired("expires_at <= now()")
        )
    }

    /// Deletes the steps whose record has ended without them: in a SERIALIZABLE transaction, or at
    /// the hands of an earlier release. One snapshot has both tables, so no new run's are among them.
    pub(super) fn sweep_steps(&self) -> String {
        let (records, steps) = (&self.records, &self.steps);
        format!(
            "SET LOCAL jit = off; DELETE FROM {steps} WHERE ctid = ANY(ARRAY(SELECT ctid FROM {steps} s WHERE \
               (SELECT true FROM {records} r WHERE r.key = s.key AND r.lease_ends_at IS NOT NULL) IS NULL FOR UPDATE OF s SKIP LOCKED))"
        )
    }
}

fn renewal_rows(renewals: &[&Renewal]) -> String {
    format!(
        "unnest({}, {}, {}, {}) c (key, owner, lease, lifetime)",
        texts(renewals.iter().map(|renewal| &renewal.key)),
        texts(renewals.iter().map(|renewal| renewal.owner)),
        durations(renewals.iter().map(|renewal| renewal.lease)),
        durations(renewals.iter().map(|renewal| renewal.lifetime())),
    )
}

/// Keeps for later statements whether `query` has a row. It returns none itself.
fn note_whether(setting: &str, query: &str) -> String {
    format!("SELECT WHERE set_config('{setting}', EXISTS ({query})::text, true) IS NULL")
}

fn bytes(hex: impl Display) -> String {
    format!("decode('{hex}', 'hex')")
}

pub(super) fn from_now(duration: Duration) -> String {
    format!("{NOW} + {} * {MICROSECOND}", duration.as_micros())
}

pub(super) fn texts(items: impl IntoIterator<Item: Display>) -> String {
    list(items) + "::text[]"
}

fn durations(items: impl Iterator<Item = Duration>) -> String {
    micros(items) + "::int8[]"
}

fn micros(items: impl Iterator<Item = Duration>) -> String {
    list(items.map(|duration| duration.as_micros()))
}

/// The literal of an array, with no type.
fn list(items: impl IntoIterator<Item: Display>) -> String {
    let mut literal = String::from("'{");
    for item in items {
        write!(literal, "\"{item}\",").ok();
    }
    literal.truncate(literal.trim_end_matches(',').len());
    literal + "}'"
}
