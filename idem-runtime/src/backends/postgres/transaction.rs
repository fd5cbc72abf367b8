//! A handler's transaction in Postgres, and the fence that it commits through.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::{
    PostgresStore,
    database::Database,
    loan::{LIFT_GUARD, Loan},
    setup::Login,
    statements::from_now,
    tables::Tables,
    tag::Tag,
};
use crate::store::{
    OwnerToken, StorageKey, StoreError, TxSettings,
    postgres_client::{Pool, Session},
    transaction::{Commit, Completion, Fence, FencedWrite, Lender, OpenTransaction, StepEntry},
};

/// Fails once the transaction is aborted, or the handler has ended it.
const IS_IN_TRANSACTION: &str = "SELECT current_setting('idem.in_transaction')::bool";
/// How that fails: the transaction is aborted, or the setting is empty or unknown.
const NOT_IN_TRANSACTION: [&str; 3] = ["25P02", "22P02", "42704"];

pub struct PostgresTransaction<P: Pool> {
    database: Arc<Database>,
    loan: Loan<P>,
    fence: Option<Fence>,
}

impl<P: Pool> Lender for PostgresStore<P> {
    type Open = PostgresTransaction<P>;
    type Error = P::Error;

    async fn begin(
        &self,
        fence: Option<Fence>,
        settings: &TxSettings,
    ) -> Result<Self::Open, P::Error> {
        let tag = fence.map_or_else(Tag::random, |fence| Tag::of_transaction(fence.owner));
        let loan = self.borrow(tag, settings).await?;
        Ok(PostgresTransaction { database: Arc::clone(&self.inner.database), loan, fence })
    }
}

impl<P: Pool> PostgresTransaction<P> {
    pub(crate) fn connection(&mut self) -> <P::Session as Session>::Connection<'_> {
        self.session().connection()
    }

    pub(super) fn session(&mut self) -> &mut P::Session {
        self.loan.session()
    }

    /// Also fails in a transaction that a failed statement has aborted, where `COMMIT` would roll
    /// back without an error.
    async fn is_still_owner(&mut self, write: Option<FencedWrite>) -> Result<bool, StoreError> {
        let refused = |error| match P::sqlstate(&error) {
            Some(code) if NOT_IN_TRANSACTION.contains(&&*code) => StoreError::aborted(error),
            _ => StoreError::context("the transaction was lost while the handler ran", error),
        };
        let session = self.loan.session();
        let Some((write, fence)) = write.zip(self.fence) else {
            let check = format!("{IS_IN_TRANSACTION}, {LIFT_GUARD}");
            return session.execute(&check).await.map(|()| true).map_err(refused);
        };
        let login = self.database.prepare().await?;
        session.execute(&become_the_store(&login, fence.store_timeout)).await.map_err(refused)?;
        let (sql, parameters) = fenced(&self.database.tables, write, fence.lease);
        let parameters = Vec::from_iter(parameters.iter().map(|parameter| &parameter[..]));
        Ok(session.fetch_bool(&sql, &parameters).await.map_err(StoreError::new)? == Some(true))
    }
}

/// Sets aside the role and the search path that the handler may have set. From here on, a wait for
/// a lock ends on the server when it times out in idem, also in the commit's deferred checks.
fn become_the_store(login: &Login, store_timeout: Duration) -> String {
    let Login { role, search_path } = login;
    format!(
        "{IS_IN_TRANSACTION}, {LIFT_GUARD}, set_config('idem.role', current_setting('role'), true), \
           set_config('idem.search_path', current_setting('search_path'), true); \
         SELECT set_config('role', {role}, true), set_config('search_path', {search_path}, true), \
           set_config('lock_timeout', '{}', true)",
        millis(store_timeout)
    )
}

/// The statement that makes a write, and its parameters, which are all bytes. It returns `true` if
/// the run's record was still the run's.
///
/// It changes that record by an upsert only because an `UPDATE` would read the index, which under
/// SERIALIZABLE makes unrelated handlers fail each other. A row that it inserts gets rolled back.
///
/// From here on the row is locked and no handler code runs, so a session that then stays idle for a
/// lease is frozen, and the server ends it. The handler's settings come back for deferred triggers.
fn fenced(
    Tables { records, steps, .. }: &Tables,
    write: FencedWrite,
    lease: Duration,
) -> (String, Vec<Bytes>) {
    const RESTORE: &str = "set_config('role', current_setting('idem.role'), true), \
        set_config('search_path', current_setting('idem.search_path'), true)";
    let change_own = |changes: &str| {
        format!(
            "INSERT INTO {records} AS r (key, owner, data, lease_ends_at, expires_at) \
             SELECT convert_from($1, 'UTF8'), $2, '', now(), now() \
             FROM set_config('idle_in_transaction_session_timeout', '{}', true) \
             ON CONFLICT (key) DO UPDATE SET {changes} WHERE r.owner = $2 AND r.lease_ends_at IS NOT NULL \
             RETURNING octet_length(r.data) > 0 AS has_won",
            millis(lease)
        )
    };
    let key = |key: StorageKey| Bytes::from(key.to_string());
    let token = |owner: OwnerToken| Bytes::copy_from_slice(&owner.to_bytes());
    let complete = |Completion { key: own, owner, data, ttl }| {
        let changes = format!("data = $3, lease_ends_at = NULL, expires_at = {}", from_now(ttl));
        (change_own(&changes), vec![key(own), token(owner), data])
    };
    match write {
        FencedWrite::Complete(completion) => {
            let (sql, parameters) = complete(completion);
            (format!("{sql}, {RESTORE}"), parameters)
        }
        // Under SERIALIZABLE, finding the steps would be such a read. The sweep deletes them then.
        FencedWrite::CompleteWithSteps(completion) => {
            let (sql, parameters) = complete(completion);
            let sql = format!(
                "WITH own AS ({sql}), ended AS (DELETE FROM {steps} WHERE key = convert_from($1, 'UTF8') \
                   AND (SELECT has_won FROM own) AND current_setting('transaction_isolation') <> 'serializable' RETURNING true) \
                 SELECT has_won, {RESTORE} FROM own, (SELECT count(*) FROM ended) ended"
            );
            (sql, parameters)
        }
        FencedWrite::Append(StepEntry { key: own, owner, place, data }) => {
            let sql = format!(
                "WITH own AS ({}) INSERT INTO {steps} (key, place, data) \
                 SELECT convert_from($1, 'UTF8'), convert_from($4, 'UTF8')::int8, $3 FROM own WHERE has_won \
                 ON CONFLICT (key, place) DO UPDATE SET data = excluded.data RETURNING true AS has_won, {RESTORE}",
                change_own("owner = r.owner")
            );
            (sql, vec![key(own), token(owner), data, place.to_string().into()])
        }
    }
}

/// As much of `duration` as a setting can hold.
fn millis(duration: Duration) -> i32 {
    i32::try_from(duration.as_millis()).unwrap_or(i32::MAX)
}

impl<P: Pool> OpenTransaction for PostgresTransaction<P> {
    fn commit(
        mut self: Box<Self>,
        write: Option<FencedWrite>,
    ) -> BoxFuture<'static, Result<Commit, StoreError>> {
        Box::pin(async move {
            match self.is_still_owner(write).await {
                Ok(true) => {
                    self.loan.commit().await.map(|()| Commit::Done).map_err(StoreError::new)
                }
                refused => {
                    self.roll_back().await;
                    refused.map(|_| Commit::FencedOut)
                }
            }
        })
    }

    fn roll_back(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(self.loan.roll_back())
    }
}
