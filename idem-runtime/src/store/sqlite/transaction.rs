//! A handler's transaction in SQLite.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use futures_util::future::BoxFuture;
use sqlx::{Sqlite, SqliteConnection, Transaction};
use tokio::sync::OwnedMutexGuard;

use super::{SqliteStore, database::Database, statements};
use crate::{
    store::{
        StoreError,
        transaction::{Commit, Completion, Holder, OpenTransaction, Transactional},
    },
    support::lock,
};

pub struct SqliteTransaction {
    transaction: Transaction<'static, Sqlite>,
    turn: Turn,
}

/// This process's right to write, for as long as the transaction is open.
struct Turn {
    database: Arc<Database>,
    may_commit: Arc<AtomicBool>,
    _guards: [OwnedMutexGuard<()>; 2],
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.may_commit.store(true, SeqCst);
        *lock(&self.database.in_transaction) = None;
    }
}

impl Transactional for Sqlite {
    type Store = SqliteStore;
    type Open = SqliteTransaction;

    async fn begin(store: &SqliteStore, holder: Option<Holder>) -> sqlx::Result<SqliteTransaction> {
        let database = Arc::clone(&store.0.database);
        let guards = [
            Arc::clone(&database.handler_turn).lock_owned().await,
            Arc::clone(&database.write_turn).lock_owned().await,
        ];
        let mut transaction = database.handlers.begin_with("BEGIN IMMEDIATE").await?;
        *lock(&database.in_transaction) = holder.map(|holder| holder.owner);
        let turn = Turn { database, may_commit: Arc::default(), _guards: guards };

        // Some errors roll the whole transaction back. If the handler swallowed one, each of its
        // later statements would commit by itself.
        let may_commit = Arc::clone(&turn.may_commit);
        transaction.lock_handle().await?.set_commit_hook(move || may_commit.load(SeqCst));
        Ok(SqliteTransaction { transaction, turn })
    }

    fn connection(open: &mut SqliteTransaction) -> &mut SqliteConnection {
        &mut open.transaction
    }
}

impl SqliteTransaction {
    async fn is_still_owner(&mut self, completion: Option<Completion>) -> sqlx::Result<bool> {
        if self.had_ended().await {
            return Err(sqlx::Error::Protocol(
                "the transaction was rolled back while the handler ran".to_owned(),
            ));
        }
        match completion {
            Some(completion) => {
                statements::complete_in_transaction(&completion, &mut self.transaction).await
            }
            None => Ok(true),
        }
    }

    /// `BEGIN` succeeds only outside a transaction. It then leaves one for sqlx to roll back, which
    /// would otherwise think the connection to be in a transaction for ever.
    async fn had_ended(&mut self) -> bool {
        sqlx::raw_sql("BEGIN").execute(&mut *self.transaction).await.is_ok()
    }
}

impl OpenTransaction for SqliteTransaction {
    fn commit(
        mut self: Box<Self>,
        completion: Option<Completion>,
    ) -> BoxFuture<'static, Result<Commit, StoreError>> {
        Box::pin(async move {
            match self.is_still_owner(completion).await {
                Ok(true) => {
                    self.turn.may_commit.store(true, SeqCst);
                    self.transaction.commit().await.map(|()| Commit::Done).map_err(StoreError::new)
                }
                refused => {
                    self.roll_back().await;
                    refused.map(|_| Commit::FencedOut).map_err(StoreError::new)
                }
            }
        })
    }

    fn roll_back(mut self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            self.had_ended().await;
            self.transaction.rollback().await.unwrap_or(());
        })
    }
}
