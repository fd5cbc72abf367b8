//! The connections over which the store claims and renews.

use deadpool::managed::Manager;
use deadpool_postgres::{
    ClientWrapper, PoolError,
    tokio_postgres::{
        self, SimpleQueryMessage, SimpleQueryRow,
        types::{ToSql, Type},
    },
};
use idem_runtime::{postgres, store::StoreError};

use crate::{Pool, unlogged::Unlogged};

pub struct Connection(ClientWrapper);

pub enum Row {
    Simple(SimpleQueryRow),
    Typed(tokio_postgres::Row),
}

impl postgres::Connect for Pool {
    type Connection = Connection;

    async fn connect(&self) -> Result<Connection, PoolError> {
        let mut client = self.0.manager().create().await?;
        // Or the manager would keep an entry for every connection that the store ever had.
        self.0.manager().detach(&mut client);
        Ok(Connection(client))
    }
}

impl postgres::Connection for Connection {
    type Row = Row;
    type Error = PoolError;

    async fn query(&mut self, statements: String) -> Result<Vec<Row>, PoolError> {
        let row = |message| match message {
            SimpleQueryMessage::Row(row) => Some(Row::Simple(row)),
            _ => None,
        };
        Ok(self.0.simple_query(&statements).await?.into_iter().filter_map(row).collect())
    }

    async fn fetch(
        &mut self,
        statement: String,
        parameters: &[String],
        may_keep: bool,
    ) -> Result<Vec<Row>, PoolError> {
        let unlogged = Vec::from_iter(parameters.iter().map(|text| Unlogged(text.as_bytes())));
        let values = unlogged.iter().map(|text| text as &(dyn ToSql + Sync));
        let rows = if may_keep {
            let (values, types) = (Vec::from_iter(values), vec![Type::TEXT; parameters.len()]);
            let prepared = self.0.prepare_typed_cached(&statement, &types).await?;
            self.0.query(&prepared, &values).await?
        } else {
            let typed = Vec::from_iter(values.map(|text| (text, Type::TEXT)));
            self.0.query_typed(&statement, &typed).await?
        };
        Ok(rows.into_iter().map(Row::Typed).collect())
    }

    /// deadpool has no other way to close one than to drop it.
    async fn close(self) {}
}

impl postgres::Row for Row {
    fn text(&self, column: &str) -> Result<Option<&str>, StoreError> {
        match self {
            Self::Simple(row) => row.try_get(column),
            Self::Typed(row) => row.try_get(column),
        }
        .map_err(StoreError::new)
    }
}
