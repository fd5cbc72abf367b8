//! Runs the code of `docs/recipes.md`, as it stands there.

use std::{
    cell::RefCell,
    io::{Cursor, Read},
};

use axum::{
    Extension, Json, Router,
    body::Bytes,
    extract::{FromRequest, Request},
    http::{HeaderMap, StatusCode},
    middleware,
    response::{IntoResponse, Redirect, Response},
    routing::{MethodRouter, post as route},
};
use flate2::{Compression, read::GzEncoder};
use idem_manual::shop::{Item, User};
use idem_runtime::{
    BodyFormat, Idempotency, IdempotencyLayer, MemoryStore, Operation, Treat, TypedBody, idempotent,
};
use idem_tests::post;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tower_http::decompression::RequestDecompressionLayer;

include!(concat!(env!("OUT_DIR"), "/recipes.rs"));

thread_local! {
    static EFFECTS: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

/// Notes an effect, and says whether it is the first of its name.
fn note(effect: impl ToString) -> bool {
    let effect = effect.to_string();
    let is_first = EFFECTS.with_borrow(|effects| !effects.contains(&effect));
    EFFECTS.with_borrow_mut(|effects| effects.push(effect));
    is_first
}

fn effects() -> String {
    EFFECTS.with_borrow(|effects| effects.join(" "))
}

async fn fulfil(order: i64) -> String {
    note(format!("order{order}")).to_string()
}

/// A body's signature is its length.
fn verify_signature(headers: &HeaderMap, body: &[u8]) -> Result<(), StatusCode> {
    let is_right = headers.get("x-signature").is_some_and(|it| *it == body.len().to_string());
    is_right.then_some(()).ok_or(StatusCode::UNAUTHORIZED)
}

/// Item 2 fails once.
async fn send(item: &Item, _key: String) -> Result<(), ()> {
    if note(item.id) && item.id == 2 { Err(()) } else { Ok(()) }
}

async fn execute(_: Value) -> Value {
    if note("query") { json!({ "errors": [{ "message": "busy" }] }) } else { json!({ "data": 1 }) }
}

async fn use_up(_user: i64, code: &str) -> Result<(), StatusCode> {
    note(code).then_some(()).ok_or(StatusCode::FORBIDDEN)
}

fn home_region(headers: &HeaderMap) -> Option<&'static str> {
    (headers["host"] != "eu.example").then_some("https://eu.example/")
}

fn app(handler: MethodRouter) -> Router {
    let idem = Idempotency::new(MemoryStore::new());
    Router::new().route("/", handler).layer(Extension(idem)).layer(Extension(User { id: 1 }))
}

fn layer() -> IdempotencyLayer {
    IdempotencyLayer::shared(Idempotency::new(MemoryStore::new()))
}

#[tokio::test]
async fn a_redelivery_is_replayed_only_with_its_signature() {
    let app = app(route(webhook));
    let delivery = |attempts| {
        let body = json!({ "id": "evt_1", "order": 7, "attempts": attempts }).to_string();
        post("/").header("x-signature", body.len().to_string()).json(body)
    };
    let first = delivery(1).send(&app).await;
    delivery(10).send(&app).await.assert_replays(first.assert_ran(200));
    delivery(1).header("x-signature", "0").send(&app).await.assert_ran(401);
    assert_eq!(effects(), "order7");
}

#[tokio::test]
async fn a_batch_redoes_only_its_failed_item() {
    let (app, request) =
        (app(route(batch)), post("/").key("k").json(r#"[{"id":1},{"id":2},{"id":3}]"#));
    assert_eq!(request.send(&app).await.assert_ran(207).text(), "[true,false,true]");
    let whole = request.send(&app).await;
    assert_eq!(whole.assert_ran(207).text(), "[true,true,true]");
    request.send(&app).await.assert_replays(&whole);
    assert_eq!(effects(), "1 2 3 2");
}

#[tokio::test]
async fn an_error_inside_a_200_is_not_replayed() {
    let call = async || [("grpc-status", if note("call") { "14" } else { "0" })];
    for app in [app(route(graphql)), grpc(Router::new().route("/", route(call)), layer())] {
        let request = post("/").key("k").json("{}");
        request.send(&app).await.assert_ran(200);
        let second = request.send(&app).await;
        request.send(&app).await.assert_replays(second.assert_ran(200));
    }
    assert_eq!(effects(), "query query call call");
}

#[tokio::test]
async fn a_token_is_used_once_and_its_retry_is_replayed() {
    let (app, request) = (app(route(confirm)), post("/").extension(User { id: 1 }).json("123"));
    let first = request.clone().key("k").send(&app).await;
    request.clone().key("k").send(&app).await.assert_replays(first.assert_ran(200));
    request.key("another").send(&app).await.assert_ran(403);
}

#[tokio::test]
async fn a_redirect_leaves_the_key_to_its_target() {
    let (app, request) = (app(route(regional)), post("/").key("k"));
    request.send(&app).await.assert_ran(307);
    request.header("host", "eu.example").send(&app).await.assert_ran(200);
}

#[tokio::test]
async fn a_retry_may_be_compressed_differently() {
    let echo = Router::new().route("/", route(async |body: String| body));
    let (app, text) = (decompressing(echo, layer()), r#"{"amount":5}"#);
    let first = post("/").key("k").json(text).send(&app).await;
    for level in [Compression::none(), Compression::best()] {
        let mut body = Vec::new();
        GzEncoder::new(Cursor::new(text), level).read_to_end(&mut body).unwrap();
        let retry = post("/").key("k").header("content-encoding", "gzip").json(body);
        retry.send(&app).await.assert_replays(first.assert_ran(200));
    }
}
