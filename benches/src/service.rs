//! One handler: bare, under idem and under the peer. And the load that all three get.

use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use axum::{
    Extension, Json, Router,
    body::{Body, Bytes},
    extract::Request,
    http::{HeaderValue, StatusCode, request::Parts},
    routing::post,
};
use idem_runtime::{Idempotency, idempotent};
use peer::{IdempotencyStore, middleware::IdempotencyLayer};
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;
use tower_service::Service;

static RUNS: AtomicU64 = AtomicU64::new(0);
static NEXT_KEY: AtomicU64 = AtomicU64::new(0);

#[derive(Deserialize)]
struct Order {
    customer: String,
    currency: String,
    note: String,
    items: Vec<Item>,
}

#[derive(Deserialize)]
struct Item {
    sku: String,
    quantity: u64,
    price: u64,
}

#[derive(Serialize)]
struct Receipt {
    id: u64,
    customer: String,
    currency: String,
    total: u64,
}

async fn place(Json(order): Json<Order>) -> (StatusCode, Json<Receipt>) {
    let Order { customer, currency, note, items } = order;
    std::hint::black_box((note, items.first().map(|item| &item.sku)));
    let total = items.iter().map(|item| item.quantity * item.price).sum();
    (
        StatusCode::CREATED,
        Json(Receipt { id: RUNS.fetch_add(1, Relaxed), customer, currency, total }),
    )
}

#[idempotent(scope = tenant)]
async fn place_once(order: Json<Order>) -> (StatusCode, Json<Receipt>) {
    place(order).await
}

fn tenant(head: &Parts) -> Option<&str> {
    head.headers.get("x-tenant")?.to_str().ok()
}

pub fn bare() -> Router {
    Router::new().route("/orders", post(place)).with_state(())
}

/// The bare handler behind idem's one line of wiring, which is axum's own cost.
pub fn wired_only(idem: Idempotency) -> Router {
    Router::new().route("/orders", post(place)).layer(Extension(idem)).with_state(())
}

pub fn idem(idem: Idempotency) -> Router {
    Router::new().route("/orders", post(place_once)).layer(Extension(idem)).with_state(())
}

pub fn peer<S>(store: S) -> Router
where
    S: IdempotencyStore<Error: std::error::Error + Send + Sync + 'static>
        + Clone
        + Send
        + Sync
        + 'static,
{
    let layer = IdempotencyLayer::new(store).scope(|head| tenant(head).map(String::from));
    Router::new().route("/orders", post(place)).layer(layer).with_state(())
}

/// An order with this many items, whose note brings it to `size` bytes.
pub fn order(size: usize, items: usize) -> Bytes {
    let items: Vec<_> = (0..items)
        .map(|item| format!(r#"{{"sku":"SKU-{item:06}","quantity":2,"price":1250}}"#))
        .collect();
    let with_note = |note: &str| {
        format!(
            r#"{{"customer":"cus_8Hq2LmZp41","currency":"eur","note":"{note}","items":[{}]}}"#,
            items.join(",")
        )
    };
    with_note(&"n".repeat(size - with_note("").len())).into()
}

pub fn small_order() -> Bytes {
    order(200, 2)
}

#[derive(Clone)]
pub enum Load {
    NoKey(u64),
    First(Range<u64>),
    Replay(Range<u64>),
}

pub fn new_keys(count: u64) -> Range<u64> {
    let first = NEXT_KEY.fetch_add(count, Relaxed);
    first..first + count
}

pub fn request(key: Option<u64>, body: &Bytes) -> Request {
    let mut request = Request::post("/orders").body(Body::from(body.clone())).unwrap();
    let headers = request.headers_mut();
    headers.insert("content-type", HeaderValue::from_static("application/json"));
    headers.insert("x-tenant", HeaderValue::from_static("tenant-0042"));
    if let Some(key) = key {
        headers.insert(
            "idempotency-key",
            format!("8e03978e-40d5-43e8-bc93-{key:012x}").try_into().unwrap(),
        );
    }
    request
}

/// Returns the size of the response's headers and body.
pub async fn send(app: &mut Router, request: Request) -> usize {
    let (head, body) = app.call(request).await.unwrap().into_parts();
    assert_eq!(head.status, StatusCode::CREATED);
    let headers: usize =
        head.headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
    headers + axum::body::to_bytes(body, usize::MAX).await.unwrap().len()
}

impl Load {
    /// Runs `work` on each request's key, and checks how often the handler ran.
    async fn seconds_each(self, work: impl AsyncFnOnce(&[Option<u64>]) -> Duration) -> f64 {
        let (keys, expected_runs): (Vec<_>, _) = match self {
            Self::NoKey(count) => ((0..count).map(|_| None).collect(), count),
            Self::First(keys) => (keys.clone().map(Some).collect(), keys.end - keys.start),
            Self::Replay(keys) => (keys.map(Some).collect(), 0),
        };
        let runs_before = RUNS.load(Relaxed);
        let elapsed = work(&keys).await;
        assert_eq!(
            RUNS.load(Relaxed) - runs_before,
            expected_runs,
            "the handler ran too often or too seldom"
        );
        elapsed.as_secs_f64() / keys.len() as f64
    }
}

/// Seconds for each request, sent one at a time. Each is made just before it is sent, as a server
/// would, and making it is not timed.
pub async fn latency(app: &Router, load: Load, body: &Bytes) -> f64 {
    let work = async |keys: &[Option<u64>]| {
        let (mut app, mut elapsed) = (app.clone(), Duration::ZERO);
        for key in keys {
            let request = request(*key, body);
            let started = Instant::now();
            send(&mut app, request).await;
            elapsed += started.elapsed();
        }
        elapsed
    };
    load.seconds_each(work).await
}

/// Requests a second, from clients that each wait for a response before they send again.
pub async fn throughput(app: &Router, load: Load, body: &Bytes, clients: usize) -> f64 {
    let work = async |keys: &[Option<u64>]| {
        let started = Instant::now();
        let clients = keys.chunks(keys.len().div_ceil(clients)).map(|keys| {
            let (mut app, keys, body) = (app.clone(), keys.to_vec(), body.clone());
            async move {
                for key in keys {
                    send(&mut app, request(key, &body)).await;
                }
            }
        });
        JoinSet::from_iter(clients).join_all().await;
        started.elapsed()
    };
    1.0 / load.seconds_each(work).await
}
