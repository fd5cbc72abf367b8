//! A store that fails at a step. Time is paused.

use idem_runtime::{MemoryStore, Operation};
use idem_tests::{
    seconds,
    stores::{Call, Fate, Faulty, RequiredOnly},
};
use tokio::time::sleep;

use crate::shop::{Shop, assert_misuse, code};

/// The step's write that has this many before it meets `fate`.
fn at_write(network: &Faulty, place: usize, fate: Fate) {
    let mut places = 0..;
    network.decide(move |call| match call == Call::AppendStep && places.next() == Some(place) {
        true => fate,
        false => Fate::Pass,
    });
}

#[tokio::test(start_paused = true)]
async fn a_failed_write_ends_the_run_and_never_reaches_the_handler() {
    let cases = [
        (0, Fate::Fail, "a a? b? c?"),
        (0, Fate::Hang, "a a? b? c?"),
        (0, Fate::LoseReply, "a b? c?"),
        (1, Fate::Fail, "a b b? c?"),
        (1, Fate::Hang, "a b b? c?"),
        (1, Fate::LoseReply, "a b c?"),
    ];
    for (place, fate, effects) in cases {
        let network = Faulty::new(MemoryStore::new());
        let shop = &Shop::on(network.clone());
        at_write(&network, place, fate);
        let swallowing = shop.run(async |op| {
            for name in ["a", "b", "c"] {
                shop.step(&op, name).await.ok();
            }
            Ok(Vec::new())
        });
        assert_eq!(code(swallowing.await), "interrupted");
        shop.finish("a b c").await.unwrap();
        assert_eq!(shop.effects(), effects, "{place} {fate:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_that_arrives_after_the_resume_changes_nothing() {
    for (place, values) in [(0, [2, 3]), (1, [1, 3])] {
        let network = Faulty::new(MemoryStore::new());
        let shop = Shop::on(network.clone());
        at_write(&network, place, Fate::FailThenArrive(seconds(20)));
        assert_eq!(code(shop.finish("a b").await), "interrupted");
        shop.fail_after("a b").await;
        sleep(seconds(30)).await;
        assert_eq!(shop.finish("a b").await.unwrap(), values);
    }
}

#[tokio::test(start_paused = true)]
async fn a_marker_that_is_not_stored_starts_nothing() {
    let network = Faulty::new(MemoryStore::new());
    let shop = &Shop::on(network.clone());
    let fax = async |op: Operation| {
        op.step_at_most_once("fax", async |_| Ok(vec![shop.effect("fax")])).await
    };
    network.next(Call::AppendStep, Fate::Fail);
    assert_eq!(code(shop.run(fax).await), "interrupted");
    assert_eq!(shop.effects(), "");
    assert_eq!(shop.run(fax).await.unwrap(), [1]);
}

#[tokio::test(start_paused = true)]
async fn a_marker_that_is_answered_after_the_key_was_freed_starts_nothing() {
    let store = MemoryStore::new();
    let network = Faulty::new(store.clone());
    let holder = &Shop::with(network.clone(), |builder| builder.lock_ttl(seconds(2)));
    let operator = holder.beside(store);
    network.decide(|call| match call {
        Call::AppendStep => Fate::AnswerLate(seconds(20)),
        Call::Renew => Fate::Fail,
        _ => Fate::Pass,
    });
    let fax = async |op: Operation| {
        op.step_at_most_once("fax", async |_| Ok(vec![holder.effect("fax")])).await
    };
    let free_and_retry = async {
        sleep(seconds(10)).await;
        assert!(operator.idem.forget(&Shop::id()).await.unwrap());
        operator.run(fax).await.unwrap();
        network.all(Fate::Pass);
    };
    let (late, ()) = tokio::join!(holder.run(fax), free_and_retry);
    assert_eq!(code(late), "interrupted");
    assert_eq!(holder.effects(), "fax");
}

/// Each call of a resume fails in turn.
#[tokio::test(start_paused = true)]
async fn a_resume_that_fails_anywhere_loses_no_step() {
    for fate in [Fate::Fail, Fate::LoseReply, Fate::Repeat, Fate::FailThenArrive(seconds(5))] {
        let mut calls_made = usize::MAX;
        for unlucky in 0..10 {
            let network = Faulty::new(MemoryStore::new());
            let shop = Shop::on(network.clone());
            shop.fail_after("a b c").await;
            network.take_calls();
            let mut calls = 0..;
            network.decide(move |_| if calls.next() == Some(unlucky) { fate } else { Fate::Pass });
            shop.run(async |op| shop.steps(&op, "a b c").await.and(Err("no"))).await.ok();
            calls_made = network.take_calls().len();
            network.all(Fate::Pass);
            sleep(seconds(120)).await;
            assert_eq!(shop.finish("a b c").await.unwrap(), [1, 2, 3], "{unlucky} {fate:?}");
        }
        assert!(calls_made < 10, "a resume has calls that were not tried");
    }
}

#[tokio::test(start_paused = true)]
async fn a_resume_whose_lease_ends_while_it_reads_its_steps_does_not_start() {
    let store = MemoryStore::new();
    let network = Faulty::new(store.clone());
    let slow = &Shop::with(network.clone(), |builder| builder.lock_ttl(seconds(2)));
    let other = slow.beside(store);
    other.fail_after("a").await;
    network.decide(|call| match call {
        Call::ReadSteps => Fate::AnswerLate(seconds(20)),
        Call::Renew => Fate::Fail,
        _ => Fate::Pass,
    });
    let overtake = async {
        sleep(seconds(10)).await;
        other.finish("a").await.unwrap();
        network.all(Fate::Pass);
    };
    let (late, ()) = tokio::join!(slow.run(async |_| Err("it ran")), overtake);
    assert_eq!(code(late), "in_progress");
}

#[tokio::test(start_paused = true)]
async fn a_store_without_the_calls_for_steps_refuses_one_before_its_work() {
    let shop = Shop::on(RequiredOnly(MemoryStore::new()));
    assert_misuse(shop.finish("a").await, "`append_step`");
    assert_eq!((shop.look().await, shop.effects()), (None, String::new()));
    assert_eq!(shop.run(async |_| Ok(vec![7])).await.unwrap(), [7]);
}

#[tokio::test(start_paused = true)]
async fn a_step_whose_write_is_stuck_delays_no_other_key() {
    let network = Faulty::new(MemoryStore::new());
    let shop = Shop::on(network.clone());
    network.next(Call::AppendStep, Fate::Hang);
    let other = async {
        sleep(seconds(1)).await;
        let job = shop.idem.job("buy");
        job.run("other", &1, async |op| shop.steps(&op, "x y z").await).await.unwrap()
    };
    tokio::select! {
        stuck = shop.finish("a b") => panic!("{stuck:?}"),
        other = other => assert_eq!(other.value, [2, 3, 4]),
    }
}
