//! A job's transaction, and `Tx` through a store that wraps another.

use std::future::pending;

use futures_util::FutureExt;
use idem_runtime::{
    Error, Idempotency, MemoryStore, Operation, RunError, idempotent, store::AnyStore,
};
use idem_tests::{rig::order, stores::Faulty};

use crate::ledger::Ledger;

#[derive(Clone, Copy)]
enum Then {
    Succeed,
    Fail,
    Hang,
}

#[derive(Debug, thiserror::Error)]
#[error("{self:?}")]
enum Failure {
    Idem(#[from] Error),
    Database(#[from] sqlx::Error),
    Told,
}

async fn insert(ledger: &Ledger, operation: &Operation, then: Then) -> Result<i64, Failure> {
    let receipt = fastrand::i64(..);
    let sql = "INSERT INTO ledger VALUES (1, $1)";
    macro_rules! through {
        ($database:ty) => {{
            let mut tx = operation.tx::<$database>()?;
            sqlx::query(sql).bind(receipt).execute(tx.connection().await?).await?;
        }};
    }
    match ledger {
        Ledger::Sqlite(..) => through!(sqlx::Sqlite),
        Ledger::Postgres(_) => through!(sqlx::Postgres),
    }
    match then {
        Then::Succeed => Ok(receipt),
        Then::Fail => Err(Failure::Told),
        Then::Hang => pending().await,
    }
}

#[idempotent(job = "consume", idem = idem, key = |id| id, fingerprint = || (), operation = op, wait = "20s")]
async fn consume(
    idem: &Idempotency,
    ledger: &Ledger,
    id: Option<&str>,
    then: Then,
) -> Result<i64, Failure> {
    insert(ledger, &op, then).await
}

async fn a_jobs_writes_commit_with_its_result_or_not_at_all(ledger: Ledger) {
    let idem = Idempotency::new(ledger.store());
    for id in [Some("m"), None] {
        assert!(matches!(consume(&idem, &ledger, id, Then::Fail).await, Err(Failure::Told)));
        let hanging = consume(&idem, &ledger, id, Then::Hang);
        tokio::time::timeout(idem_tests::millis(500), hanging).await.unwrap_err();
    }
    assert_eq!(ledger.count().await, 0);

    let receipt = consume(&idem, &ledger, Some("m"), Then::Succeed).await.unwrap();
    assert_eq!(consume(&idem, &ledger, Some("m"), Then::Succeed).await.unwrap(), receipt);
    assert_eq!(ledger.rows().await, [(1, receipt)]);
    consume(&idem, &ledger, None, Then::Succeed).await.unwrap();
    assert_eq!(ledger.count().await, 2);
}

/// Each message's job is dropped one poll later than the last. The last ones get to their end.
async fn a_job_dropped_at_any_point_loses_no_message_and_repeats_none(ledger: Ledger) {
    let idem = Idempotency::new(ledger.store());
    let mut endings = Vec::new();
    for polls in 1..=40 {
        let id = polls.to_string();
        let mut job = Box::pin(consume(&idem, &ledger, Some(&id), Then::Succeed));
        let mut left = polls;
        let has_ended = std::future::poll_fn(|context| {
            left -= 1;
            let poll = job.poll_unpin(context).map(|_| true);
            if left == 0 && poll.is_pending() { false.into() } else { poll }
        });
        endings.push(has_ended.await);
        drop(job);
        let receipt = consume(&idem, &ledger, Some(&id), Then::Succeed).await.unwrap();
        let rows = ledger.rows().await;
        assert!(
            rows.len() == polls && rows.contains(&(1, receipt)),
            "after {polls} polls: {rows:?}"
        );
    }
    assert!(endings.contains(&false) && endings.contains(&true));
}

/// Such an error is returned before its transaction has been rolled back.
async fn an_error_that_is_not_send_rolls_back_and_releases_the_key(ledger: Ledger) {
    #[idempotent(job = "boxed", idem = idem, key = || 1, fingerprint = |amount| amount, operation = op)]
    async fn boxed(
        idem: &Idempotency,
        ledger: &Ledger,
        amount: u8,
        then: Then,
    ) -> Result<bool, Box<dyn std::error::Error>> {
        insert(ledger, &op, then).await?;
        Ok(op.is_takeover())
    }
    let idem = Idempotency::new(ledger.store());
    assert!(boxed(&idem, &ledger, 1, Then::Fail).await.unwrap_err().is::<Failure>());
    idem.drain().await;
    assert!(!boxed(&idem, &ledger, 2, Then::Succeed).await.unwrap());
    assert_eq!(ledger.count().await, 1);
}

async fn a_store_that_wraps_another_keeps_tx_working(ledger: Ledger) {
    let wrapped = || Faulty::new(AnyStore::new(Faulty::new(ledger.store())));
    consume(&Idempotency::new(wrapped()), &ledger, Some("m"), Then::Succeed).await.unwrap();
    let rig = ledger.rig_on(wrapped(), idem_tests::rig::Door::Attribute, |builder| builder);
    let first = rig.send(&order("k")).await;
    rig.send(&order("k")).await.assert_replays(first.assert_ran(201));
    assert_eq!(ledger.count().await, 2);
}

#[tokio::test]
async fn a_job_gets_no_tx_on_another_store_and_never_two() {
    let (memory, ledger) = (Idempotency::new(MemoryStore::new()), Ledger::sqlite().await);
    let refused = consume(&memory, &ledger, Some("m"), Then::Succeed).await;
    assert!(
        matches!(refused, Err(Failure::Idem(Error::NotConfigured { fix, .. })) if fix.contains("SqliteStore"))
    );

    let twice = async |op: Operation| {
        (op.tx::<sqlx::Sqlite>()?, op.tx::<sqlx::Sqlite>()?)
            .1
            .connection()
            .await
            .map(drop)
            .map_err(Failure::from)
    };
    let refused = Idempotency::new(ledger.store()).job("a").run("k", &(), twice).await;
    assert!(
        matches!(refused, Err(RunError::Work(Failure::Idem(Error::NotConfigured { fix, .. }))) if fix.contains("twice"))
    );
}

macro_rules! suites {
    ($($suite:ident $attributes:tt;)*) => {$(
        mod $suite {
            idem_tests::each_test!($attributes super::Ledger::$suite().await =>
                a_jobs_writes_commit_with_its_result_or_not_at_all,
                a_job_dropped_at_any_point_loses_no_message_and_repeats_none,
                an_error_that_is_not_send_rolls_back_and_releases_the_key,
                a_store_that_wraps_another_keeps_tx_working,
            );
        }
    )*};
}

suites! {
    sqlite [];
    postgres [ignore = "needs postgresql"];
}
