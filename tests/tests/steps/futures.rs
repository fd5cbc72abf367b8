//! Steps that are dropped, spawned, nested or misnamed. Time is paused.

use idem_runtime::{MemoryStore, Operation, RunState};
use idem_tests::{
    seconds,
    stores::{Call, Fate, Faulty},
};
use tokio::{
    sync::oneshot,
    time::{sleep, timeout},
};

use crate::shop::{Shop, assert_misuse, code};

#[tokio::test(start_paused = true)]
async fn a_step_that_is_dropped_in_its_work_can_be_tried_again() {
    let shop = &Shop::in_memory();
    let impatient = shop.run(async |op| {
        let slow = op.step("a", async |step| {
            shop.effect_of("a", &step);
            shop.stuck::<Result<usize, ()>>().await
        });
        timeout(seconds(1), slow).await.unwrap_err();
        shop.steps(&op, "a").await
    });
    assert_eq!(impatient.await.unwrap(), [2]);
    assert_eq!(shop.effects(), "a a?");
}

#[tokio::test(start_paused = true)]
async fn a_step_that_is_dropped_in_its_write_keeps_its_result() {
    let network = Faulty::new(MemoryStore::new());
    let shop = &Shop::on(network.clone());
    network.next(Call::AppendStep, Fate::ArriveLate(seconds(5)));
    let impatient = shop.run(async |op| {
        timeout(seconds(1), shop.step(&op, "a")).await.unwrap_err();
        shop.steps(&op, "a").await
    });
    assert_eq!(impatient.await.unwrap(), [1]);
    assert_eq!(shop.effects(), "a");
}

#[tokio::test(start_paused = true)]
async fn a_run_that_returns_during_a_dropped_steps_write_is_recorded() {
    let network = Faulty::new(MemoryStore::new());
    let shop = &Shop::on(network.clone());
    network.next(Call::AppendStep, Fate::ArriveLate(seconds(5)));
    let impatient = shop.run(async |op| {
        timeout(seconds(1), shop.step(&op, "a")).await.unwrap_err();
        Ok(vec![7])
    });
    assert_eq!(impatient.await.unwrap(), [7]);
    assert_eq!(shop.finish("b").await.unwrap(), [7]);
}

#[tokio::test(start_paused = true)]
async fn a_dropped_at_most_once_step_is_in_doubt_unless_the_run_succeeds_without_it() {
    for (ending, state) in [(Err("told to"), RunState::InDoubt), (Ok(()), RunState::Completed)] {
        let shop = &Shop::in_memory();
        let impatient = shop.run(async |op| {
            let fax = op.step_at_most_once("fax", async |_| shop.stuck::<Result<(), ()>>().await);
            timeout(seconds(1), fax).await.unwrap_err();
            ending.map(|()| Vec::new())
        });
        assert_eq!(impatient.await.is_ok(), ending.is_ok());
        assert_eq!(shop.look().await.unwrap().0, state);
    }
}

fn spawn_step(shop: &Shop, op: &Operation, name: &'static str) -> tokio::task::JoinHandle<usize> {
    let (shop, op) = (shop.clone(), op.clone());
    tokio::spawn(async move { shop.step(&op, name).await.unwrap() })
}

#[tokio::test(start_paused = true)]
async fn a_step_in_a_spawned_task_is_recorded_and_can_interrupt_its_run() {
    let network = Faulty::new(MemoryStore::new());
    let shop = &Shop::on(network.clone());
    let spawning = async |op: Operation| {
        let first = spawn_step(shop, &op, "a").await.unwrap();
        if !op.is_takeover() {
            network.next(Call::AppendStep, Fate::Fail);
        }
        Ok(vec![first, spawn_step(shop, &op, "b").await.unwrap_or(0)])
    };
    assert_eq!(code(shop.run(spawning).await), "interrupted");
    assert_eq!(shop.run(spawning).await.unwrap(), [1, 3]);
}

#[tokio::test(start_paused = true)]
async fn a_step_that_outlives_its_run_never_starts_or_returns() {
    let shop = &Shop::in_memory();
    let mut escaped = None;
    let (go_on, held) = oneshot::channel();
    let leaving = shop.run(async |op| {
        let slow = op.clone();
        let inside = tokio::spawn(async move { slow.step("slow", async |_| held.await).await });
        sleep(seconds(1)).await;
        escaped = Some((op, inside));
        Ok(vec![7])
    });
    leaving.await.unwrap();
    let (op, inside) = escaped.unwrap();
    go_on.send(()).unwrap();
    assert!(inside.await.unwrap_err().is_panic());
    assert!(spawn_step(shop, &op, "late").await.unwrap_err().is_panic());
    assert_eq!(shop.effects(), "");
    assert_eq!(shop.finish("a").await.unwrap(), [7]);
}

#[tokio::test(start_paused = true)]
async fn a_step_within_a_step_is_recorded_on_its_own() {
    let shop = &Shop::in_memory();
    let nested = async |op: Operation, ending: Result<(), &'static str>| {
        op.step("outer", async |_| shop.steps(&op, "a b").await.and_then(|ab| ending.map(|()| ab)))
            .await
    };
    assert_eq!(code(shop.run(|op| nested(op, Err("told to"))).await), "told to");
    assert_eq!(shop.run(|op| nested(op, Ok(()))).await.unwrap(), [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn names_that_only_look_alike_are_different_steps_with_different_keys() {
    let shop = Shop::in_memory();
    let distinct = shop.run(async |op| {
        let key = async |step: idem_runtime::Step| Ok::<_, &str>(step.key());
        let keys = [
            op.step("ship:1", key).await?,
            op.step(("ship", 1), key).await?,
            op.step(("ship", "1"), key).await?,
            op.step("", key).await?,
            op.step("'; DROP TABLE \0\u{1b}[2J é", key).await?,
        ];
        Ok(vec![std::collections::HashSet::from(keys).len()])
    });
    assert_eq!(distinct.await.unwrap(), [5]);
}

#[tokio::test(start_paused = true)]
async fn a_name_is_refused_if_it_is_too_long_or_already_running() {
    let shop = &Shop::in_memory();
    assert_misuse(shop.finish(&"x".repeat(1025)).await, "1,024 bytes");
    assert_eq!(shop.look().await, None);
    let same = shop.run(async |op| {
        let slow = op.step("a", async |_| shop.stuck::<Result<(), &str>>().await);
        tokio::try_join!(slow, shop.step(&op, "a")).map(|_| Vec::new())
    });
    assert_misuse(same.await, "the same name");
    assert_eq!(shop.effects(), "");
    shop.finish(&"x".repeat(1024)).await.unwrap();
}
