//! The resumer on each real store, and with each database's `Tx`.

use axum::{Extension, Router, http::StatusCode, routing};
use idem_runtime::{
    Idempotency, Operation, PostgresStore, RunState, SqliteStore, Tx, TxSettings, idempotent,
};
use idem_tests::{
    client::Outgoing,
    each_test, eventually, post, seconds,
    servers::Postgres,
    stores::{Backend, Site},
};

use crate::shop::{ALWAYS, DOORS, Shop, id};

async fn crashes_and_failures_end_with_no_retry_and_a_parked_one_waits(backend: Backend) {
    let shop = Shop::on(backend.store.clone(), |builder| builder.lock_ttl(seconds(2)));
    let items = |door| ["crashed", "failed", "parked"].map(|what| format!("{door:?} {what}"));
    for door in DOORS {
        shop.fail(door, &items(door)[2], ALWAYS).await;
    }
    let impatient = shop.instance();
    let resumer = tokio::spawn(impatient.resumer().give_up_after(seconds(1)).run());
    eventually("both are reported", async || (shop.reports().len() >= 2).then_some(())).await;
    impatient.idem.shut_down(seconds(5)).await;
    resumer.await.unwrap();
    for door in DOORS {
        shop.crash(door, &items(door)[0], "ship").await;
        shop.fail(door, &items(door)[1], 2).await;
    }
    for _ in 0..3 {
        shop.start();
    }
    for door in DOORS {
        let [crashed, failed, parked] = items(door);
        shop.assert_finished(door, &crashed).await;
        shop.assert_finished(door, &failed).await;
        assert_eq!(shop.state(door, &parked).await, RunState::Parked);
        shop.twist(&parked, "ship", crate::shop::Twist::Panic, 0);
        shop.operator().resume(&id(door, &parked)).await.unwrap();
        shop.assert_finished(door, &parked).await;
    }
}

mod sqlite {
    use super::*;
    each_test!([] Backend::sqlite().await => crashes_and_failures_end_with_no_retry_and_a_parked_one_waits);
}

mod postgres {
    use super::*;
    each_test!([ignore = "needs postgresql"] Backend::postgres().await => crashes_and_failures_end_with_no_retry_and_a_parked_one_waits);
}

mod redis {
    use super::*;
    each_test!([ignore = "needs redis-server"] Backend::redis().await => crashes_and_failures_end_with_no_retry_and_a_parked_one_waits);
}

/// Writes a row in a step, and another with the result. Only the resumer's run succeeds.
macro_rules! two_rows {
    ($database:ty, $insert:literal) => {{
        #[idempotent(resume)]
        async fn write(op: Operation, mut tx: Tx<$database>) -> StatusCode {
            let first =
                async |db: &mut _| sqlx::query::<$database>($insert).execute(db).await.map(drop);
            tx.step("first", first).await.unwrap();
            sqlx::query($insert).execute(tx.connection().await.unwrap()).await.unwrap();
            if op.is_unattended() { StatusCode::CREATED } else { StatusCode::BAD_GATEWAY }
        }
        Router::new().route("/", routing::post(write))
    }};
}

async fn fail_and_resume(idem: Idempotency, router: Router, request: Outgoing) {
    let router = router.layer(Extension(idem.clone()));
    request.key("k").send(&router).await.assert_ran(502);
    tokio::spawn(idem.resumer().routes(router).run());
    let completed = idem_runtime::Filter::new().state(RunState::Completed);
    let first = async || idem.list(completed.clone()).next_page().await.unwrap()?.pop();
    assert_eq!(eventually("it has completed", first).await.status, Some(201));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_resume_commits_once_in_sqlite() {
    let site = Site::sqlite();
    let pool = sqlx::SqlitePool::connect(&format!("{}?mode=rwc", site.url)).await.unwrap();
    sqlx::raw_sql("CREATE TABLE notes (tenant text)").execute(&pool).await.unwrap();
    let router = two_rows!(sqlx::Sqlite, "INSERT INTO notes VALUES ('a')");
    fail_and_resume(Idempotency::new(SqliteStore::from_pool(pool.clone())), router, post("/"))
        .await;
    let rows = sqlx::query_scalar::<_, String>("SELECT tenant FROM notes").fetch_all(&pool).await;
    assert_eq!(rows.unwrap(), ["a"; 2]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgresql"]
async fn a_resume_commits_once_in_postgres_with_its_tenants_settings() {
    let pool = sqlx::PgPool::connect(&Postgres::shared().database()).await.unwrap();
    sqlx::raw_sql("CREATE TABLE notes (tenant text)").execute(&pool).await.unwrap();
    let router =
        two_rows!(sqlx::Postgres, "INSERT INTO notes SELECT current_setting('app.tenant')");
    let request = post("/").extension(TxSettings::new().set("app.tenant", "é's"));
    fail_and_resume(Idempotency::new(PostgresStore::from_pool(pool.clone())), router, request)
        .await;
    let rows = sqlx::query_scalar::<_, String>("SELECT tenant FROM notes").fetch_all(&pool).await;
    assert_eq!(rows.unwrap(), ["é's"; 2]);
}
