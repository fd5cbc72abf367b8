//! The wire presets.

use idem_runtime::{Idempotency, MemoryStore};
use idem_tests::{
    Reply, post,
    rig::{Door, Rig, order},
    stores::{Fate, Faulty},
};

const DOCUMENTATION: &str = "https://example.com/idempotency";

#[tokio::test]
async fn ietf_has_the_drafts_statuses_and_links() {
    let rig = Rig::with(|builder| builder.ietf(DOCUMENTATION).required(true));
    let _running = rig.held(&order("\"k\""), "").await;
    let errors = [
        (order("k").without("idempotency-key"), 400, "key_missing"),
        (order("k").with_other_amount(), 422, "key_reused"),
        (order("k"), 409, "in_progress"),
    ];
    for (request, status, code) in errors {
        let reply = rig.send(&request).await;
        let problem = reply.assert_error(status, code).json();
        assert_eq!((&problem["type"], &problem["status"]), (&DOCUMENTATION.into(), &status.into()));
        assert_eq!(
            reply.header("link").unwrap(),
            format!("<{DOCUMENTATION}>; rel=\"describedby\"")
        );
    }
}

#[tokio::test]
async fn ietf_replays_errors_unless_told_which_statuses_are_results() {
    let rig = Rig::with(|builder| builder.ietf(DOCUMENTATION));
    let failed = rig.send(&order("k").acting("status=500")).await;
    rig.send(&order("k")).await.assert_replays(failed.assert_ran(500));
    rig.send(&order("freed").acting("status=429,failure")).await.assert_ran(429);
    rig.send(&order("freed")).await.assert_ran(201);

    let rig =
        Rig::with(|builder| builder.ietf(DOCUMENTATION).store_status(|status| status.is_success()));
    rig.send(&order("k").acting("status=500")).await.assert_ran(500);
    rig.send(&order("k")).await.assert_ran(201);
}

fn summary(reply: &Reply) -> String {
    let error = &reply.json()["error"];
    assert!(error["message"].is_string());
    let (kind, code) = (error["type"].as_str().unwrap(), error["code"].as_str().unwrap());
    format!(
        "{} {kind} {code} retry={}",
        reply.status.as_u16(),
        reply.header("stripe-should-retry").unwrap()
    )
}

#[tokio::test]
async fn stripe_has_its_error_object_statuses_and_headers() {
    let network = Faulty::new(MemoryStore::new());
    let rig = Rig::new(Door::Attribute, Idempotency::builder(network.clone()).stripe());
    let running = rig.held(&order("k"), "status=402,result").await;
    assert_eq!(
        summary(&rig.send(&order("k")).await),
        "409 idempotency_error idempotency_key_in_use retry=true"
    );
    rig.probe.let_go();
    running.await.unwrap();

    let replay = rig.send(&order("k")).await;
    assert_eq!(
        (replay.header("idempotent-replayed"), replay.header("stripe-should-retry")),
        (Some("true"), Some("false"))
    );
    let elsewhere = post("/refunds").key("k").json(r#"{"amount":100,"currency":"eur"}"#);
    assert_eq!(
        summary(&rig.send(&elsewhere).await),
        "400 idempotency_error key_reused retry=false"
    );
    assert_eq!(
        summary(&rig.send(&order("")).await),
        "400 idempotency_error key_invalid retry=false"
    );
    assert_eq!(
        summary(&rig.send(&order("k").without("authorization")).await),
        "500 api_error scope_unknown retry=false"
    );
    network.all(Fate::Fail);
    assert_eq!(summary(&rig.send(&order("k")).await), "503 api_error store_unavailable retry=true");
}

#[tokio::test]
async fn stripe_replays_a_failure_unless_told_not_to() {
    let builder = || Idempotency::builder(MemoryStore::new());
    let failing = order("k").acting("status=500");
    let builders = [
        (builder().stripe(), 1),
        (builder().stripe().replay_failures(false), 2),
        (builder().replay_failures(false).stripe(), 2),
        (builder().stripe().store_status(|status| status == 201), 1),
    ];
    for (builder, runs) in builders {
        let rig = Rig::new(Door::Attribute, builder);
        rig.send(&failing).await.assert_ran(500);
        let retry = rig.send(&failing).await;
        assert_eq!((retry.status.as_u16(), rig.probe.runs()), (500, runs));
        assert_eq!(retry.header("stripe-should-retry"), (runs == 1).then_some("false"));
    }
}

#[tokio::test]
async fn ietf_can_be_told_not_to_replay_failures() {
    let rig = Rig::with(|builder| builder.replay_failures(false).ietf(DOCUMENTATION));
    rig.send(&order("k").acting("status=500")).await.assert_ran(500);
    rig.send(&order("k")).await.assert_ran(201);
}
