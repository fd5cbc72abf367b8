//! The official Stripe clients, with their own retries on, behind a proxy that loses responses.

use std::process::Command;

use axum::{Extension, Form, Json, Router, routing::post};
use idem_runtime::{Idempotency, MemoryStore, idempotent};
use idem_tests::{
    client::serve,
    process::output_of,
    proxy::{Proxy, contains},
    rig::{Order, Probe},
};
use serde_json::{Value, json};

const CLIENTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/stripe");

#[idempotent]
async fn charge(Extension(probe): Extension<Probe>, Form(order): Form<Order>) -> Json<Value> {
    Json(json!({ "id": format!("ch_{}", probe.run()), "object": "charge", "amount": order.amount }))
}

async fn check(interpreter: &str, script: &str) {
    let (idem, probe) =
        (Idempotency::builder(MemoryStore::new()).stripe().build(), Probe::default());
    let app = Router::new()
        .route("/v1/charges", post(charge))
        .layer(Extension(idem))
        .layer(Extension(probe.clone()));
    let proxy = Proxy::to(serve(app).await.port()).await;
    let mut requests = 0;
    proxy.lose_replies(move |piece| {
        let is_request = contains(piece, "POST /v1/charges");
        requests += u32::from(is_request);
        is_request && requests % 2 == 1
    });

    let mut client = Command::new(interpreter);
    client
        .arg(script)
        .arg(proxy.address.to_string())
        .current_dir(CLIENTS)
        .env("NO_PROXY", "127.0.0.1");
    let printed = tokio::task::spawn_blocking(move || output_of(&mut client)).await.unwrap();
    assert_eq!(printed, "ch_1 100 true\nch_2 200 true\nch_3 300 true\nidempotency error 400\n");
    assert_eq!(probe.runs(), 4);
}

#[tokio::test]
#[ignore = "needs the clients that tests/stripe/install fetches"]
async fn the_python_client_charges_once() {
    check(&format!("{CLIENTS}/.venv/bin/python"), "client.py").await;
}

#[tokio::test]
#[ignore = "needs the clients that tests/stripe/install fetches"]
async fn the_node_client_charges_once() {
    check("node", "client.mjs").await;
}
