//! A store that fails, hangs or loses replies, and requests that are dropped. Time is paused.

use std::sync::{Arc, Mutex};

use axum::{body::Bytes, http::StatusCode, routing};
use idem_runtime::{Builder, Idempotency, idempotent};
use idem_tests::{
    millis, post,
    rig::{Door, Rig, order},
    seconds,
    stores::{Call, Fate, Faulty, ModelStore},
};
use tokio::time::{Instant, sleep, timeout};
use tower_http::timeout::TimeoutLayer;

use crate::wired;

fn rig_with(configure: impl FnOnce(Builder) -> Builder) -> (Rig, Faulty, ModelStore) {
    let store = ModelStore::default();
    let network = Faulty::new(store.clone());
    (Rig::new(Door::Attribute, configure(Idempotency::builder(network.clone()))), network, store)
}

fn rig() -> (Rig, Faulty, ModelStore) {
    rig_with(|builder| builder)
}

#[tokio::test(start_paused = true)]
async fn a_claim_that_fails_or_hangs_runs_nothing() {
    let quick = rig_with(|builder| builder.store_timeout(seconds(2)));
    for ((rig, network, _), fate, wait) in
        [(rig(), Fate::Fail, 0), (rig(), Fate::Hang, 5), (quick, Fate::Hang, 2)]
    {
        network.all(fate);
        let started = Instant::now();
        let refused = rig.send(&order("k")).await;
        assert_eq!(refused.assert_error(503, "store_unavailable").header("retry-after"), Some("1"));
        assert_eq!((started.elapsed(), rig.probe.runs()), (seconds(wait), 0));
    }
}

