//! A webhook receiver that handles each event once, however often it is delivered.
//!
//! `PORT` is 3000 by default.

use std::{
    env,
    error::Error,
    sync::atomic::{AtomicU64, Ordering},
};

use axum::{
    Extension, Json, Router,
    extract::FromRequestParts,
    http::{StatusCode, request::Parts},
    routing::post,
};
use idem_runtime::{Idempotency, MemoryStore, idempotent};
use serde::Deserialize;
use tokio::net::TcpListener;

/// The sender's `attempt` is not read here, so it may change between deliveries.
#[derive(Deserialize)]
struct Event {
    id: String,
    order: u64,
}

static SHIPMENTS: AtomicU64 = AtomicU64::new(0);

/// There is one sender, so one bucket is right. A delivery that overlaps the first waits for it.
#[idempotent(key = |event| &event.id, scope = shared, ttl = "7d", wait = "10s")]
async fn receive(_: Sender, Json(event): Json<Event>) -> String {
    let shipment = SHIPMENTS.fetch_add(1, Ordering::Relaxed) + 1;
    format!("order {} leaves in shipment {shipment}\n", event.order)
}

/// Stands in for the sender's signature check. As an extractor, it guards replays too.
struct Sender;

impl<S: Sync> FromRequestParts<S> for Sender {
    type Rejection = StatusCode;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, StatusCode> {
        let is_sender = head.headers.get("x-webhook-token").is_some_and(|token| token == "demo");
        is_sender.then_some(Self).ok_or(StatusCode::UNAUTHORIZED)
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let idem = Idempotency::new(MemoryStore::new());
    let app = Router::new().route("/events", post(receive)).layer(Extension(idem));

    let port = env::var("PORT").unwrap_or("3000".into());
    let listener = TcpListener::bind(format!("127.0.0.1:{port}")).await?;
    let curl = format!(
        "curl -i http://{}/events -H 'X-Webhook-Token: demo' --json",
        listener.local_addr()?
    );
    println!("Two deliveries of one event make one shipment:");
    for attempt in 1..=2 {
        println!(r#"  {curl} '{{"id":"evt_1","order":42,"attempt":{attempt}}}'"#);
    }
    Ok(axum::serve(listener, app).await?)
}
