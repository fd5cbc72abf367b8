//! Postgres: other sessions that hold rows and tables, and commits that stall.

use futures_util::future::join_all;
use idem_tests::{
    eventually,
    ledger::Ledger,
    millis,
    office::Office,
    rig::{Rig, order},
    seconds,
    servers::Postgres,
};
use sqlx::{Connection, PgPool};
use tokio::time::{Instant, sleep};

use crate::{assert_served, connect, count, rig, session, steady_load};

/// For three leases, new keys are served and each of `running` stays in progress.
async fn assert_undisturbed(rig: &Rig, running: &[&str]) {
    let until = Instant::now() + seconds(6);
    while Instant::now() < until {
        assert_served(rig, 10).await;
        for key in running {
            rig.send(&order(key)).await.assert_error(409, "in_progress");
        }
        sleep(millis(100)).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgresql"]
async fn held_rows_delay_only_their_own_keys() {
    let url = Postgres::shared().database();
    let rig = rig(connect(&url).await, |builder| builder);
    let completing = rig.held(&order("completes"), "").await;
    let failing = rig.held(&order("fails"), "status=500").await;
    let mut running = vec![rig.held(&order("runs"), "").await];
    let erasure = session(&url, "BEGIN; DELETE FROM idem_records").await;
    for key in ["a", "b", "c"] {
        running.push(rig.held(&order(key), "").await);
    }
    rig.probe.let_go();
    rig.probe.let_go();
    assert_undisturbed(&rig, &["a", "b", "c", "runs", "completes"]).await;

    erasure.close().await.unwrap();
    rig.send(&order("runs")).await.assert_error(409, "in_progress");
    rig.settled(&order("completes")).await.assert_replays(&completing.await.unwrap());
    failing.await.unwrap().assert_ran(500);
    rig.settled(&order("fails")).await.assert_ran(201);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgresql"]
async fn a_takeover_whose_row_is_held_or_refused_hurts_no_other() {
    let url = Postgres::shared().database();
    let (office, keys) = (Office::on(connect(&url).await), ["held", "refused", "a", "b", "c"]);
    for key in keys {
        office.send(key, "charge,fail").await.assert_ran(502);
    }
    let [held, refused] = [office.look("held").await, office.look("refused").await];
    let refuse =
        format!("ALTER TABLE idem_records ADD CHECK (key <> '{}') NOT VALID", refused.storage_key);
    session(&url, &refuse).await;
    let hold = format!("BEGIN; DELETE FROM idem_records WHERE key = '{}'", held.storage_key);
    let _holder = session(&url, &hold).await;
    let replies = join_all(keys.map(|key| office.send(key, "charge,ship"))).await;
    let statuses = Vec::from_iter(replies.iter().map(|reply| reply.status.as_u16()));
    assert_eq!(statuses, [409, 503, 201, 201, 201]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgresql"]
async fn a_held_lease_row_delays_no_other_renewal() {
    let url = Postgres::shared().database();
    let store = connect(&url).await;
    let rig = rig(store.clone(), |builder| builder);
    let _stuck = rig.held(&order("stuck"), "").await;
    let has_renewed =
        async || (count(store.pool(), "idem_records_leases").await == 1).then_some(());
    eventually("the lease is renewed", has_renewed).await;
    let _erasure = session(&url, "BEGIN; DELETE FROM idem_records_leases").await;
    let _running = rig.held(&order("a"), "").await;
    assert_undisturbed(&rig, &["a"]).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgresql"]
async fn a_key_that_is_being_inserted_or_is_slow_or_refused_hurts_no_other() {
    let url = Postgres::shared().database();
    let rig = rig(connect(&url).await, |builder| builder);
    let keys = ["inserted", "slow", "refused"];
    for key in keys {
        rig.send(&order(key)).await.assert_ran(201);
    }
    let set_up = "
        CREATE TABLE known AS SELECT row_number() OVER (ORDER BY expires_at) AS place, * FROM idem_records;
        DELETE FROM idem_records;
        CREATE FUNCTION misbehave() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            CASE (SELECT place FROM known WHERE key = NEW.key)
                WHEN 2 THEN PERFORM pg_sleep(60); WHEN 3 THEN RAISE 'refused'; ELSE NULL; END CASE;
            RETURN NEW; END $$;
        CREATE TRIGGER misbehave BEFORE INSERT ON idem_records FOR EACH ROW EXECUTE FUNCTION misbehave()";
    session(&url, set_up).await;
    let insert = "BEGIN; INSERT INTO idem_records SELECT key, owner, NULL, expires_at, data FROM known WHERE place = 1";
    let _inserting = session(&url, insert).await;

    for key in keys {
        let (troubled, ()) = tokio::join!(rig.send(&order(key)), assert_served(&rig, 40));
        troubled.assert_error(503, "store_unavailable");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgresql"]
async fn a_scan_in_a_trigger_is_not_compiled_for_each_row() {
    let url = Postgres::shared().database();
    let rig = rig(connect(&url).await, |builder| builder);
    let set_up = "
        CREATE TABLE plans (plan jsonb);
        CREATE FUNCTION explain_a_scan() RETURNS trigger LANGUAGE plpgsql AS $$ DECLARE plan json; BEGIN
            EXECUTE 'EXPLAIN (FORMAT JSON) SELECT plan IS NULL FROM plans' INTO plan;
            INSERT INTO plans VALUES (plan); RETURN NEW; END $$;
        CREATE TRIGGER explain_a_scan BEFORE INSERT OR UPDATE ON idem_records
            FOR EACH ROW EXECUTE FUNCTION explain_a_scan()";
    session(&url, set_up).await;

    assert_served(&rig, 1).await;
    let observer = PgPool::connect(&url).await.unwrap();
    assert_eq!(count(&observer, "plans").await, 2);
    assert_eq!(count(&observer, "plans WHERE plan -> 0 -> 'JIT' IS NOT NULL").await, 0);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgresql"]
async fn commits_that_wait_for_a_foreign_key_delay_no_other_key_and_end_on_the_server() {
    let url = Postgres::shared().database();
    let store = connect(&url).await;
    let ledger = Ledger::Postgres(store.clone()).with_table().await;
    ledger.execute("INSERT INTO ledger VALUES (0, -1); CREATE TABLE notes (receipt BIGINT REFERENCES ledger (receipt) DEFERRABLE INITIALLY DEFERRED)").await;
    let _holder = session(&url, "BEGIN; SELECT FROM ledger FOR UPDATE").await;
    let writers = ledger.with(|builder| builder.lock_ttl(seconds(2)).store_timeout(seconds(6)));
    let note = |key: u8| order(&key.to_string()).header("x-after", "INSERT INTO notes VALUES (-1)");
    let waiting: Vec<_> = (0..10).map(|key| tokio::spawn(writers.send(&note(key)))).collect();

    assert_undisturbed(&rig(store, |builder| builder), &[]).await;
    for refused in join_all(waiting).await {
        refused.unwrap().assert_error(503, "commit_failed");
    }
    let observer = PgPool::connect(&url).await.unwrap();
    let waiters =
        "pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()";
    eventually("nobody waits", async || (count(&observer, waiters).await == 0).then_some(())).await;
    assert_served(&writers, 10).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgresql"]
async fn a_locked_table_costs_no_backend_no_lease_and_no_key() {
    let url = Postgres::shared().database();
    let (store, observer) = (connect(&url).await, PgPool::connect(&url).await.unwrap());
    let rig = rig(store, |builder| builder.store_timeout(seconds(1)).release_on_error(false));
    let _running = rig.held(&order("k"), "").await;
    let migration = session(&url, "BEGIN; LOCK TABLE idem_records").await;
    let (refused, most_backends) = steady_load(&rig, &observer, 6).await;
    assert!(most_backends <= 8, "{most_backends} backends");
    assert_eq!(count(&observer, "idem_records_leases WHERE lease_ends_at > now()").await, 1);
    let waiters = "pg_stat_activity WHERE wait_event_type = 'Lock' AND query LIKE '%INSERT INTO \"idem_records\"%' AND datname = current_database()";
    eventually("no claim waits", async || (count(&observer, waiters).await == 0).then_some(()))
        .await;

    migration.close().await.unwrap();
    let other = crate::rig(connect(&url).await, |builder| builder.release_on_error(false));
    other.send(&order("k")).await.assert_error(409, "in_progress");
    for (key, reply) in refused {
        reply.assert_error(503, "store_unavailable");
        other.send(&order(&key)).await.assert_ran(201);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgresql"]
async fn stalled_commits_cost_no_backend_no_lease_and_no_key() {
    let server = Postgres::start(&["fsync=off"]);
    let url = server.database();
    let (store, observer) = (connect(&url).await, PgPool::connect(&url).await.unwrap());
    let at_most_once = |builder: idem_runtime::Builder| builder.release_on_error(false);
    let rig = rig(store, |builder| at_most_once(builder).store_timeout(seconds(1)));
    let _running = rig.held(&order("k"), "").await;
    server.wait_for_standby("away");
    let (refused, most_backends) = steady_load(&rig, &observer, 12).await;
    assert!(most_backends <= 8, "{most_backends} backends");
    assert_eq!(count(&observer, "idem_records_leases WHERE lease_ends_at > now()").await, 1);

    server.wait_for_standby("");
    let is_clean = async || (count(&observer, "idem_records").await == 1).then_some(());
    eventually("the abandoned claims are undone", is_clean).await;
    let other = crate::rig(connect(&url).await, at_most_once);
    other.send(&order("k")).await.assert_error(409, "in_progress");
    for (key, reply) in refused {
        reply.assert_error(503, "store_unavailable");
        other.send(&order(&key)).await.assert_ran(201);
    }
}
