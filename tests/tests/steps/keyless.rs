//! A run without a key goes on, and logs what a keyed run would refuse.

use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;
use idem_runtime::{Operation, testing};
use idem_tests::{ledger::Ledger, logs::Logs};
use sqlx::Sqlite;

use crate::till::{Outcome, Till, done, has_line, tills, tills_on};

const WARNING: &str = "with one, it would be refused";

/// What the log must say of each mistake.
const MISTAKES: [&str; 4] = ["op.try_step", "the same name", "cannot be stored", "half done"];

async fn make_mistake(till: Till, op: Operation, mistake: usize) -> Outcome {
    till.take_down("down");
    match mistake {
        0 => drop(till.step(&op, "down").await),
        1 => drop(till.step(&op, "last").await),
        2 => drop(op.step("odd", async |_| Ok::<_, ()>(f64::NAN)).await),
        _ => drop(op.step_at_most_once("last", async |_| Err::<(), _>(())).await),
    }
    till.step(&op, "last").await
}

#[tokio::test(start_paused = true)]
async fn each_mistake_is_logged_and_the_run_goes_on() {
    for till in tills().filter_map(Till::without_key) {
        for (mistake, advice) in MISTAKES.into_iter().enumerate() {
            let logs = Logs::capture();
            assert_eq!(till.send(move |till, op| make_mistake(till, op, mistake)).await, "last");
            assert!(has_line(&logs, &["ERROR", WARNING, advice]), "{}", logs.text());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_run_that_keeps_the_rules_logs_nothing() {
    async fn buy(till: Till, op: Operation) -> Outcome {
        till.take_down("a b");
        till.try_step(&op, "a").await.unwrap_err();
        till.step(&op, "b").await.unwrap_err();
        till.take_down("");
        till.step(&op, "b").await?;
        till.step_at_most_once(&op, "fax").await
    }
    for till in tills().filter_map(Till::without_key) {
        let logs = Logs::capture();
        assert_eq!(till.send(buy).await, "fax");
        assert!(!logs.text().contains("ERROR"), "{}", logs.text());
    }
}

#[tokio::test(start_paused = true)]
async fn the_testing_kit_panics_on_each_mistake() {
    let till = tills().next().unwrap();
    for (mistake, advice) in MISTAKES.into_iter().enumerate() {
        let run = AssertUnwindSafe(make_mistake(till.clone(), testing::operation(), mistake));
        let message = run.catch_unwind().await.unwrap_err().downcast::<String>().unwrap();
        assert!(message.contains(advice), "{message}");
    }
}

#[tokio::test]
async fn sql_before_a_step_goes_in_a_step_as_the_first_keyless_run_says() {
    async fn buy(till: Till, op: Operation, is_a_step: bool) -> Outcome {
        let mut tx = op.tx::<Sqlite>().unwrap();
        let mark_paid = sqlx::query("INSERT INTO ledger VALUES (0, random())");
        match is_a_step {
            true => tx.step("paid", async |db| mark_paid.execute(db).await.map(drop)).await,
            false => mark_paid.execute(tx.connection().await.unwrap()).await.map(drop),
        }
        .unwrap();
        till.step(&op, "mail").await.and(done())
    }
    let ledger = Ledger::sqlite().await;
    for (till, key) in tills_on(|| ledger.store(), |builder| builder).zip(["1", "2", "3", "4"]) {
        let (till, logs) = (till.with_key(key), Logs::capture());
        ledger.execute("DELETE FROM ledger").await;
        assert_eq!(till.send(|till, op| buy(till, op, false)).await, "not_configured");
        assert_eq!(till.send(|till, op| buy(till, op, true)).await, "done");
        assert_eq!((ledger.count().await, &*till.effects()), (1, "mail"));

        let Some(till) = till.without_key() else { continue };
        assert_eq!(till.send(|till, op| buy(till, op, true)).await, "done");
        assert!(!has_line(&logs, &[WARNING]));
        assert_eq!(till.send(|till, op| buy(till, op, false)).await, "done");
        assert!(has_line(&logs, &["ERROR", WARNING, r#"step="mail""#, "`tx.step`"]));
        assert_eq!(ledger.count().await, 3);
    }
}
