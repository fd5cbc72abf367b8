//! The kit for users' own tests, on a checkout with steps and on one without.

use std::{
    collections::HashMap,
    panic::AssertUnwindSafe,
    sync::{Arc, Mutex},
};

use axum::{
    Extension, Json, Router,
    http::StatusCode,
    routing::{MethodRouter, post as route},
};
use futures_util::FutureExt;
use idem_runtime::{Idempotency, MemoryStore, Operation, Tx, idempotent, testing};
use idem_tests::{ledger::Ledger, post};
use sqlx::{Sqlite, SqliteConnection};

use crate::{
    shop::{Shop, code},
    till::tills,
};

/// The order that each key has been charged for. A key that comes back with another is refused.
#[derive(Clone, Default)]
struct Bank(Arc<Mutex<HashMap<String, i64>>>);

impl Bank {
    async fn charge(&self, order: i64, key: String) -> Result<(), StatusCode> {
        let charged = *self.0.lock().unwrap().entry(key).or_insert(order);
        (charged == order).then_some(()).ok_or(StatusCode::BAD_GATEWAY)
    }
}

async fn insert_order(db: &mut SqliteConnection) -> Result<i64, StatusCode> {
    let insert = sqlx::query_scalar("INSERT INTO ledger VALUES (1, random()) RETURNING receipt");
    insert.fetch_one(db).await.or(Err(StatusCode::INTERNAL_SERVER_ERROR))
}

#[idempotent]
async fn without_steps(
    Extension(bank): Extension<Bank>,
    op: Operation,
    mut tx: Tx<Sqlite>,
) -> Result<Json<i64>, StatusCode> {
    let order = insert_order(tx.connection().await.unwrap()).await?;
    bank.charge(order, op.downstream_key("charge")).await?;
    Ok(Json(order))
}

#[idempotent]
async fn with_steps(
    Extension(bank): Extension<Bank>,
    op: Operation,
    mut tx: Tx<Sqlite>,
) -> Result<Json<i64>, StatusCode> {
    let order = tx.step("order", async |db| insert_order(db).await).await?;
    op.step("charge", async |step| bank.charge(order, step.key()).await).await?;
    Ok(Json(order))
}

async fn test_checkout(handler: MethodRouter) -> Vec<String> {
    let ledger = Ledger::sqlite().await;
    testing::crash_at_every_point(Idempotency::builder(ledger.store()), async |trial| {
        ledger.execute("DELETE FROM ledger").await;
        let bank = Bank::default();
        let app = Router::new().route("/", handler.clone()).layer(Extension(bank.clone()));
        let app = app.layer(Extension(trial.idempotency()));
        let receipt = trial.run(async || post("/").key(trial.key()).send(&app).await).await;

        let orders = Vec::from_iter(ledger.rows().await.into_iter().map(|(_, order)| order));
        let charged = Vec::from_iter(bank.0.lock().unwrap().values().copied());
        assert_eq!(orders, charged, "a charge lacks its order");
        assert_eq!(orders, [receipt.json().as_i64().unwrap()]);
    })
    .await
}

async fn panic_of<T: std::fmt::Debug>(test: impl Future<Output = T>) -> String {
    *AssertUnwindSafe(test).catch_unwind().await.unwrap_err().downcast().unwrap()
}

#[tokio::test]
async fn it_finds_the_charge_without_an_order() {
    let message = panic_of(test_checkout(route(without_steps))).await;
    assert!(message.contains("crashes after the work returned"), "{message}");
    assert!(message.contains("a charge lacks its order"), "{message}");
}

#[tokio::test]
async fn the_checkout_with_steps_survives_every_point() {
    let points = [
        "before the work began",
        "before the step `order`",
        "after the effect of the step `order`, before its record",
        "after the step `order` was recorded",
        "before the step `charge`",
        "after the effect of the step `charge`, before its record",
        "after the step `charge` was recorded",
        "after the work returned, before its commit and its record",
        "after its result was stored",
    ];
    assert_eq!(test_checkout(route(with_steps)).await, points);
}

#[tokio::test(start_paused = true)]
async fn it_finds_a_step_that_ignores_its_key() {
    let builder = Idempotency::builder(MemoryStore::new());
    let message = panic_of(testing::crash_at_every_point(builder, async |trial| {
        let (shop, job) = (Shop::in_memory(), trial.idempotency().job("mail"));
        let mail = async || job.run(trial.key(), &(), async |op| shop.step(&op, "a").await).await;
        trial.run(mail).await.unwrap();
        assert_eq!(shop.effects().matches('a').count(), 1);
    }));
    assert!(message.await.contains("after the effect of the step `a`"));
}

#[tokio::test(start_paused = true)]
async fn an_at_most_once_step_is_in_doubt_at_two_points() {
    let mut refusals = Vec::new();
    testing::crash_at_every_point(Idempotency::builder(MemoryStore::new()), async |trial| {
        let (shop, job) = (Shop::in_memory(), trial.idempotency().job("fax"));
        let fax = async |op: Operation| {
            op.step_at_most_once("fax", async |_| Ok::<_, &str>(shop.effect("fax"))).await
        };
        match trial.run(async || job.run(trial.key(), &(), fax).await).await {
            Ok(sent) => assert_eq!((sent.value, &*shop.effects()), (1, "fax")),
            refused => refusals.push((code(refused), shop.effects())),
        }
    })
    .await;
    assert_eq!(refusals, [("step_in_doubt", String::new()), ("step_in_doubt", "fax".to_owned())]);
}

#[tokio::test(start_paused = true)]
async fn only_what_is_inside_a_trials_run_is_crashed_at_any_door() {
    for till in tills() {
        let builder = Idempotency::builder(MemoryStore::new());
        let points = testing::crash_at_every_point(builder, async |trial| {
            let key = |label| &*format!("{label}{}", trial.key()).leak();
            let till = till.of(trial.idempotency());
            assert_eq!(till.with_key(key("before")).run("x y", 200).await, "done");
            let tested = till.with_key(key(""));
            assert_eq!(trial.run(async || tested.run("a", 200).await).await, "done");
            assert_eq!(till.with_key(key("after")).run("z", 200).await, "done");
        })
        .await;
        assert_eq!(points.len(), 6, "{points:?}");
        assert_eq!(till.effects(), ["x y a z"; 6].join(" "));
    }
}

#[tokio::test]
async fn a_test_that_runs_nothing_fails() {
    let idle =
        testing::crash_at_every_point(Idempotency::builder(MemoryStore::new()), async |_| ());
    let panic = AssertUnwindSafe(idle).catch_unwind().await.unwrap_err();
    assert!(panic.downcast::<&str>().unwrap().contains("nothing ran with a key"));
}
