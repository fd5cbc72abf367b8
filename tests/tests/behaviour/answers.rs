//! The answer to each thing that a claim can find, on every store and through both HTTP doors.

use axum::http::Method;
use futures_util::future::join_all;
use idem_runtime::{Builder, Idempotency, RecordId, RunState, Scope};
use idem_tests::{
    Reply,
    client::{Outgoing, serve},
    eventually, millis,
    rig::{Door, Rig, order},
    seconds,
    stores::{Backend, Call, Fate, Faulty},
};
use tokio::{task::JoinHandle, time::sleep};

struct Setup(Door, Backend);

impl Setup {
    /// One more instance of the service.
    fn instance(&self, configure: impl FnOnce(Builder) -> Builder) -> Rig {
        Rig::new(self.0, configure(Idempotency::builder(self.1.store.clone())))
    }

    fn plain(&self) -> Rig {
        self.instance(|builder| builder)
    }

    fn watched(&self, configure: impl FnOnce(Builder) -> Builder) -> (Rig, Faulty) {
        let network = Faulty::new(self.1.store.clone());
        (Rig::new(self.0, configure(Idempotency::builder(network.clone()))), network)
    }

    /// Starts the request on an instance that then loses the store, and lets its lease run out.
    async fn cut_off(&self, request: &Outgoing, then: &str) -> (Rig, Faulty, JoinHandle<Reply>) {
        let (rig, network) = self.watched(|builder| builder.lock_ttl(seconds(1)));
        let running = rig.held(request, then).await;
        network.all(Fate::Fail);
        let observer = self.plain();
        let has_crashed = async || {
            observer
                .idem
                .lookup(&id("k"))
                .await
                .unwrap()
                .filter(|record| record.state == RunState::Unfinished)
        };
        eventually("the lease ends", has_crashed).await;
        (rig, network, running)
    }
}

fn id(key: &str) -> RecordId {
    RecordId::route(Scope::principal("Bearer first"), Method::POST, "/orders", key)
}

async fn a_retry_is_replayed_exactly(setup: Setup) {
    let first = setup.plain().send(&order("k").acting("headers")).await;
    first.assert_ran(201);
    let (other, network) = setup.watched(|builder| builder);
    let mut replay = other.send(&order("k")).await;
    replay.assert_replays(&first);
    assert_eq!(network.take_calls(), [Call::Claim]);

    let mut expected = first.headers;
    for unstored in ["set-cookie", "date", "connection", "x-hop", "keep-alive"] {
        expected.remove(unstored).unwrap();
    }
    replay.headers.remove("idempotent-replay");
    assert_eq!(replay.headers, expected);
    assert_eq!(other.probe.runs(), 0);
}

async fn a_request_without_a_key_leaves_the_store_alone(setup: Setup) {
    let (rig, network) = setup.watched(|builder| builder);
    let request = order("k").without("idempotency-key");
    let (first, second) = (rig.send(&request).await, rig.send(&request).await);
    assert_eq!(second.assert_ran(201).json()["run"], 2);
    assert!(second.json()["key"].is_null());
    assert_ne!(first.json()["charge"], second.json()["charge"]);
    assert_eq!(network.take_calls(), []);
}

async fn concurrent_duplicates_run_once(setup: Setup) {
    let rig = setup.plain();
    let server = serve(rig.app.clone()).await;
    let mut requests: tokio::task::JoinSet<_> =
        (0..64).map(|_| order("k").acting("hold").send_to(server)).collect();
    for _ in 0..63 {
        let refused = requests.join_next().await.unwrap().unwrap();
        assert_eq!(refused.assert_error(409, "in_progress").header("retry-after"), Some("1"));
    }
    rig.probe.let_go();
    let winner = requests.join_next().await.unwrap().unwrap();
    order("k").send_to(server).await.assert_replays(winner.assert_ran(201));
    assert_eq!(rig.probe.runs(), 1);
}

async fn a_client_that_hangs_up_gets_the_replay(setup: Setup) {
    let rig = setup.plain();
    let server = serve(rig.app.clone()).await;
    rig.probe.started(order("k").acting("hold").send_to(server)).await.abort();
    sleep(millis(200)).await;
    order("k").send_to(server).await.assert_error(409, "in_progress");
    rig.probe.let_go();
    rig.idem.drain().await;
    let replay = order("k").send_to(server).await;
    assert!(replay.is_replay() && replay.json()["run"] == 1, "{replay:?}");
}

