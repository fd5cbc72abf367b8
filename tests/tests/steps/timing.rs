//! Steps with `ttl`, `max_run` and `wait`. Time is paused.

use futures_util::future::join_all;
use idem_runtime::{MemoryStore, Operation};
use idem_tests::{seconds, stores::ModelStore};
use tokio::time::{Instant, sleep};

use crate::shop::{Shop, code};

const HOUR: u64 = 3600;

fn lasting_an_hour(store: &ModelStore) -> Shop {
    Shop::with(store.clone(), |builder| builder.ttl(seconds(HOUR)).max_run(seconds(2 * HOUR)))
}

#[tokio::test(start_paused = true)]
async fn steps_last_through_long_runs_and_any_number_of_resumes() {
    let shop = &lasting_an_hour(&ModelStore::default());
    for _ in 0..5 {
        let slow = shop.run(async |op| {
            shop.steps(&op, "a b c").await?;
            sleep(seconds(2 * HOUR - 1)).await;
            Err("told to")
        });
        assert_eq!(code(slow.await), "told to");
        sleep(seconds(HOUR - 1)).await;
    }
    assert_eq!(shop.finish("a b c").await.unwrap(), [1, 2, 3]);
}

#[tokio::test(start_paused = true)]
async fn max_run_bounds_each_run_and_the_retry_resumes() {
    let shop = &Shop::with(MemoryStore::new(), |builder| builder.max_run(seconds(100)));
    let slow = async |op: Operation| {
        let mut values = Vec::new();
        for name in ["a", "b", "c"] {
            let work = async |_| {
                sleep(seconds(40)).await;
                Ok::<_, &str>(shop.effect(name))
            };
            values.push(op.step(name, work).await?);
        }
        Ok(values)
    };
    assert_eq!(code(shop.run(slow).await), "timed_out");
    assert_eq!(shop.run(slow).await.unwrap(), [1, 2, 3]);
}

#[tokio::test(start_paused = true)]
async fn a_duplicate_that_waits_resumes_when_the_run_fails() {
    let shop = &Shop::with(MemoryStore::new(), |builder| builder.wait(seconds(30)));
    let failing = shop.run(async |op| {
        shop.steps(&op, "a b").await?;
        sleep(seconds(10)).await;
        Err("told to")
    });
    let duplicate = async || {
        sleep(seconds(1)).await;
        shop.finish("a b c").await.unwrap()
    };
    let (failed, one, other) = tokio::join!(failing, duplicate(), duplicate());
    assert_eq!((code(failed), one, other), ("told to", vec![1, 2, 3], vec![1, 2, 3]));
    assert_eq!(shop.effects(), "a b c?");
}

#[tokio::test(start_paused = true)]
async fn every_duplicate_that_waits_hears_at_once_that_the_step_is_in_doubt() {
    let shop = &Shop::with(MemoryStore::new(), |builder| builder.wait(seconds(30)));
    let fax = async |op: Operation| {
        let busy = async |_| {
            sleep(seconds(10)).await;
            Err("busy")
        };
        op.step_at_most_once("fax", busy).await
    };
    let began = Instant::now();
    let answers =
        Vec::from_iter(join_all((0..=200).map(|_| shop.run(fax))).await.into_iter().map(code));
    assert_eq!((answers[0], &answers[1..]), ("busy", &["step_in_doubt"; 200][..]));
    assert!(began.elapsed() < seconds(11));
}

#[tokio::test(start_paused = true)]
async fn a_lease_is_renewed_across_steps() {
    let store = MemoryStore::new();
    let shop = &Shop::with(store.clone(), |builder| builder.lock_ttl(seconds(2)));
    let other = shop.beside(store);
    let patient = shop.run(async |op| {
        for name in ["a", "b", "c"] {
            shop.step(&op, name).await?;
            sleep(seconds(9)).await;
            assert_eq!(code(other.finish("a").await), "in_progress");
        }
        Ok(Vec::new())
    });
    patient.await.unwrap();
}
