//! Each option of the attribute that is not a closure, and the builder's settings. Time is paused.

use axum::{
    Extension, Json,
    http::{HeaderMap, HeaderName, Method},
    response::Response,
    routing::{MethodRouter, any},
};
use idem_runtime::{Idempotency, MemoryStore, Operation, idempotent};
use idem_tests::{
    millis, post,
    rig::{Door, Order, Probe, Rig, order, scripted},
    seconds,
    stores::{Fate, Faulty, ModelStore},
};
use tokio::time::{Instant, advance, sleep};

use crate::wired;

/// The scripted handler, under these options.
macro_rules! handler {
    ($($option:tt)*) => {{
        #[idempotent($($option)*)]
        async fn handler(probe: Extension<Probe>, operation: Operation, headers: HeaderMap, order: Json<Order>) -> Response {
            scripted(probe, operation, headers, order).await
        }
        any(handler)
    }};
}

fn rig(handler: MethodRouter) -> Rig {
    rig_on(Idempotency::new(MemoryStore::new()), handler)
}

fn rig_on(idem: Idempotency, handler: MethodRouter) -> Rig {
    let (app, probe) = wired(idem.clone(), handler);
    Rig { app, idem, probe }
}

#[tokio::test(start_paused = true)]
async fn ttl_counts_from_completion() {
    let cases = [
        (handler!(), 86_400),
        (handler!(ttl = "1h30m"), 5400),
        (handler!(ttl = "2d 500ms 500ms"), 172_801),
    ];
    for (handler, ttl) in cases {
        let rig = rig(handler);
        let running = rig.held(&order("k"), "").await;
        sleep(seconds(600)).await;
        rig.probe.let_go();
        let first = running.await.unwrap();
        advance(seconds(ttl) - millis(1)).await;
        rig.send(&order("k")).await.assert_replays(&first);
        advance(millis(1)).await;
        rig.send(&order("k")).await.assert_ran(201);
    }
}

#[tokio::test(start_paused = true)]
async fn lock_ttl_is_how_long_a_dead_holder_blocks() {
    for (handler, lease) in [(handler!(), 60), (handler!(lock_ttl = "5s"), 5)] {
        let store = MemoryStore::new();
        let network = Faulty::new(store.clone());
        let (dead, other) = (
            rig_on(Idempotency::new(network.clone()), handler.clone()),
            rig_on(Idempotency::new(store), handler),
        );
        let claimed = Instant::now();
        let _running = dead.held(&order("k"), "").await;
        network.all(Fate::Fail);
        tokio::time::sleep_until(claimed + seconds(lease) - millis(1)).await;
        other.send(&order("k")).await.assert_error(409, "in_progress");
        advance(millis(1)).await;
        other.send(&order("k")).await.assert_ran(201);
    }
}

#[tokio::test(start_paused = true)]
async fn max_run_drops_only_keyed_handlers() {
    for (handler, limit) in [(handler!(), 900), (handler!(max_run = "2m"), 120)] {
        let rig = rig(handler);
        let unkeyed = rig.held(&order("k").without("idempotency-key"), "").await;
        let started = Instant::now();
        let stopped = rig.send(&order("k").acting("hold")).await;
        assert_eq!(stopped.assert_error(503, "timed_out").header("retry-after"), None);
        assert_eq!(started.elapsed(), seconds(limit));
        rig.probe.let_go();
        unkeyed.await.unwrap().assert_ran(201);
    }
}

