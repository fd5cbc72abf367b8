//! A key's header lines that a proxy has joined with commas.

use axum::{Extension, routing::post as route};
use futures_util::future::join_all;
use idem_runtime::{Idempotency, MemoryStore, Operation, idempotent, store::AnyStore};
use idem_tests::{
    post,
    rig::{Door, Probe, Rig, order},
    stores::{Backend, Fate, Faulty},
};

use crate::wired;

#[tokio::test]
async fn equal_lines_are_one_key_whichever_spelling_comes_first() {
    let longest = "x".repeat(255);
    let spellings = [
        ("k1", "k1, k1"),
        ("k2", "k2,k2"),
        ("k3", "k3 ,\tk3, k3, k3"),
        ("k4", r#""k4", "k4""#),
        ("k5", r#"k5, "k5";n=1"#),
        ("k6", r#""k6", k6"#),
        ("k7", r#""k7,k7", "k7,k7""#),
        ("a,b", "a,b, a,b"),
        ("c, d", r#""c, d","c, d""#),
        (&longest, &format!("{longest}, {longest}")),
    ];
    for door in [Door::Attribute, Door::Layer] {
        for (key, merged) in spellings {
            for [first, retry] in [[merged, key], [key, merged], [merged, merged]] {
                let rig = Rig::new(door, Idempotency::builder(MemoryStore::new()));
                let first = rig.send(&order(first)).await;
                assert_eq!(first.assert_ran(201).json()["key"], key);
                rig.send(&order(retry)).await.assert_replays(&first);
                rig.send(&order(merged).also("idempotency-key", key)).await.assert_replays(&first);
                rig.send(&order(merged).with_other_amount()).await.assert_error(422, "key_reused");
            }
        }
    }
}

#[tokio::test]
async fn any_other_commas_belong_to_the_key() {
    let rig = Rig::with(|builder| builder);
    for key in ["a", "b", "a,b", "a, b", "b,a", "a,b,a", "a,A", "a,", ",a", ",", "a,aa"] {
        assert_eq!(rig.send(&order(key)).await.assert_ran(201).json()["key"], key);
    }
}

/// A `key` closure is taken as it is, so it stores what the release did for that header.
#[tokio::test]
async fn a_record_under_the_merged_spelling_still_holds() {
    #[idempotent(key = || "k, k")]
    async fn released(operation: Operation, _: String) -> String {
        operation.downstream_key("charge")
    }
    #[idempotent]
    async fn current(_: String) {}
    let idem = Idempotency::new(MemoryStore::new());
    let (old, new) = (wired(idem.clone(), route(released)).0, wired(idem, route(current)).0);

    let request = post("/a").key("k, k").json("1");
    let first = request.send(&old).await;
    request.send(&new).await.assert_replays(first.assert_ran(200));
    request.json("2").send(&new).await.assert_error(422, "key_reused");
}

#[tokio::test]
async fn racing_spellings_run_once() {
    #[idempotent(wait = "60s")]
    async fn handler(Extension(probe): Extension<Probe>) -> String {
        probe.run().to_string()
    }
    for backend in [Backend::memory(), Backend::cache_lock(), Backend::sqlite().await] {
        let (app, _) = wired(Idempotency::new(AnyStore::clone(&backend.store)), route(handler));
        let racers = ["k, k", "k", "k, k", "k,k", "k, k"].map(|key| post("/a").key(key).send(&app));
        for reply in join_all(racers).await {
            assert_eq!(reply.text(), "1");
        }
    }
}

#[tokio::test]
async fn nothing_runs_while_the_merged_spelling_cannot_be_checked() {
    let network = Faulty::new(MemoryStore::new());
    network.all(Fate::Fail);
    let rig = Rig::new(Door::Attribute, Idempotency::builder(network));
    rig.send(&order("k, k")).await.assert_error(503, "store_unavailable");
    assert_eq!(rig.probe.runs(), 0);
}
