//! Checks the server, and creates or upgrades the store's tables.

use std::{sync::Arc, time::Duration};

use super::{
    connections::{Connections, Lane},
    rows::{self, Row},
    session::Limits,
    tables::Tables,
    trouble::Trouble,
};
use crate::{backends::IfMissing, store::StoreError, support::task};

const OLDEST_VERSION: u32 = 12;
const TIME_LIMIT: Duration = Duration::from_secs(5);
/// Each try holds up the other instances for as long as it waits for the table.
const UPGRADE_WAIT: Duration = Duration::from_millis(500);
const UPGRADE_TRIES: u32 = 8;

/// The settings under which the store's tables are in reach.
pub(super) struct Login {
    pub(super) role: String,
    pub(super) search_path: String,
}

pub(super) struct Setup<'a> {
    pub(super) connections: &'a Arc<Connections>,
    pub(super) tables: &'a Tables,
    pub(super) if_missing: IfMissing,
    pub(super) has_had_tables: bool,
}

impl Setup<'_> {
    pub(super) async fn run(&self) -> Result<Login, StoreError> {
        let Tables { records, steps, .. } = self.tables;
        let facts = self
            .send(self.tables.inspect(), Duration::ZERO)
            .await?
            .pop()
            .ok_or_else(StoreError::unreadable)?;
        let (fact, holds) = (|name| rows::text(&facts, name), |name| rows::is_true(&facts, name));
        let version = fact("version")?.parse::<u32>().map_err(StoreError::new)? / 10_000;
        if version < OLDEST_VERSION {
            return Err(StoreError::new(format!(
                "the server is Postgres {version}, and idem needs {OLDEST_VERSION} or later"
            )));
        }
        let grant =
            format!("GRANT SELECT, INSERT, UPDATE, DELETE ON {steps} TO {};", fact("user")?);
        if !holds("is_whole")? {
            if self.if_missing == IfMissing::Fail {
                return Err(StoreError::new(
                    "it is not there, or is an earlier release's: check the URL's database and its `idem_table`, start the service once, or run what `idem schema` prints",
                ));
            }
            if self.has_had_tables {
                tracing::error!(
                    table = records,
                    "a table was dropped, and the requests that it recorded can run again; creating it anew"
                );
            }
            let created = match holds("has_records")? {
                true => self.upgrade().await,
                false => self
                    .send(self.tables.create(&self.tables.schema()), Duration::ZERO)
                    .await
                    .map(drop),
            };
            created.map_err(|error| match Trouble::behind(&error) {
                Some(Trouble::NotAllowed) => StoreError::context(
                    format!(
                        "have the tables' owner run this:\n{}{grant}\nThis role cannot",
                        self.tables.schema()
                    ),
                    error,
                ),
                _ => error,
            })?;
        } else if holds("is_shut_out_of_steps")? && self.if_missing == IfMissing::Create {
            // It could claim keys, and then not complete them. An operator's `doctor` says so itself.
            return Err(StoreError::new(format!(
                "this role cannot use the table of steps: run `{grant}`"
            )));
        }
        if holds("has_records")? && !holds("has_indexes")? && self.if_missing == IfMissing::Create {
            self.add_indexes();
        }
        Ok(Login { role: fact("role")?.to_owned(), search_path: fact("search_path")?.to_owned() })
    }

    async fn send(&self, sql: String, table_wait: Duration) -> Result<Vec<Row>, StoreError> {
        let limits = Limits { table_wait, ..Limits::of(TIME_LIMIT) };
        self.connections.send(Lane::Ordinary, limits, || sql.clone()).await
    }

    /// It rewrites no row and builds no index, so it takes a moment however large the table is.
    async fn upgrade(&self) -> Result<(), StoreError> {
        let sql = self.tables.create(&self.tables.schema_without_indexes());
        for _ in 1..UPGRADE_TRIES {
            match self.send(sql.clone(), UPGRADE_WAIT).await {
                Err(error) if Trouble::behind(&error) == Some(Trouble::Locked) => {
                    tokio::time::sleep(UPGRADE_WAIT).await
                }
                upgraded => return upgraded.map(drop),
            }
        }
        self.send(sql, UPGRADE_WAIT).await.map(drop)
    }

    /// The store works without them, only more slowly, so no start waits for this.
    fn add_indexes(&self) {
        let (connector, statements) =
            (Arc::clone(&self.connections.connector), self.tables.concurrent_indexes());
        let add = async move {
            let mut connection = connector.open().await?;
            for statement in statements {
                connection.send(statement).await?;
            }
            connection.hang_up().await;
            Ok::<_, StoreError>(())
        };
        task::spawn(async {
            if let Err(error) = add.await {
                tracing::warn!(%error, "cannot index the records: run the `CREATE INDEX` statements that `idem schema` prints, with CONCURRENTLY");
            }
        });
    }
}
