//! The conformance suite for Postgres clients passes sqlx, and finds the flaws of other clients.

use std::io;

use idem_runtime::{
    PostgresStore,
    postgres::{Pool, Session, conformance},
};
use idem_tests::servers::Postgres;
use sqlx::PgPool;

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    CountsRows,
    HidesFailedCommits,
    HidesFailedStatements,
}

/// A pool or one of its sessions.
struct Flawed<T>(T, Flaw);

impl Pool for Flawed<PgPool> {
    type Session = Flawed<<PgPool as Pool>::Session>;
    type Error = sqlx::Error;

    async fn acquire(&self) -> sqlx::Result<Self::Session> {
        Ok(Flawed(Pool::acquire(&self.0).await?, self.1))
    }

    fn has_idle(&self) -> bool {
        self.0.has_idle()
    }

    fn close_idle(&self) {
        self.0.close_idle();
    }

    fn error(cause: io::Error) -> sqlx::Error {
        PgPool::error(cause)
    }

    fn sqlstate(error: &sqlx::Error) -> Option<String> {
        PgPool::sqlstate(error)
    }
}

impl<S: Session<Error = sqlx::Error>> Session for Flawed<S> {
    type Connection<'a> = ();
    type Error = sqlx::Error;

    async fn begin(&mut self, statements: &str) -> sqlx::Result<()> {
        self.0.begin(statements).await
    }

    fn connection(&mut self) {}

    async fn execute(&mut self, statements: &str) -> sqlx::Result<()> {
        let executed = self.0.execute(statements).await;
        if self.1 == Flaw::HidesFailedStatements { Ok(()) } else { executed }
    }

    async fn fetch_bool(&mut self, sql: &str, parameters: &[&[u8]]) -> sqlx::Result<Option<bool>> {
        let row = self.0.fetch_bool(sql, parameters).await?;
        Ok(row.map(|value| value || self.1 == Flaw::CountsRows))
    }

    async fn commit(&mut self, statements: &str) -> sqlx::Result<()> {
        let committed = self.0.commit(statements).await;
        if committed.is_err() && self.1 == Flaw::HidesFailedCommits {
            return self.0.roll_back().await;
        }
        committed
    }

    async fn roll_back(&mut self) -> sqlx::Result<()> {
        self.0.roll_back().await
    }

    async fn give_back(self) {
        self.0.give_back().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgresql"]
async fn sqlx_conforms_and_a_flawed_client_does_not() {
    let pool = PgPool::connect(&Postgres::shared().database()).await.unwrap();
    let store = PostgresStore::from_client(pool.clone());
    conformance::check(store.clone()).await.unwrap();
    for (flaw, check) in [
        (Flaw::CountsRows, "fetch_bool"),
        (Flaw::HidesFailedCommits, "failed_commit"),
        (Flaw::HidesFailedStatements, "failed_statement"),
    ] {
        let flawed = store.clone().with_transactions_from(Flawed(pool.clone(), flaw));
        let failures = conformance::check(flawed).await.unwrap_err().to_string();
        assert!(failures.contains(check), "{failures}");
    }
}
