//! SQLite: a troubled key hurts no other, and the store recovers by itself.

use std::collections::HashSet;

use futures_util::future::join_all;
use http_body_util::BodyExt;
use idem_runtime::{Idempotency, SqliteStore, store::Store};
use idem_tests::{
    eventually, millis,
    rig::{Door, Rig, order},
    seconds,
    stores::SqliteFile,
};
use sqlx::{Connection, Row, SqlitePool, query_scalar, raw_sql};
use tokio::{runtime::Runtime, time::sleep};

use crate::sqlite_turns::foreign_writer;

fn patient(store: impl Store) -> Rig {
    Rig::new(Door::Attribute, Idempotency::builder(store).store_timeout(seconds(60)))
}

async fn started() -> (Rig, SqlitePool, SqliteFile) {
    let file = SqliteFile::default();
    let store = SqliteStore::connect(&file.url).await.unwrap();
    (patient(store.clone()), store.pool().clone(), file)
}

async fn count(sql: &'static str, pool: &SqlitePool) -> i64 {
    query_scalar(sql).fetch_one(pool).await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_that_fails_fails_alone() {
    // It fails its statement, its whole transaction, or the commit.
    for trouble in [
        "CREATE TRIGGER trouble BEFORE DELETE ON idem_records BEGIN SELECT RAISE(ABORT, 'no'); END",
        "CREATE TRIGGER trouble BEFORE DELETE ON idem_records BEGIN SELECT RAISE(ROLLBACK, 'no'); END",
        "CREATE TABLE audit (key TEXT REFERENCES idem_records DEFERRABLE INITIALLY DEFERRED);
         INSERT INTO audit SELECT key FROM idem_records",
    ] {
        let (rig, pool, file) = started().await;
        let troubled = rig.held(&order("troubled"), "status=500").await;
        raw_sql(trouble).execute(&pool).await.unwrap();

        // The lock makes the writes queue up, with the troubled release among them.
        let writer = foreign_writer(&file).await;
        let mut others = Vec::new();
        for key in 0..10 {
            others.push(tokio::spawn(rig.send(&order(&key.to_string()))));
            if key == 5 {
                rig.probe.let_go();
            }
            sleep(millis(20)).await;
        }
        writer.close().await.unwrap();
        for other in others {
            other.await.unwrap().assert_ran(201);
        }
        troubled.await.unwrap().assert_ran(500);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_small_write_passes_a_queue_of_large_ones() {
    let (rig, pool, file) = started().await;
    let log = "CREATE TABLE log (size);
               CREATE TRIGGER log AFTER INSERT ON idem_records BEGIN INSERT INTO log VALUES (0); END;
               CREATE TRIGGER result AFTER UPDATE OF data ON idem_records BEGIN INSERT INTO log VALUES (length(new.data)); END";
    let mut requests = Vec::new();
    for key in 0..12 {
        requests.push(rig.held(&order(&key.to_string()), "size=1000000").await);
    }
    raw_sql(log).execute(&pool).await.unwrap();
    let writer = foreign_writer(&file).await;
    (0..12).for_each(|_| rig.probe.let_go());
    sleep(millis(500)).await;
    requests.push(tokio::spawn(rig.send(&order("small"))));
    sleep(millis(500)).await;
    writer.close().await.unwrap();
    assert!(join_all(requests).await.iter().all(|reply| reply.as_ref().unwrap().status == 201));

    let place = count("SELECT rowid FROM log WHERE size = 0", &pool).await;
    assert!(place <= 2, "the claim was write number {place}");
}

#[tokio::test]
async fn replays_of_a_large_result_share_it_and_let_other_keys_pass() {
    let (rig, _, _file) = started().await;
    let first = rig.send(&order("large").acting("size=1000000")).await;
    let small = rig.send(&order("small")).await;
    let replays = join_all((0..256).map(|_| order("large").start(&rig.app)));
    let (replays, other) = tokio::join!(replays, rig.send(&order("small")));
    other.assert_replays(&small);

    let mut bodies = Vec::new();
    for replay in replays {
        bodies.push(replay.into_body().frame().await.unwrap().unwrap().into_data().unwrap());
    }
    assert!(bodies.iter().all(|body| *body == first.body));
    let copies = bodies.iter().map(|body| body.as_ptr()).collect::<HashSet<_>>().len();
    assert!(copies <= 16, "{copies} copies are in memory");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dropped_table_is_made_again() {
    let (rig, pool, _file) = started().await;
    let running = rig.held(&order("running"), "").await;
    raw_sql("DROP TABLE idem_records").execute(&pool).await.unwrap();
    rig.probe.let_go();
    let first = running.await.unwrap();
    rig.send(&order("running")).await.assert_replays(&first);

    raw_sql("DROP TABLE idem_records").execute(&pool).await.unwrap();
    let first = rig.send(&order("new")).await;
    rig.send(&order("new")).await.assert_replays(first.assert_ran(201));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_claim_that_timed_out_is_never_written() {
    let file = SqliteFile::default();
    let store = SqliteStore::connect(&file.url).await.unwrap();
    let log = "CREATE TABLE log (key);
               CREATE TRIGGER log AFTER INSERT ON idem_records BEGIN INSERT INTO log VALUES (new.key); END";
    raw_sql(log).execute(store.pool()).await.unwrap();
    let builder = Idempotency::builder(store.clone()).release_on_error(false);
    let hasty = Rig::new(Door::Attribute, builder.store_timeout(seconds(1)));

    let writer = foreign_writer(&file).await;
    hasty.send(&order("k")).await.assert_error(503, "store_unavailable");
    writer.close().await.unwrap();
    hasty.idem.drain().await;
    assert_eq!(count("SELECT count(*) FROM log", store.pool()).await, 0);
    patient(store).send(&order("k")).await.assert_ran(201);
}

#[test]
fn sweeps_outlive_the_runtime_that_connected() {
    let file = SqliteFile::default();
    let store = Runtime::new().unwrap().block_on(SqliteStore::connect(&file.url)).unwrap();
    Runtime::new().unwrap().block_on(async {
        let expired = "INSERT INTO idem_records (key, owner, expires_at, data) VALUES ('expired', x'', 0, x'')";
        raw_sql(expired).execute(store.pool()).await.unwrap();
        patient(store.clone()).send(&order("k")).await.assert_ran(201);
        let left = "SELECT count(*) FROM idem_records WHERE key = 'expired'";
        eventually("it is swept", async || (count(left, store.pool()).await == 0).then_some(()))
            .await;
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn the_releases_table_is_upgraded_once_its_lock_is_free_and_gains_an_index_of_its_leases() {
    let file = SqliteFile::default();
    let pool = SqlitePool::connect(&format!("{}?mode=rwc", file.url)).await.unwrap();
    raw_sql(include_str!("../../fixtures/v1/sqlite.sql")).execute(&pool).await.unwrap();
    raw_sql("PRAGMA journal_mode = WAL").execute(&pool).await.unwrap();

    let writer = foreign_writer(&file).await;
    let (store, closed) = tokio::join!(SqliteStore::connect(&file.url), async {
        tokio::time::sleep(seconds(1)).await;
        writer.close().await
    });
    closed.unwrap();
    let builder = Idempotency::builder(store.unwrap());
    let rig =
        Rig::new(Door::Attribute, builder.store_timeout(seconds(60)).scope_by_authorization());

    // What a long transaction runs before it commits.
    let plan = "EXPLAIN QUERY PLAN UPDATE idem_records SET lease_ends_at = lease_ends_at + 1 WHERE lease_ends_at > 1";
    eventually("leases are found without a scan", async || {
        let mut connection = sqlx::SqliteConnection::connect(&file.url).await.unwrap();
        let step = raw_sql(plan).fetch_one(&mut connection).await.unwrap();
        step.get::<&str, _>("detail").starts_with("SEARCH").then_some(())
    })
    .await;
    assert!(rig.send(&order("result").unverified()).await.is_replay());
}