async fn another_request_is_refused_and_the_record_survives(setup: Setup) {
    let rig = setup.plain();
    let (server, other) = (serve(rig.app.clone()).await, order("k").with_other_amount());
    let running = rig.held(&order("k"), "").await;
    other.send_to(server).await.assert_error(422, "key_reused");
    rig.probe.let_go();
    let first = running.await.unwrap();
    other.send_to(server).await.assert_error(422, "key_reused");
    let respelled = order("k").json(r#"{ "currency": "\u0065ur", "amount": 100 }"#);
    respelled.send_to(server).await.assert_replays(&first);
}

async fn two_callers_never_share_a_key(setup: Setup) {
    let server = serve(setup.plain().app).await;
    let callers =
        ["Bearer first", "Bearer second"].map(|token| order("k").header("authorization", token));
    let firsts = join_all(callers.iter().map(|caller| caller.send_to(server))).await;
    assert_ne!(firsts[0].assert_ran(201).body, firsts[1].assert_ran(201).body);
    for (caller, first) in callers.iter().zip(&firsts) {
        caller.send_to(server).await.assert_replays(first);
    }
}

async fn a_failure_is_retried(setup: Setup) {
    let server = serve(setup.plain().app).await;
    let failed = order("k").acting("status=500").send_to(server).await;
    let retried = order("k").send_to(server).await;
    assert_eq!(failed.assert_ran(500).json()["charge"], retried.assert_ran(201).json()["charge"]);
    assert_eq!(retried.json()["takeover"], false);
    order("k").send_to(server).await.assert_replays(&retried);
}

async fn a_panic_frees_the_key_and_still_panics(setup: Setup) {
    let rig = setup.plain();
    let panic = tokio::spawn(rig.send(&order("k").acting("panic"))).await.unwrap_err().into_panic();
    assert_eq!(panic.downcast_ref(), Some(&"the handler was told to panic"));
    rig.send(&order("k")).await.assert_ran(201);
}

async fn at_most_once_spends_the_key(setup: Setup) {
    let rig = setup.instance(|builder| builder.release_on_error(false));
    rig.send(&order("failed").acting("status=502")).await.assert_ran(502);
    rig.send(&order("failed")).await.assert_spent("failed", Some(502));
    rig.send(&order("failed").with_other_amount()).await.assert_error(422, "key_reused");
    tokio::spawn(rig.send(&order("panicked").acting("panic"))).await.unwrap_err();
    rig.send(&order("panicked")).await.assert_spent("panicked", None);

    let (old, network, running) = setup.cut_off(&order("k"), "").await;
    rig.send(&order("k")).await.assert_spent("crashed", None);
    network.all(Fate::Pass);
    old.probe.let_go();
    let late = running.await.unwrap();
    rig.send(&order("k")).await.assert_replays(&late);
    assert_eq!(rig.probe.runs(), 2);
}

async fn a_record_past_its_ttl_runs_again(setup: Setup) {
    let rig = setup.instance(|builder| builder.ttl(millis(100)));
    rig.send(&order("k")).await.assert_ran(201);
    sleep(millis(300)).await;
    rig.send(&order("k").with_other_amount()).await.assert_ran(201);
}

async fn a_live_holder_keeps_its_lease(setup: Setup) {
    let rig = setup.instance(|builder| builder.lock_ttl(seconds(1)));
    let running = rig.held(&order("k"), "").await;
    sleep(millis(2200)).await;
    setup.plain().send(&order("k")).await.assert_error(409, "in_progress");
    rig.probe.let_go();
    let first = running.await.unwrap();
    rig.send(&order("k")).await.assert_replays(&first);
}

async fn a_dead_holder_is_taken_over_and_fenced_out(setup: Setup) {
    let (old, network, running) = setup.cut_off(&order("k"), "").await;
    let new = setup.plain();
    new.send(&order("k").with_other_amount()).await.assert_error(422, "key_reused");
    let takeover = new.send(&order("k").json(r#"{"currency":"eur","amount":100}"#)).await;
    assert_eq!(takeover.assert_ran(201).json()["takeover"], true);

    network.all(Fate::Pass);
    old.probe.let_go();
    let late = running.await.unwrap();
    assert_eq!(late.assert_ran(201).json()["charge"], takeover.json()["charge"]);
    old.idem.drain().await;
    old.send(&order("k")).await.assert_replays(&takeover);
}

async fn a_failed_takeover_does_not_forget_the_crash(setup: Setup) {
    let _crashed = setup.cut_off(&order("k"), "").await;
    let new = setup.plain();
    new.send(&order("k").acting("status=500")).await.assert_ran(500);
    assert_eq!(new.send(&order("k")).await.assert_ran(201).json()["takeover"], true);
}

async fn max_run_counts_as_a_crash(setup: Setup) {
    let rig = setup.instance(|builder| builder.max_run(millis(300)));
    rig.send(&order("k").acting("hold")).await.assert_error(503, "timed_out");
    rig.send(&order("k").with_other_amount()).await.assert_error(422, "key_reused");
    assert_eq!(setup.plain().send(&order("k")).await.assert_ran(201).json()["takeover"], true);

    let rig = setup.instance(|builder| builder.max_run(millis(300)).release_on_error(false));
    rig.send(&order("once").acting("hold")).await.assert_error(503, "timed_out");
    rig.send(&order("once")).await.assert_spent("timed_out", None);
}

async fn waiters_on_another_instance_get_the_result(setup: Setup) {
    let (holder, waiting) = (setup.plain(), setup.instance(|builder| builder.wait(seconds(60))));
    let running = holder.held(&order("k"), "").await;
    let waiters = tokio::spawn(join_all((0..20).map(|_| waiting.send(&order("k")))));
    sleep(millis(200)).await;
    holder.probe.let_go();
    let first = running.await.unwrap();
    waiters.await.unwrap().iter().for_each(|waiter| waiter.assert_replays(&first));
}

async fn one_waiter_runs_if_the_holder_fails(setup: Setup) {
    let (holder, waiting) = (setup.plain(), setup.instance(|builder| builder.wait(seconds(60))));
    let _running = holder.held(&order("k"), "status=500").await;
    let waiters = tokio::spawn(join_all((0..20).map(|_| waiting.send(&order("k")))));
    sleep(millis(200)).await;
    holder.probe.let_go();
    let (replays, ran): (Vec<_>, Vec<_>) =
        waiters.await.unwrap().into_iter().partition(Reply::is_replay);
    assert_eq!((ran.len(), waiting.probe.runs()), (1, 1));
    replays.iter().for_each(|replay| replay.assert_replays(ran[0].assert_ran(201)));
}

async fn a_stream_is_recorded(setup: Setup) {
    let rig = setup.plain();
    let first = rig.send(&order("k").acting("stream=ab#c")).await;
    assert_eq!(first.assert_ran(201).body.len(), 3 + (600 << 10));
    rig.send(&order("k")).await.assert_replays(&first);
}

async fn a_response_past_the_limit_is_delivered_and_spends_the_key(setup: Setup) {
    let rig = setup.plain();
    let at_the_limit = rig.send(&order("fits").acting("size=1048576")).await;
    rig.send(&order("fits")).await.assert_replays(&at_the_limit);
    assert_eq!(
        rig.send(&order("k").acting("size=1048577")).await.assert_ran(201).body.len(),
        1_048_577
    );
    rig.send(&order("k")).await.assert_spent("too_large", Some(201));
}

async fn an_operator_can_look_up_and_forget(setup: Setup) {
    let rig = setup.instance(|builder| builder.release_on_error(false));
    let look = async || {
        rig.idem.lookup(&id("k")).await.unwrap().map(|record| (record.state, record.status))
    };
    assert_eq!((look().await, rig.idem.forget(&id("k")).await.unwrap()), (None, false));

    let running = rig.held(&order("k"), "status=500").await;
    assert_eq!(look().await, Some((RunState::Running, None)));
    assert!(matches!(rig.idem.forget(&id("k")).await, Err(idem_runtime::OperatorError::Running)));
    sleep(millis(50)).await;
    rig.probe.let_go();
    running.await.unwrap();
    assert_eq!(look().await, Some((RunState::Spent, Some(500))));
    assert!(
        (millis(49)..seconds(600)).contains(&rig.idem.lookup(&id("k")).await.unwrap().unwrap().age)
    );

    assert!(rig.idem.forget(&id("k")).await.unwrap());
    rig.send(&order("k")).await.assert_ran(201);
    assert_eq!(look().await, Some((RunState::Completed, Some(201))));
}

macro_rules! suites {
    ($($suite:ident $attributes:tt: $door:ident, $backend:expr;)*) => {$(
        mod $suite {
            use super::{Backend, Door, Setup};

            idem_tests::each_test!($attributes Setup(Door::$door, $backend) =>
                a_retry_is_replayed_exactly,
                a_request_without_a_key_leaves_the_store_alone,
                concurrent_duplicates_run_once,
                a_client_that_hangs_up_gets_the_replay,
                another_request_is_refused_and_the_record_survives,
                two_callers_never_share_a_key,
                a_failure_is_retried,
                a_panic_frees_the_key_and_still_panics,
                at_most_once_spends_the_key,
                a_record_past_its_ttl_runs_again,
                a_live_holder_keeps_its_lease,
                a_dead_holder_is_taken_over_and_fenced_out,
                a_failed_takeover_does_not_forget_the_crash,
                max_run_counts_as_a_crash,
                waiters_on_another_instance_get_the_result,
                one_waiter_runs_if_the_holder_fails,
                a_stream_is_recorded,
                a_response_past_the_limit_is_delivered_and_spends_the_key,
                an_operator_can_look_up_and_forget,
            );
        }
    )*};
}

suites! {
    memory []: Attribute, Backend::memory();
    memory_through_the_layer []: Layer, Backend::memory();
    cache_lock []: Attribute, Backend::cache_lock();
    sqlite []: Attribute, Backend::sqlite().await;
    redis [ignore = "needs redis-server"]: Attribute, Backend::redis().await;
    postgres [ignore = "needs postgresql"]: Attribute, Backend::postgres().await;
}
