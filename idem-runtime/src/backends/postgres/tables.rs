//! The names of the store's tables, and the SQL that creates them.

use super::{
    PostgresStore,
    sql::{SQL, Templates},
};
use crate::{
    backends::{large::LARGE, sweep},
    store::StoreError,
};

const CREATE_INDEX: &str = "CREATE INDEX";
const INDEXES: [&str; 4] = ["expiry", "open", "due", "leases_expiry"];

/// The quoted names of the store's tables.
///
/// Renewals go to a table of their own. Written to the record, they would make its completion fail
/// inside a REPEATABLE READ or SERIALIZABLE transaction that began before them.
pub(super) struct Tables {
    pub(super) records: String,
    pub(super) leases: String,
    pub(super) steps: String,
    /// The statements, with these names filled in.
    pub(super) sql: Templates,
    /// Empty, or quoted and with its dot.
    schema: String,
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
        let [records, leases, steps] =
            ["", "_leases", "_steps"].map(|suffix| format!("{schema}\"{table}{suffix}\""));
        let sql = SQL.with(&[
            ("records", &records),
            ("leases", &leases),
            ("steps", &steps),
            ("large", &LARGE),
            ("batch", &sweep::BATCH),
        ]);
        Self { records, leases, steps, sql, stem: table.to_owned(), schema }
    }

    pub(super) fn schema(&self) -> String {
        include_str!("schema.sql")
            .replace("{records}", &self.records)
            .replace("{leases}", &self.leases)
            .replace("{steps}", &self.steps)
            .replace("{stem}", &self.stem)
    }

    pub(super) fn schema_without_indexes(&self) -> String {
        self.schema().split_inclusive('\n').filter(|line| !line.starts_with(CREATE_INDEX)).collect()
    }

    /// Each must be sent by itself.
    pub(super) fn concurrent_indexes(&self) -> Vec<String> {
        let concurrently = |line: &str| {
            Some(format!("{CREATE_INDEX} CONCURRENTLY{}", line.strip_prefix(CREATE_INDEX)?))
        };
        self.schema().lines().filter_map(concurrently).collect()
    }

    /// Whether every index of the schema is there, and usable.
    pub(super) fn has_indexes(&self) -> String {
        let (schema, stem) = (&self.schema, &self.stem);
        let names = INDEXES.map(|name| format!("to_regclass('{schema}\"{stem}_{name}\"')"));
        format!(
            "(SELECT count(*) = {} FROM pg_index WHERE indisvalid AND indexrelid IN ({}))",
            names.len(),
            names.join(", ")
        )
    }

    /// Returns what `Setup` goes by.
    pub(super) fn inspect(&self) -> String {
        let Self { records, leases, steps, .. } = self;
        format!(
            "SELECT current_setting('server_version_num') AS version, to_regclass('{records}') IS NOT NULL AS has_records, \
               to_regclass('{leases}') IS NOT NULL AND to_regclass('{steps}') IS NOT NULL AND EXISTS \
                 (SELECT FROM pg_attribute WHERE attrelid = to_regclass('{records}') AND attname = 'queue') AS is_whole, \
               EXISTS (SELECT FROM unnest('{{SELECT,INSERT,UPDATE,DELETE}}'::text[]) p \
                 WHERE has_table_privilege(to_regclass('{records}'), p) AND NOT has_table_privilege(to_regclass('{steps}'), p)) AS is_shut_out_of_steps, \
               {} AS has_indexes, quote_ident(current_user) AS user, current_setting('role') AS role, \
               current_setting('search_path') AS search_path",
            self.has_indexes()
        )
    }

    /// `IF NOT EXISTS` alone fails when two instances run it at once.
    pub(super) fn create(&self, statements: &str) -> String {
        format!("SELECT pg_advisory_xact_lock(hashtext('idem tables')); {statements}")
    }
}
