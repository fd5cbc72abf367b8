//! The client beneath the store's own connections, with its type hidden.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use tokio::time::timeout;

use super::rows::Row;
use crate::store::{
    StoreError,
    postgres_client::{self, Connect, Connection},
};

/// How long the server may take to accept a connection, or to answer the scout.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) type Connector = Arc<dyn AnyConnect>;
pub(super) type Link = Box<dyn AnyConnection>;

pub(super) trait AnyConnect: Send + Sync {
    fn open(&self) -> BoxFuture<'_, Result<Link, StoreError>>;

    /// Whether a connection is past the limits that the service has given its pool.
    fn is_aged(&self, age: Duration, unused_for: Duration) -> bool;
}

pub(super) trait AnyConnection: Send {
    fn send(&mut self, statements: String) -> BoxFuture<'_, Result<Vec<Row>, StoreError>>;

    fn fetch<'a>(
        &'a mut self,
        statement: String,
        parameters: &'a [String],
        may_keep: bool,
    ) -> BoxFuture<'a, Result<Vec<Row>, StoreError>>;

    fn hang_up(self: Box<Self>) -> BoxFuture<'static, ()>;
}

impl<C: Connect> AnyConnect for C {
    fn open(&self) -> BoxFuture<'_, Result<Link, StoreError>> {
        Box::pin(async {
            match timeout(CONNECT_TIMEOUT, self.connect()).await {
                Ok(Ok(connection)) => Ok(Box::new(Opened::<C>(connection)) as Link),
                Ok(Err(error)) => Err(with_code::<C>(error)),
                Err(elapsed) => Err(StoreError::context("cannot connect to Postgres", elapsed)),
            }
        })
    }

    fn is_aged(&self, age: Duration, unused_for: Duration) -> bool {
        self.max_lifetime().is_some_and(|limit| age > limit)
            || self.idle_timeout().is_some_and(|limit| unused_for > limit)
    }
}

struct Opened<C: Connect>(C::Connection);

impl<C: Connect> AnyConnection for Opened<C> {
    fn send(&mut self, statements: String) -> BoxFuture<'_, Result<Vec<Row>, StoreError>> {
        Box::pin(async { self.0.query(statements).await.map(erase).map_err(with_code::<C>) })
    }

    fn fetch<'a>(
        &'a mut self,
        statement: String,
        parameters: &'a [String],
        may_keep: bool,
    ) -> BoxFuture<'a, Result<Vec<Row>, StoreError>> {
        Box::pin(async move {
            self.0.fetch(statement, parameters, may_keep).await.map(erase).map_err(with_code::<C>)
        })
    }

    fn hang_up(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(self.0.close())
    }
}

fn erase(rows: Vec<impl postgres_client::Row>) -> Vec<Row> {
    rows.into_iter().map(|row| Box::new(row) as Row).collect()
}

fn with_code<C: Connect>(error: C::Error) -> StoreError {
    StoreError::with_sqlstate(C::sqlstate(&error), error)
}
