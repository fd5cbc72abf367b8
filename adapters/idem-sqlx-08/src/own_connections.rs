//! The connections over which the store claims and renews.

use std::time::Duration;

use idem_runtime::{postgres, store::StoreError};
use sqlx::{ConnectOptions, Executor, PgConnection, postgres::PgRow};

use crate::Pool;

/// sqlx retries a refused connection for this long.
const TIME_TO_CONNECT: Duration = Duration::from_secs(4);

pub struct Connection(PgConnection);

pub struct Row(PgRow);

impl postgres::Connect for Pool {
    type Connection = Connection;

    async fn connect(&self) -> sqlx::Result<Connection> {
        // The service's log is for its own statements.
        let unlogged = (*self.0.connect_options()).clone().disable_statement_logging();
        // Only a pool can run the service's `after_connect`.
        let opener = self.0.options().clone().min_connections(0).max_connections(1);
        let opener = opener.max_lifetime(None).idle_timeout(None).acquire_timeout(TIME_TO_CONNECT);
        Ok(Connection(opener.connect_lazy_with(unlogged).acquire().await?.detach()))
    }

    fn max_lifetime(&self) -> Option<Duration> {
        self.0.options().get_max_lifetime()
    }

    fn idle_timeout(&self) -> Option<Duration> {
        self.0.options().get_idle_timeout()
    }
}

impl postgres::Connection for Connection {
    type Row = Row;
    type Error = sqlx::Error;

    async fn query(&mut self, statements: String) -> sqlx::Result<Vec<Row>> {
        Ok(self.0.fetch_all(&*statements).await?.into_iter().map(Row).collect())
    }

    async fn fetch(
        &mut self,
        statement: String,
        parameters: &[String],
        may_keep: bool,
    ) -> sqlx::Result<Vec<Row>> {
        let unbound = sqlx::query(&statement).persistent(may_keep);
        let query = parameters.iter().fold(unbound, |query, text| query.bind(text));
        Ok(query.fetch_all(&mut self.0).await?.into_iter().map(Row).collect())
    }

    async fn close(self) {
        sqlx::Connection::close(self.0).await.ok();
    }
}

impl postgres::Row for Row {
    fn text(&self, column: &str) -> Result<Option<&str>, StoreError> {
        sqlx::Row::try_get_unchecked(&self.0, column).map_err(StoreError::new)
    }
}
