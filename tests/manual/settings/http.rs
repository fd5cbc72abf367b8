use axum::{
    Router,
    extract::Request,
    http::{StatusCode, request::Parts},
    middleware,
    response::IntoResponse,
    routing::post,
};
use idem_manual::shop::User;
use idem_runtime::{Idempotency, IdempotencyLayer, MemoryStore, Treat};

async fn authenticate(request: Request) -> Request { request }
async fn place_order() {}

let idem = Idempotency::new(MemoryStore::new());
