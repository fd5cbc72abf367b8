//! Replies that are lost, and connections that go silent or are held up.

use futures_util::future::join_all;
use idem_adapter_suite::{Bench, doing};
use idem_tests::{millis, proxy::contains, seconds};
use tokio::time::timeout;

const BALANCE: &str = "CREATE TABLE balance AS SELECT 0 AS amount";
const LOCK_AND_INSERT: &[&str] = &["sql: UPDATE balance SET amount = amount + 1", "sql: INSERT"];

fn is_commit(piece: &[u8]) -> bool {
    contains(piece, "the lease was lost")
}

async fn after_a_commit_whose_reply_was_lost_nothing_runs_again(bench: Bench) {
    let rig = bench.plain();
    let (plain, stepped) = (doing("a", &["sql: INSERT"]), doing("b", &["step a: INSERT"]));
    bench.proxy.lose_replies(is_commit);
    rig.send(&plain).await.assert_error(503, "commit_failed");
    rig.send(&stepped).await.assert_error(503, "interrupted");
    bench.proxy.lose_replies(|_| false);
    assert!(rig.send(&plain).await.is_replay());
    rig.settled(&stepped).await.assert_ran(201);
    assert_eq!(bench.rows().await, 2);
}

async fn a_silent_holders_locks_do_not_block_its_successor(bench: Bench) {
    bench.ledger.execute(BALANCE).await;
    let (holder, request) =
        (bench.with(|idem| idem.lock_ttl(seconds(1))), doing("k", LOCK_AND_INSERT));
    let _running = holder.held(&request, "").await;
    bench.proxy.go_dark_at(|_| true);
    let successor = bench.on((bench.client.store)(bench.direct_url.clone(), 1).await);
    let takeover = timeout(seconds(30), successor.settled(&request)).await.unwrap();
    assert_eq!(takeover.assert_ran(201).json()["takeover"], true);
    assert_eq!(bench.rows().await, 1);
}

/// As many go silent as the pool has places, first in a commit and in a rollback, and then idle.
async fn silent_connections_cost_the_pool_no_place(bench: Bench) {
    let (hurried, rig) = (bench.with(|builder| builder.store_timeout(millis(1500))), bench.plain());
    let insert = |key| doing(key, &["sql: INSERT"]);
    let running =
        [hurried.held(&insert("a"), "").await, hurried.held(&insert("b"), "status=500").await];
    bench.proxy.swallow();
    running.iter().for_each(|_| hurried.probe.let_go());
    assert!(
        join_all(running).await.into_iter().all(|reply| reply.unwrap().status.is_server_error())
    );

    for keys in [["c", "d"], ["e", "f"]] {
        let running = [rig.held(&insert(keys[0]), "").await, rig.held(&insert(keys[1]), "").await];
        running.iter().for_each(|_| rig.probe.let_go());
        assert!(join_all(running).await.into_iter().all(|reply| reply.unwrap().status == 201));
        // Time for both to be back in the pool.
        tokio::time::sleep(seconds(1)).await;
        bench.proxy.swallow();
    }
    assert_eq!(bench.rows().await, 4);
}

async fn a_key_whose_row_is_locked_delays_no_other(bench: Bench) {
    let rig = bench.with(|builder| builder.store_timeout(seconds(30)));
    let running = rig.held(&doing("stuck", &[]), "").await;
    let lock = doing("locker", &["sql: SELECT FROM idem_records FOR UPDATE"]);
    let locker = bench.on((bench.client.store)(bench.direct_url.clone(), 1).await);
    let locking = locker.held(&lock, "").await;
    rig.probe.let_go();
    for key in ["a", "b", "c"] {
        rig.send(&doing(key, &["sql: INSERT"])).await.assert_ran(201);
    }
    assert!(!running.is_finished());
    locker.probe.let_go();
    for reply in join_all([running, locking]).await {
        reply.unwrap().assert_ran(201);
    }
}

on_every_client!(
    after_a_commit_whose_reply_was_lost_nothing_runs_again,
    a_silent_holders_locks_do_not_block_its_successor,
    silent_connections_cost_the_pool_no_place,
    a_key_whose_row_is_locked_delays_no_other,
);
