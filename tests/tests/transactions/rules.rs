//! When a transaction commits and when it rolls back, on both databases.

use idem_tests::{
    millis, post,
    rig::{Door, order},
    seconds,
};
use tokio::time::sleep;

use crate::ledger::{Ledger, with_and_without_a_key};

async fn a_result_commits_once_through_either_door(ledger: Ledger) {
    for (door, key) in [(Door::Attribute, "a"), (Door::Layer, "b")] {
        let (rig, before) = (ledger.rig(door, |builder| builder), ledger.count().await);
        let running = rig.held(&order(key), "").await;
        rig.send(&order(key)).await.assert_error(409, "in_progress");
        assert_eq!(ledger.count().await, before);
        rig.probe.let_go();
        let first = running.await.unwrap();
        assert_eq!(ledger.count().await, before + 1);
        rig.send(&order(key)).await.assert_replays(first.assert_ran(201));
        rig.send(&order(key).without("idempotency-key")).await.assert_ran(201);
        assert_eq!(ledger.count().await, before + 2);
    }
}

async fn replays_refusals_and_unused_transactions_need_no_connection(ledger: Ledger) {
    let rig = ledger.plain();
    let first = rig.send(&order("k")).await;
    match &ledger {
        Ledger::Sqlite(store, _) => store.pool().close().await,
        Ledger::Postgres(store) => store.pool().close().await,
    }
    rig.send(&order("k")).await.assert_replays(&first);
    rig.send(&order("k").with_other_amount()).await.assert_error(422, "key_reused");
    let unused = post("/unused").key("k").send(&rig.app).await;
    post("/unused").key("k").send(&rig.app).await.assert_replays(unused.assert_ran(200));
    // The handler swallows the failure to begin.
    rig.send(&order("new")).await.assert_error(503, "commit_failed");
    assert_eq!(ledger.connections(), 0);
}

async fn a_failure_or_a_panic_rolls_back(ledger: Ledger) {
    let rig = ledger.plain();
    for request in with_and_without_a_key() {
        rig.send(&request.acting("status=500")).await.assert_ran(500);
        rig.send(&request.acting("failure")).await.assert_ran(201);
        tokio::spawn(rig.send(&request.acting("panic"))).await.unwrap_err();
    }
    rig.send(&order("k").acting("status=402,result")).await.assert_ran(402);
    assert_eq!(ledger.count().await, 1);
}

async fn a_failure_that_is_replayed_or_spent_still_rolls_back(ledger: Ledger) {
    let (ietf, once) = (
        ledger.with(|builder| builder.ietf("/docs")),
        ledger.with(|builder| builder.release_on_error(false)),
    );
    let failed = ietf.send(&order("a").acting("status=500")).await;
    ietf.send(&order("a")).await.assert_replays(&failed);
    once.send(&order("b").acting("status=500")).await.assert_ran(500);
    once.send(&order("b")).await.assert_spent("failed", Some(500));
    assert_eq!(ledger.count().await, 0);
}

async fn max_run_rolls_back(ledger: Ledger) {
    let rig = ledger.with(|builder| builder.max_run(millis(500)));
    for acts in ["hold", "stream=a|"] {
        rig.send(&order("k").acting(acts)).await.assert_error(503, "timed_out");
    }
    ledger.plain().send(&order("k")).await.assert_ran(201);
    assert_eq!(ledger.count().await, 1);
}

async fn a_request_that_is_dropped_commits_only_with_a_key(ledger: Ledger) {
    let rig = ledger.plain();
    for request in with_and_without_a_key().iter().rev() {
        let running = rig.held(request, "").await;
        running.abort();
        running.await.unwrap_err();
    }
    rig.probe.let_go();
    rig.idem.drain().await;
    assert!(rig.send(&order("k")).await.is_replay());
    assert_eq!(ledger.count().await, 1);
}

async fn a_panic_after_the_request_was_dropped_rolls_back_and_spends(ledger: Ledger) {
    let rig = ledger.plain();
    let running = rig.held(&order("k"), "panic").await;
    running.abort();
    running.await.unwrap_err();
    rig.probe.let_go();
    rig.settled(&order("k")).await.assert_spent("panicked", None);
    assert_eq!(ledger.count().await, 0);
}

async fn a_lost_claim_rolls_back(ledger: Ledger) {
    let rig = ledger.plain();
    for loss in ["UPDATE idem_records SET owner = data", "DELETE FROM idem_records"] {
        let refused = rig.send(&order("k").header("x-after", loss)).await;
        assert_eq!(refused.assert_error(503, "commit_failed").header("retry-after"), Some("1"));
    }
    assert_eq!(ledger.count().await, 0);
    rig.send(&order("k")).await.assert_ran(201);
}

async fn a_commit_that_fails_is_retried(ledger: Ledger) {
    ledger.execute("CREATE TABLE notes (receipt BIGINT REFERENCES ledger (receipt) DEFERRABLE INITIALLY DEFERRED)").await;
    let rig = ledger.plain();
    for request in with_and_without_a_key() {
        rig.send(&request.header("x-after", "INSERT INTO notes VALUES (-1)"))
            .await
            .assert_error(503, "commit_failed");
    }
    rig.send(&order("k")).await.assert_ran(201);
    assert_eq!(ledger.count().await, 1);
}

