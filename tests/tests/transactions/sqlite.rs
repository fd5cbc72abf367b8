//! What is particular to transactions on SQLite.

use futures_util::future::join_all;
use idem_runtime::{Idempotency, SqliteStore};
use idem_tests::{
    rig::{Door, Rig, order},
    seconds,
};

use crate::ledger::{Ledger, with_and_without_a_key};

#[tokio::test(flavor = "multi_thread")]
async fn nothing_commits_after_a_swallowed_error_has_ended_the_transaction() {
    let ledger = Ledger::sqlite().await;
    let rig = ledger.plain();
    for request in with_and_without_a_key() {
        for ending in ["INSERT OR ROLLBACK INTO ledger VALUES (NULL, NULL)", "COMMIT"] {
            rig.send(&request.clone().header("x-before", ending))
                .await
                .assert_error(503, "commit_failed");
        }
    }
    assert_eq!(ledger.count().await, 0);

    // The pool's connections are none the worse.
    for key in 0..12 {
        rig.send(&order(&key.to_string())).await.assert_ran(201);
    }
    ledger.execute("DELETE FROM ledger").await;
    assert_eq!(ledger.count().await, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn more_handlers_than_connections_all_commit() {
    let ledger = Ledger::sqlite().await;
    let rig = ledger.plain();
    let replies =
        join_all((0..100).map(|key| tokio::spawn(rig.send(&order(&key.to_string()))))).await;
    assert!(replies.iter().all(|reply| reply.as_ref().unwrap().status == 201));
    assert_eq!(ledger.count().await, 100);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_long_transaction_costs_other_holders_no_lease() {
    for (ending, rows) in [("", 1), ("status=500", 0)] {
        let ledger = Ledger::sqlite().await;
        let Ledger::Sqlite(store, file) = &ledger else { unreachable!() };
        let instance =
            |store| Rig::new(Door::Attribute, Idempotency::builder(store).lock_ttl(seconds(2)));
        let [bystander, retries] = [(); 2].map(|()| SqliteStore::connect(&file.url));
        let (bystander, retries) =
            (instance(bystander.await.unwrap()), instance(retries.await.unwrap()));
        let _running = bystander.held(&order("other"), "").await;

        let rig = ledger.with(|builder| builder.lock_ttl(seconds(2)));
        let long = rig.held(&order("k"), ending).await;
        tokio::time::sleep(seconds(3)).await;
        instance(store.clone()).send(&order("other")).await.assert_error(409, "in_progress");
        // From elsewhere the lease looks ended, and this takeover is first in line for the lock.
        let takeover = tokio::spawn(retries.send(&order("other")));
        tokio::task::yield_now().await;
        rig.probe.let_go();
        long.await.unwrap();
        takeover.await.unwrap().assert_error(409, "in_progress");
        assert_eq!(ledger.count().await, rows);
    }
}