#[tokio::test(start_paused = true)]
async fn an_abandoned_claim_does_not_block_or_spend_its_key() {
    let fates = [
        Fate::LoseReply,
        Fate::FailThenArrive(millis(500)),
        Fate::ArriveLate(seconds(6)),
        Fate::AnswerLate(seconds(600)),
    ];
    for fate in fates {
        let (rig, network, _) = rig_with(|builder| builder.release_on_error(false));
        network.next(Call::Claim, fate);
        rig.send(&order("k")).await.assert_error(503, "store_unavailable");
        sleep(seconds(2)).await;
        rig.send(&order("k")).await.assert_ran(201);
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_is_dropped_during_its_claim_frees_the_key() {
    for fate in [Fate::ArriveLate(millis(200)), Fate::AnswerLate(millis(200))] {
        let (rig, network, store) = rig();
        network.next(Call::Claim, fate);
        timeout(millis(100), rig.send(&order("k"))).await.unwrap_err();
        rig.idem.drain().await;
        sleep(millis(200)).await;
        assert_eq!((store.contents(), rig.probe.runs()), (vec![], 0));
    }
}

#[tokio::test(start_paused = true)]
async fn calls_that_arrive_twice_do_no_harm() {
    let (rig, network, _) = rig_with(|builder| builder.max_run(seconds(1)));
    network.all(Fate::Repeat);
    rig.send(&order("k").acting("hold")).await.assert_error(503, "timed_out");
    let takeover = rig.send(&order("k")).await;
    assert_eq!(takeover.assert_ran(201).json()["takeover"], true);
    rig.send(&order("k")).await.assert_replays(&takeover);
}

#[tokio::test(start_paused = true)]
async fn a_claim_that_answers_after_its_takeover_does_not_run() {
    let (rig, network, _) = rig_with(|builder| builder.lock_ttl(seconds(1)));
    network.next(Call::Claim, Fate::AnswerLate(seconds(3)));
    let slow = tokio::spawn(rig.send(&order("k")));
    sleep(seconds(2)).await;
    rig.send(&order("k")).await.assert_ran(201);
    slow.await.unwrap().assert_error(409, "in_progress");
    assert_eq!(rig.probe.runs(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_result_is_sent_and_then_recorded_once_the_store_is_back() {
    let (rig, network, _) = rig();
    let running = rig.held(&order("k"), "").await;
    let tries = Arc::new(Mutex::new(Vec::new()));
    let noted = Arc::clone(&tries);
    network.decide(move |call| {
        noted.lock().unwrap().extend((call == Call::Complete).then(Instant::now));
        Fate::Fail
    });
    rig.probe.let_go();
    let first = running.await.unwrap();

    timeout(seconds(300), rig.idem.drain()).await.unwrap_err();
    let longest_pause = tries.lock().unwrap().windows(2).map(|pair| pair[1] - pair[0]).max();
    assert_eq!(longest_pause, Some(seconds(2)));
    network.all(Fate::Pass);
    timeout(seconds(2), rig.idem.drain()).await.unwrap();
    rig.send(&order("k")).await.assert_replays(first.assert_ran(201));
}

#[tokio::test(start_paused = true)]
async fn an_unwritten_result_keeps_its_lease() {
    let (rig, network, _) = rig();
    network.decide(|call| if call == Call::Complete { Fate::Hang } else { Fate::Pass });
    rig.send(&order("k")).await.assert_ran(201);
    sleep(seconds(600)).await;
    rig.send(&order("k")).await.assert_error(409, "in_progress");
}

#[tokio::test(start_paused = true)]
async fn a_result_is_recorded_even_if_the_store_has_lost_its_claim() {
    for rest_of_the_run in [0, 200] {
        let (rig, _, store) = rig();
        let running = rig.held(&order("k"), "").await;
        store.lose_everything();
        sleep(seconds(rest_of_the_run)).await;
        rig.probe.let_go();
        let first = running.await.unwrap();
        rig.send(&order("k")).await.assert_replays(&first);
    }
}

#[tokio::test(start_paused = true)]
async fn a_record_that_went_while_its_lease_had_lapsed_stays_gone() {
    let (rig, network, store) = rig();
    let running = rig.held(&order("k"), "").await;
    network.all(Fate::Fail);
    sleep(seconds(61)).await;
    // To its holder, this looks like an erasure.
    store.lose_everything();
    network.all(Fate::Pass);
    rig.probe.let_go();
    running.await.unwrap().assert_ran(201);
    rig.idem.drain().await;
    assert_eq!(store.contents(), []);
}

#[tokio::test(start_paused = true)]
async fn a_release_that_fails_is_tried_again() {
    let (rig, network, _) = rig();
    network.next(Call::Release, Fate::Fail);
    rig.send(&order("k").acting("status=500")).await.assert_ran(500);
    rig.idem.drain().await;
    rig.send(&order("k")).await.assert_ran(201);
}

#[tokio::test(start_paused = true)]
async fn a_lease_outlasts_two_lost_renewals() {
    let (rig, network, _) = rig();
    let mut renewals = 0;
    network.decide(move |call| {
        renewals += u32::from(call == Call::Renew);
        if call == Call::Renew && renewals % 3 != 0 { Fate::Hang } else { Fate::Pass }
    });
    let _running = rig.held(&order("k"), "").await;
    for _ in 0..800 {
        sleep(seconds(1)).await;
        rig.send(&order("k")).await.assert_error(409, "in_progress");
    }
}

#[tokio::test(start_paused = true)]
async fn a_handler_outlives_a_timeout_layer_and_drain_waits_for_it() {
    let (rig, _, _) = rig();
    let impatient = rig
        .app
        .clone()
        .layer(TimeoutLayer::with_status_code(StatusCode::REQUEST_TIMEOUT, seconds(1)));
    order("k").acting("hold").send(&impatient).await.assert_ran(408);
    timeout(seconds(300), rig.idem.drain()).await.unwrap_err();
    rig.send(&order("k")).await.assert_error(409, "in_progress");
    rig.probe.let_go();
    rig.idem.drain().await;
    assert!(rig.send(&order("k")).await.is_replay());
}

#[tokio::test(start_paused = true)]
async fn a_panic_after_the_request_was_dropped_spends_the_key() {
    let (rig, _, _) = rig();
    let running = rig.held(&order("k"), "panic").await;
    running.abort();
    running.await.unwrap_err();
    rig.probe.let_go();
    rig.idem.drain().await;
    rig.send(&order("k")).await.assert_spent("panicked", None);
}

#[tokio::test(start_paused = true)]
async fn a_crashed_record_that_can_have_no_steps_is_kept_until_its_ttl_after_its_lease() {
    #[idempotent]
    async fn slow(seconds_to_take: String) {
        sleep(seconds(seconds_to_take.parse().unwrap())).await;
    }
    let instance = |store| {
        let idem = Idempotency::builder(store).lock_ttl(seconds(10)).ttl(seconds(100));
        wired(idem.build(), routing::post(slow)).0
    };
    let request = |body| post("/a").key("k").body("text/plain", body);
    let store = ModelStore::default();
    let network = Faulty::new(store.clone());
    let _running = tokio::spawn(request("1000").send(&instance(network.clone())));
    sleep(millis(1)).await;
    network.all(Fate::Fail);
    let other = instance(Faulty::new(store));
    sleep(seconds(109)).await;
    request("0").send(&other).await.assert_error(422, "key_reused");
    sleep(seconds(1)).await;
    request("0").send(&other).await.assert_ran(200);
}

#[tokio::test]
async fn a_damaged_record_is_never_a_miss_or_a_panic() {
    let (rig, _, store) = rig();
    rig.send(&order("k").acting("headers")).await;
    let (_, whole) = store.contents().remove(0);
    let later_version: Bytes = [&[2], &whole[1..]].concat().into();
    for damaged in (0..whole.len()).map(|length| whole.slice(..length)).chain([later_version]) {
        store.replace_all_data(&damaged);
        rig.send(&order("k")).await.assert_error(503, "store_unavailable");
    }
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let mut damaged = whole.to_vec();
        damaged[random.usize(..whole.len())] = random.u8(..);
        store.replace_all_data(&damaged.into());
        rig.send(&order("k")).await;
    }
    assert_eq!(rig.probe.runs(), 1);
}

#[test]
fn renewals_go_on_in_a_later_runtime() {
    let runtime = || {
        tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap()
    };
    let (rig, network, _) = rig();
    runtime().block_on(rig.send(&order("early")));
    runtime().block_on(async {
        let _running = rig.held(&order("k"), "").await;
        sleep(seconds(30)).await;
    });
    assert!(network.take_calls().contains(&Call::Renew));
}