async fn a_streamed_response_is_read_before_the_commit(ledger: Ledger) {
    let rig = ledger.plain();
    let running = rig.probe.started(order("k").acting("stream=a|b").start(&rig.app)).await;
    sleep(millis(200)).await;
    assert!(!running.is_finished() && ledger.count().await == 0);
    rig.probe.let_go();
    running.await.unwrap();
    assert_eq!((ledger.count().await, rig.send(&order("k")).await.text()), (1, "ab"));
}

async fn a_response_that_cannot_be_stored_commits_with_its_key_spent(ledger: Ledger) {
    let rig = ledger.plain();
    let cases = [
        ("size=2000000", "too_large"),
        ("stream=##", "too_large"),
        ("stream=a!", "stream_failed"),
        ("status=101", "live_connection"),
    ];
    for (index, (acts, cause)) in cases.into_iter().enumerate() {
        let status = order(acts).acting(acts).start(&rig.app).await.status().as_u16();
        rig.send(&order(acts)).await.assert_spent(cause, Some(status));
        assert_eq!(ledger.count().await, index + 1);
    }
}

async fn a_live_handler_commits_after_many_leases(ledger: Ledger) {
    let rig = ledger.with(|builder| builder.lock_ttl(seconds(1)));
    let running = rig.held(&order("k"), "").await;
    sleep(seconds(4)).await;
    rig.send(&order("k")).await.assert_error(409, "in_progress");
    rig.probe.let_go();
    let first = running.await.unwrap();
    rig.send(&order("k")).await.assert_replays(first.assert_ran(201));
}

async fn a_tx_that_escapes_or_is_taken_twice_commits_nothing(ledger: Ledger) {
    let rig = ledger.with(|builder| builder.store_timeout(seconds(1)));
    post("/twice").send(&rig.app).await.assert_error(500, "not_configured");
    for request in with_and_without_a_key() {
        rig.send(&request.header("x-escape", "1")).await.assert_error(503, "commit_failed");
        rig.probe.let_go();
    }
    rig.idem.drain().await;
    assert_eq!(ledger.count().await, 0);
    rig.send(&order("k")).await.assert_ran(201);
}

async fn a_handler_that_rolls_back_by_itself_has_not_succeeded(ledger: Ledger) {
    let rig = ledger.plain();
    for request in with_and_without_a_key() {
        rig.send(&request.header("x-after", "ROLLBACK")).await.assert_error(503, "commit_failed");
    }
    assert_eq!(ledger.count().await, 0);
    rig.send(&order("k")).await.assert_ran(201);
}

async fn each_meaning_commits_or_rolls_back(ledger: Ledger) {
    let rig = ledger.with(|builder| builder.release_on_error(false));
    for request in with_and_without_a_key() {
        rig.send(&request.acting("not-started")).await.assert_ran(201);
        rig.send(&request.acting("refusal")).await.assert_ran(201);
    }
    assert!(rig.send(&order("k")).await.is_replay());
    assert_eq!(ledger.count().await, 0);

    rig.send(&order("secret").acting("secret")).await.assert_ran(201);
    rig.send(&order("secret")).await.assert_spent("withheld", Some(201));
    rig.send(&order("").without("idempotency-key").acting("secret")).await.assert_ran(201);
    assert_eq!(ledger.count().await, 2);
}

async fn an_error_outlasts_an_aborted_transaction_and_a_success_does_not(ledger: Ledger) {
    let violation = match ledger {
        Ledger::Sqlite(..) => "INSERT OR ROLLBACK INTO ledger SELECT * FROM ledger",
        Ledger::Postgres(_) => "INSERT INTO ledger SELECT * FROM ledger",
    };
    let rig = ledger.with(|builder| builder.store_status(|s| s.is_success() || s == 409));
    for (key, sql) in [("a", violation), ("b", "ROLLBACK")] {
        let aborted = order(key).header("x-after", sql);
        for request in [aborted.clone().without("idempotency-key"), aborted] {
            rig.send(&request).await.assert_error(503, "commit_failed");
            rig.send(&request.acting("secret")).await.assert_error(503, "commit_failed");
            rig.send(&request.acting("status=409")).await.assert_ran(409);
        }
        let replay = rig.send(&order(key)).await;
        assert!(replay.is_replay() && replay.status == 409, "{replay:?}");
    }
    assert_eq!(ledger.count().await, 0);

    rig.send(&order("healthy").acting("status=409")).await.assert_ran(409);
    assert_eq!(ledger.count().await, 1);
}

macro_rules! suites {
    ($($suite:ident $attributes:tt;)*) => {$(
        mod $suite {
            idem_tests::each_test!($attributes super::Ledger::$suite().await =>
                a_result_commits_once_through_either_door,
                replays_refusals_and_unused_transactions_need_no_connection,
                a_failure_or_a_panic_rolls_back,
                a_failure_that_is_replayed_or_spent_still_rolls_back,
                each_meaning_commits_or_rolls_back,
                an_error_outlasts_an_aborted_transaction_and_a_success_does_not,
                max_run_rolls_back,
                a_request_that_is_dropped_commits_only_with_a_key,
                a_panic_after_the_request_was_dropped_rolls_back_and_spends,
                a_lost_claim_rolls_back,
                a_handler_that_rolls_back_by_itself_has_not_succeeded,
                a_commit_that_fails_is_retried,
                a_streamed_response_is_read_before_the_commit,
                a_response_that_cannot_be_stored_commits_with_its_key_spent,
                a_live_handler_commits_after_many_leases,
                a_tx_that_escapes_or_is_taken_twice_commits_nothing,
            );
        }
    )*};
}

suites! {
    sqlite [];
    postgres [ignore = "needs postgresql"];
}
