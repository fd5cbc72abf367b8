//! A handler's transaction in Postgres.

use std::time::Duration;

use futures_util::future::BoxFuture;
use sqlx::{AssertSqlSafe, PgConnection, Postgres, Transaction};

use super::{PostgresStore, statements};
use crate::store::{
    StoreError,
    transaction::{Commit, Completion, Holder, OpenTransaction, Transactional},
};

pub struct PostgresTransaction {
    store: PostgresStore,
    transaction: Transaction<'static, Postgres>,
    lease: Duration,
}

impl Transactional for Postgres {
    type Store = PostgresStore;
    type Open = PostgresTransaction;

    async fn begin(
        store: &PostgresStore,
        holder: Option<Holder>,
    ) -> sqlx::Result<PostgresTransaction> {
        let transaction = store.pool().begin_with(AssertSqlSafe(statements::begin(holder))).await?;
        Ok(PostgresTransaction {
            store: store.clone(),
            transaction,
            lease: holder.map_or(Duration::ZERO, |holder| holder.lease),
        })
    }

    fn connection(open: &mut PostgresTransaction) -> &mut PgConnection {
        &mut open.transaction
    }
}

impl PostgresTransaction {
    /// Also fails in a transaction that a failed statement has aborted, where `COMMIT` would roll
    /// back without an error.
    async fn is_still_owner(&mut self, completion: Option<Completion>) -> sqlx::Result<bool> {
        let Some(Completion { key, owner, data, ttl }) = completion else {
            return sqlx::raw_sql(statements::IS_IN_TRANSACTION)
                .execute(&mut *self.transaction)
                .await
                .map(|_| true);
        };
        let fenced =
            sqlx::query_scalar(AssertSqlSafe(self.store.tables().complete_in_transaction()))
                .bind(&data[..])
                .bind(key.to_string())
                .bind(owner.to_bytes())
                .bind(i64::try_from(ttl.as_micros()).unwrap_or(i64::MAX))
                .bind(i32::try_from(self.lease.as_millis()).unwrap_or(i32::MAX).to_string())
                .persistent(false);
        Ok(fenced.fetch_optional(&mut *self.transaction).await? == Some(true))
    }
}

impl OpenTransaction for PostgresTransaction {
    fn commit(
        mut self: Box<Self>,
        completion: Option<Completion>,
    ) -> BoxFuture<'static, Result<Commit, StoreError>> {
        Box::pin(async move {
            match self.is_still_owner(completion).await {
                Ok(true) => {
                    self.transaction.commit().await.map(|()| Commit::Done).map_err(StoreError::new)
                }
                refused => {
                    self.roll_back().await;
                    let context = "the transaction was aborted or ended while the handler ran";
                    refused
                        .map(|_| Commit::FencedOut)
                        .map_err(|error| StoreError::context(context, error))
                }
            }
        })
    }

    fn roll_back(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async { self.transaction.rollback().await.unwrap_or(()) })
    }
}
