//! Logs and metrics. Time is paused.

use idem_runtime::{Idempotency, IdempotencyLayer, MemoryStore};
use idem_tests::{
    logs::Logs,
    post,
    rig::{Door, Rig},
    seconds,
    stores::{Fate, Faulty},
};
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::time::sleep;

/// Takes requests that are full of secrets through every outcome. `midway` sees an unwritten record.
async fn exercise(midway: impl FnOnce()) {
    let request = |key: &str| {
        let body = r#"{"amount":1,"currency":"hush-body"}"#;
        post("/hush-path?hush-query")
            .key(format!("hush-{key}"))
            .header("authorization", "Bearer hush")
            .header("cookie", "hush")
            .json(body)
    };
    let store = MemoryStore::new();
    let network = Faulty::new(store.clone());
    let (rig, other) = (
        Rig::new(Door::Attribute, Idempotency::builder(network.clone())),
        Rig::new(Door::Attribute, Idempotency::builder(store)),
    );
    let requests = [
        request("a"),
        request("a"),
        request("a").with_other_amount(),
        request("b").acting("status=500"),
        request("c").json(r#"{"amount":"hush"}"#),
        request("d").key("\"hush"),
        request("e").without("idempotency-key"),
    ];
    for request in &requests {
        rig.send(request).await;
    }
    tokio::spawn(rig.send(&request("f").acting("panic"))).await.unwrap_err();
    rig.idem
        .job("mail")
        .run("hush", "hush", async |_| Ok::<_, ()>("hush".to_owned()))
        .await
        .unwrap();

    let running = rig.held(&request("g"), "").await;
    rig.send(&request("g")).await;
    network.all(Fate::Fail);
    rig.send(&request("h")).await;
    rig.probe.let_go();
    running.await.unwrap();
    sleep(seconds(61)).await;
    other.send(&request("g")).await;
    midway();
    network.all(Fate::Pass);
    rig.idem.drain().await;
}

const OUTCOMES: [(&str, u8); 9] = [
    ("executed", 3),
    ("replayed", 1),
    ("key_reused", 1),
    ("failed", 1),
    ("rejected", 1),
    ("key_invalid", 1),
    ("panicked", 1),
    ("in_progress", 1),
    ("store_unavailable", 1),
];

#[tokio::test(start_paused = true)]
async fn each_keyed_request_is_logged_without_its_secrets() {
    let logs = Logs::capture();
    exercise(|| ()).await;
    let text = logs.text();
    let ours: Vec<_> = text.lines().filter(|line| line.contains("idem_runtime")).collect();
    assert!(ours.iter().all(|line| !line.contains("hush")), "{text}");
    assert!(!text.contains(&idem_runtime::Scope::principal("Bearer hush").to_string()));
    for (outcome, count) in OUTCOMES {
        let is_it = |line: &&&str| {
            line.contains("route=\"/{*path}\"") && line.contains(&format!("outcome=\"{outcome}\""))
        };
        assert_eq!(ours.iter().filter(is_it).count(), usize::from(count), "{outcome} in {text}");
    }
    assert!(
        ["taking over", "the lease was lost", "connection reset"]
            .iter()
            .all(|event| text.contains(event)),
        "{text}"
    );
}

#[tokio::test(start_paused = true)]
async fn metrics_count_what_happened_under_bounded_labels() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let (page, _guard) = (recorder.handle(), metrics::set_default_local_recorder(&recorder));
    exercise(|| assert!(page.render().contains("idem_records_unwritten 1\n"))).await;

    let page = page.render();
    let by_outcome = OUTCOMES.into_iter().chain([("unkeyed", 1)]);
    let by_outcome = by_outcome.map(|(outcome, count)| {
        format!("idem_requests_total{{route=\"/{{*path}}\",outcome=\"{outcome}\"}} {count}\n")
    });
    let others = [
        "idem_requests_total{route=\"mail\",outcome=\"executed\"} 1\n",
        "idem_takeovers_total 1\n",
        "idem_leases_lost_total 1\n",
        "idem_records_unwritten 0\n",
        "idem_store_errors_total{call=\"claim\"} 1\n",
        "idem_store_call_seconds_count{call=\"take_over\"} 1\n",
    ];
    for line in by_outcome.chain(others.map(str::to_owned)) {
        assert!(page.contains(&line), "{line} is not in {page}");
    }
    assert!(!page.contains("hush"));
}

#[tokio::test]
async fn a_lease_longer_than_the_ttl_is_warned_of_once_at_every_door() {
    let logs = Logs::capture();
    let warnings = || logs.text().matches("`lock_ttl` is longer than `ttl`").count();
    let builder = || Idempotency::builder(MemoryStore::new()).ttl(seconds(10));
    let idem = builder().lock_ttl(seconds(10)).build();
    assert_eq!(warnings(), 0);
    builder().lock_ttl(seconds(11)).build();
    assert_eq!(warnings(), 1);
    drop(Rig::routes().layer(IdempotencyLayer::shared(idem.clone()).ttl(seconds(9))));
    assert_eq!(warnings(), 2);
    for key in ["a", "b"] {
        idem.job("a").lock_ttl(seconds(12)).run(key, &(), async |_| Ok::<_, ()>(())).await.unwrap();
    }
    assert_eq!(warnings(), 3);
}
