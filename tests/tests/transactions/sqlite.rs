//! What is particular to transactions on SQLite.

use futures_util::future::join_all;
use idem_tests::rig::order;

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