#[tokio::test(start_paused = true)]
async fn wait_ends_in_a_conflict() {
    for (handler, patience) in [(handler!(), 0), (handler!(wait = "10s"), 10)] {
        let rig = rig(handler);
        let _running = rig.held(&order("k"), "").await;
        let started = Instant::now();
        rig.send(&order("k").with_other_amount()).await.assert_error(422, "key_reused");
        rig.send(&order("k")).await.assert_error(409, "in_progress");
        assert_eq!(started.elapsed(), seconds(patience));
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_hears_at_once_of_a_result_in_its_own_process() {
    let rig = rig(handler!(wait = "1m"));
    let running = rig.held(&order("k"), "").await;
    let waiter = tokio::spawn(rig.send(&order("k")));
    sleep(millis(10_050)).await;
    let finished = Instant::now();
    rig.probe.let_go();
    waiter.await.unwrap().assert_replays(&running.await.unwrap());
    assert_eq!(finished.elapsed(), millis(0));
}

#[tokio::test(start_paused = true)]
async fn a_thousand_waiters_make_one_poller() {
    let store = MemoryStore::new();
    let network = Faulty::new(store.clone());
    let (holder, waiting) = (
        rig_on(Idempotency::new(store), handler!()),
        rig_on(Idempotency::new(network.clone()), handler!(wait = "1m")),
    );
    let running = holder.held(&order("k"), "").await;
    let waiters: Vec<_> = (0..1000).map(|_| tokio::spawn(waiting.send(&order("k")))).collect();
    sleep(millis(1)).await;
    assert_eq!(network.take_calls().len(), 1000);

    sleep(seconds(10)).await;
    holder.probe.let_go();
    let first = running.await.unwrap();
    for waiter in waiters {
        waiter.await.unwrap().assert_replays(&first);
    }
    let polls = network.take_calls().len();
    assert!((50..60).contains(&polls), "{polls} polls in ten seconds");
}

#[tokio::test]
async fn required_refuses_a_request_without_a_key() {
    let unkeyed = order("k").without("idempotency-key");
    for handler in [handler!(required), handler!(required = true)] {
        let rig = rig(handler);
        rig.send(&unkeyed).await.assert_error(422, "key_missing");
        rig.send(&order("k")).await.assert_ran(201);
        assert_eq!(rig.probe.runs(), 1);
    }
    let strict = Idempotency::builder(MemoryStore::new()).required(true).build();
    rig_on(strict.clone(), handler!()).send(&unkeyed).await.assert_error(422, "key_missing");
    rig_on(strict, handler!(required = false)).send(&unkeyed).await.assert_ran(201);
}

#[tokio::test]
async fn header_names_where_the_key_is() {
    let by_default = Idempotency::builder(MemoryStore::new())
        .header(HeaderName::from_static("x-request-id"))
        .build();
    for rig in [rig(handler!(header = "X-Request-Id")), rig_on(by_default, handler!())] {
        let first = rig.send(&order("one").header("x-request-id", "r")).await;
        rig.send(&order("two").header("x-request-id", "r")).await.assert_replays(&first);
        rig.send(&order("one")).await.assert_ran(201);
    }
}

#[tokio::test]
async fn key_prefix_is_a_namespace() {
    let store = ModelStore::default();
    let idem = Idempotency::new(store.clone());
    let by_default = Idempotency::builder(store.clone()).key_prefix("a-Z_0.9:/").build();
    rig_on(idem.clone(), handler!()).send(&order("k")).await.assert_ran(201);
    rig_on(idem.clone(), handler!(key_prefix = "billing")).send(&order("k")).await.assert_ran(201);
    let first = rig_on(by_default, handler!()).send(&order("k")).await;
    rig_on(idem, handler!(key_prefix = "a-Z_0.9:/")).send(&order("k")).await.assert_replays(&first);

    let mut prefixes: Vec<_> =
        store.contents().into_iter().map(|(key, _)| key[..key.len() - 82].to_owned()).collect();
    prefixes.sort();
    assert_eq!(prefixes, ["a-Z_0.9:/", "billing", "idempotency"]);
}

#[tokio::test]
async fn across_routes_makes_one_key_space() {
    let elsewhere = [
        post("/refunds").key("k").json(r#"{"amount":100,"currency":"eur"}"#),
        order("k").method(Method::PUT),
    ];
    let (apart, together) = (rig(handler!(across_routes = false)), rig(handler!(across_routes)));
    apart.send(&order("k")).await;
    let first = together.send(&order("k")).await;
    for request in &elsewhere {
        apart.send(request).await.assert_ran(201);
        together.send(request).await.assert_error(422, "key_reused");
    }
    together.send(&order("k")).await.assert_replays(&first);
}

#[tokio::test]
async fn store_status_says_which_responses_are_results() {
    let by_default =
        Idempotency::builder(MemoryStore::new()).store_status(|status| status == 404).build();
    let cases = [
        (rig(handler!()), &[200, 204, 303][..]),
        (rig(handler!(store_status = "2xx, 402")), &[200, 204, 402]),
        (rig(handler!(store_status = "200,5XX")), &[200, 500]),
        (rig_on(by_default, handler!()), &[404]),
    ];
    for (rig, results) in cases {
        for status in [200, 204, 303, 402, 404, 500] {
            let request = order(&status.to_string()).acting(&format!("status={status}"));
            rig.send(&request).await.assert_ran(status);
            assert_eq!(
                rig.send(&request).await.is_replay(),
                results.contains(&status),
                "{status} of {results:?}"
            );
        }
    }
}

#[tokio::test]
async fn a_response_part_overrules_store_status() {
    let rig = rig(handler!());
    let declined = rig.send(&order("kept").acting("status=402,result")).await;
    rig.send(&order("kept")).await.assert_replays(declined.assert_ran(402));
    rig.send(&order("freed").acting("failure")).await.assert_ran(201);
    rig.send(&order("freed")).await.assert_ran(201);
}

#[tokio::test]
async fn release_on_error_can_be_turned_off() {
    let rig = rig(handler!(release_on_error = false));
    rig.send(&order("k").acting("status=500")).await.assert_ran(500);
    rig.send(&order("k")).await.assert_spent("failed", Some(500));
}

#[tokio::test]
async fn set_cookie_is_stored_only_on_request() {
    let rig = Rig::with(|builder| builder.store_set_cookie(true));
    rig.send(&order("k").acting("headers")).await;
    assert_eq!(rig.send(&order("k")).await.header("set-cookie"), Some("session=1"));
}

#[tokio::test]
async fn the_response_limit_can_be_set() {
    let rig = Rig::with(|builder| builder.response_limit(10));
    rig.send(&order("k").acting("size=11")).await.assert_ran(201);
    rig.send(&order("k")).await.assert_spent("too_large", Some(201));
}

#[tokio::test(start_paused = true)]
async fn the_cap_counts_detached_handlers_and_spares_replays() {
    let rig = Rig::new(
        Door::Attribute,
        Idempotency::builder(MemoryStore::new()).max_in_flight(1).release_on_error(false),
    );
    let done = rig.send(&order("done")).await;
    rig.held(&order("held"), "").await.abort();

    let refused = rig.send(&order("k")).await;
    assert_eq!(refused.assert_error(503, "overloaded").header("retry-after"), Some("1"));
    rig.send(&order("done")).await.assert_replays(&done);
    rig.send(&order("k").without("idempotency-key")).await.assert_ran(201);
    rig.probe.let_go();
    rig.idem.drain().await;
    rig.send(&order("k")).await.assert_ran(201);
}

#[tokio::test(start_paused = true)]
async fn the_longest_durations_overflow_nothing() {
    let forever = std::time::Duration::MAX;
    let rig = Rig::with(|builder| {
        builder.ttl(forever).lock_ttl(forever).max_run(forever).wait(forever).store_timeout(forever)
    });
    let running = rig.held(&order("k"), "").await;
    let waiter = tokio::spawn(rig.send(&order("k")));
    sleep(seconds(1)).await;
    rig.probe.let_go();
    waiter.await.unwrap().assert_replays(&running.await.unwrap());
}

#[test]
#[should_panic(expected = "`ttl` must be at least a millisecond")]
fn a_zero_duration_is_refused() {
    let _ = Idempotency::builder(MemoryStore::new()).ttl(millis(0));
}

#[test]
#[should_panic(expected = "is not a key prefix")]
fn a_prefix_that_could_mean_something_to_a_store_is_refused() {
    let _ = Idempotency::builder(MemoryStore::new()).key_prefix("a'{b}");
}
