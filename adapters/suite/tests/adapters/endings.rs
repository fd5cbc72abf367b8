//! A transaction that the client or the handler may have ended before idem could.

use idem_adapter_suite::{Bench, doing};

/// tokio-postgres leaves the savepoint open, and the transaction whole.
async fn a_dropped_begin_commits_all_or_nothing(bench: Bench) {
    let rig = bench.plain();
    let reply = rig.send(&doing("k", &["sql: INSERT", "careless: INSERT"])).await;
    if reply.status == 201 {
        return assert_eq!(bench.rows().await, 5);
    }
    reply.assert_error(503, "commit_failed");
    rig.send(&doing("k", &["sql: INSERT"])).await.assert_ran(201);
    assert_eq!(bench.rows().await, 1);
}

async fn nothing_commits_after_a_failed_begin(bench: Bench) {
    let mut commands = vec!["sql: INSERT", "sql: SELECT 1 / 0"];
    commands.extend(["nested: INSERT", "sql: INSERT"].repeat(4));
    bench.plain().send(&doing("k", &commands)).await.assert_error(503, "commit_failed");
    assert_eq!(bench.rows().await, 0);
}

/// With one connection, so that each run gets whatever the last one left on it.
async fn on_a_direct_connection_nothing_commits_after_a_rollback(bench: Bench) {
    let url = format!("{}?options=-cextra_float_digits%3D2", bench.direct_url);
    let rig = bench.on((bench.client.store)(url, 1).await);
    for (before, key) in ["a", "b"].into_iter().enumerate() {
        let careless = doing(key, &["sql: INSERT", "sql: ROLLBACK", "sql: INSERT"]);
        rig.send(&careless).await.assert_error(503, "commit_failed");
        let insert = doing(key, &["sql: INSERT"]);
        rig.send(&insert.acting("status=500")).await.assert_ran(500);
        rig.send(&insert).await.assert_ran(201);
        assert_eq!(bench.rows().await, before + 1);
    }
}

on_every_client!(
    a_dropped_begin_commits_all_or_nothing,
    nothing_commits_after_a_failed_begin,
    on_a_direct_connection_nothing_commits_after_a_rollback,
);
