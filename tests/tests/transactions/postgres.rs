//! What is particular to transactions on Postgres.

use futures_util::future::join_all;
use idem_runtime::{Idempotency, Operation, PostgresStore};
use idem_tests::{
    eventually, millis,
    proxy::{Proxy, contains},
    rig::order,
    seconds,
    servers::{PgBouncer, Postgres},
};
use sqlx::postgres::PgPoolOptions;
use tokio::time::{sleep, timeout};

use crate::ledger::{Ledger, with_and_without_a_key};

/// One instance that reaches the database through a proxy, and one that reaches it directly.
async fn behind_a_proxy() -> (Proxy, Ledger, Ledger) {
    let server = Postgres::shared();
    let (url, proxy) = (server.database(), Proxy::to(server.port).await);
    let proxied = Ledger::postgres_at(&server.through(proxy.address.port(), &url)).await;
    (proxy, proxied, Ledger::Postgres(PostgresStore::connect(&url).await.unwrap()))
}

fn is_commit(piece: &[u8]) -> bool {
    contains(piece, "the lease was lost")
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgresql"]
async fn every_isolation_level_commits_across_renewals() {
    let ledger = Ledger::postgres().await;
    let rig = ledger.with(|builder| builder.lock_ttl(seconds(1)));
    for level in ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"] {
        let request =
            order(level).header("x-before", format!("SET TRANSACTION ISOLATION LEVEL {level}"));
        let running = rig.held(&request, "").await;
        sleep(millis(1500)).await;
        rig.send(&request).await.assert_error(409, "in_progress");
        rig.probe.let_go();
        let first = running.await.unwrap();
        rig.send(&request).await.assert_replays(first.assert_ran(201));
    }
    assert_eq!(ledger.count().await, 3);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgresql"]
async fn unrelated_serializable_handlers_do_not_conflict_over_their_records() {
    let ledger = Ledger::postgres().await;
    let rig = ledger.plain();
    let send = |key: u32| {
        rig.send(
            &order(&key.to_string())
                .header("x-before", "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE"),
        )
    };
    let replies = join_all((0..1000).map(send)).await;
    assert_eq!(replies.iter().filter(|reply| reply.status != 201).count(), 0);
    assert_eq!(ledger.count().await, 1000);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgresql"]
async fn a_swallowed_error_is_not_a_success() {
    let ledger = Ledger::postgres().await;
    for request in with_and_without_a_key() {
        ledger
            .plain()
            .send(&request.header("x-after", "SELECT 1 / 0"))
            .await
            .assert_error(503, "commit_failed");
    }
    assert_eq!(ledger.count().await, 0);
    ledger.plain().send(&order("k")).await.assert_ran(201);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgresql"]
async fn after_a_commit_whose_reply_was_lost_the_retry_gets_the_result() {
    let (proxy, ledger, _) = behind_a_proxy().await;
    proxy.lose_replies(is_commit);
    for (key, release) in [("a", true), ("b", false)] {
        let rig = ledger.with(|builder| builder.release_on_error(release));
        rig.send(&order(key)).await.assert_error(503, "commit_failed");
        let retry = rig.send(&order(key)).await;
        assert!(retry.is_replay() && retry.status == 201, "{retry:?}");
    }
    assert_eq!(ledger.count().await, 2);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgresql"]
async fn a_silent_holders_locks_do_not_block_its_successor() {
    // Silent in the handler, and silent between storing the response and committing.
    for is_silent_at_commit in [false, true] {
        let (proxy, holder, successor) = behind_a_proxy().await;
        holder.execute("CREATE TABLE balance AS SELECT 0 AS amount").await;
        let request = order("k").header("x-before", "UPDATE balance SET amount = amount + 1");
        let rig = holder.with(|builder| builder.lock_ttl(seconds(1)).store_timeout(seconds(30)));
        let _running = rig.held(&request, "").await;
        if is_silent_at_commit {
            proxy.go_dark_at(is_commit);
            rig.probe.let_go();
        } else {
            proxy.go_dark_at(|_| true);
        }
        let takeover = timeout(seconds(15), successor.plain().settled(&request)).await.unwrap();
        assert_eq!(
            (&takeover.assert_ran(201).json()["takeover"], successor.count().await),
            (&true.into(), 1)
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgresql"]
async fn a_pool_full_of_handlers_starves_no_claim_or_renewal() {
    let pool = PgPoolOptions::new()
        .max_connections(2)
        .connect(&Postgres::shared().database())
        .await
        .unwrap();
    let ledger = Ledger::Postgres(PostgresStore::from_pool(pool)).with_table().await;
    let rig = ledger.with(|builder| builder.lock_ttl(seconds(1)));
    let keys = ["a", "b", "c", "d", "e"];
    let running = keys.map(|key| tokio::spawn(rig.send(&order(key).acting("hold"))));
    eventually("the pool is full", async || (rig.probe.runs() == 2).then_some(())).await;
    sleep(millis(2500)).await;
    for key in keys {
        rig.send(&order(key)).await.assert_error(409, "in_progress");
    }
    keys.iter().for_each(|_| rig.probe.let_go());
    assert!(join_all(running).await.iter().all(|reply| reply.as_ref().unwrap().status == 201));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgresql and pgbouncer"]
async fn it_works_behind_a_transaction_pooler() {
    let server = Postgres::shared();
    let pooler = PgBouncer::before(server);
    let ledger = Ledger::postgres_at(&server.through(pooler.port, &server.database())).await;
    let rig = ledger.plain();
    for is_replay in [false, true] {
        let replies = join_all((0..40).map(|key| rig.send(&order(&key.to_string())))).await;
        assert!(
            replies.iter().all(|reply| reply.status == 201 && reply.is_replay() == is_replay),
            "{replies:?}"
        );
    }
    assert_eq!(ledger.count().await, 40);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgresql"]
async fn a_transaction_whose_connection_went_silent_does_not_block_the_retry() {
    for ending in ["", "status=500"] {
        let (proxy, ledger, direct) = behind_a_proxy().await;
        ledger.execute("CREATE TABLE balance AS SELECT 0 AS amount").await;
        let request = order("k").header("x-before", "UPDATE balance SET amount = amount + 1");
        let rig = ledger.with(|builder| builder.store_timeout(millis(500)));
        let running = rig.held(&request, ending).await;
        proxy.swallow();
        rig.probe.let_go();
        assert!(running.await.unwrap().status.is_server_error());
        timeout(seconds(30), direct.plain().settled(&request)).await.unwrap().assert_ran(201);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgresql"]
async fn the_fence_is_a_named_statement_only_where_the_service_has_its_own() {
    let pool = PgPoolOptions::new().max_connections(1);
    let pool = pool.connect(&Postgres::shared().database()).await.unwrap();
    let idem = Idempotency::new(PostgresStore::from_pool(pool.clone()));
    for (key, is_named, expected) in [(1, false, 0), (2, true, 2), (3, true, 2)] {
        let work = async |op: Operation| {
            let mut tx = op.tx::<sqlx::Postgres>().unwrap();
            let query = sqlx::query("SELECT $1").bind(1).persistent(is_named);
            query.execute(tx.connection().await?).await.map(drop)
        };
        idem.job("names").run(key, &(), work).await.unwrap();
        let named = sqlx::raw_sql("SELECT FROM pg_prepared_statements").fetch_all(&pool).await;
        assert_eq!(named.unwrap().len(), expected);
    }
}
