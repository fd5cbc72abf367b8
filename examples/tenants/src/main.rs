//! A multi-tenant API under one layer, with an OpenAPI document and Prometheus metrics.
//!
//! `PORT` is 3000 by default.

use std::{
    env,
    error::Error,
    sync::atomic::{AtomicU64, Ordering},
};

use axum::{
    Extension, Json,
    extract::Request,
    http::{StatusCode, request::Parts},
    middleware,
    routing::get,
};
use idem_runtime::{Idempotency, IdempotencyLayer, MemoryStore};
use metrics_exporter_prometheus::PrometheusBuilder;
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};

#[derive(Clone)]
struct Tenant(&'static str);

#[derive(Deserialize, ToSchema)]
struct NewOrder {
    item: String,
}

#[derive(Serialize, ToSchema)]
struct Order {
    id: u64,
    tenant: &'static str,
    item: String,
}

static NEXT_ID: AtomicU64 = AtomicU64::new(1);

/// Places an order.
#[utoipa::path(post, path = "/orders", responses((status = 200, description = "The order.", body = Order)))]
async fn place_order(
    Extension(Tenant(tenant)): Extension<Tenant>,
    Json(order): Json<NewOrder>,
) -> Json<Order> {
    Json(Order { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), tenant, item: order.item })
}

/// It runs outside the idempotency layer, so it guards replays too.
async fn authenticate(mut request: Request) -> Result<Request, StatusCode> {
    let tenant = match request.headers().get("x-api-key").map(|key| key.as_bytes()) {
        Some(b"north-key") => Tenant("north"),
        Some(b"south-key") => Tenant("south"),
        _ => return Err(StatusCode::UNAUTHORIZED),
    };
    request.extensions_mut().insert(tenant);
    Ok(request)
}

fn tenant(head: &Parts) -> Result<&'static str, StatusCode> {
    head.extensions.get().map(|Tenant(name)| *name).ok_or(StatusCode::UNAUTHORIZED)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let metrics =
        PrometheusBuilder::new().set_buckets(&[0.001, 0.01, 0.1, 1.0, 5.0])?.install_recorder()?;
    let layer =
        IdempotencyLayer::scoped(Idempotency::new(MemoryStore::new()), tenant).required(true);

    let (api, mut document) = OpenApiRouter::new().routes(routes!(place_order)).split_for_parts();
    layer.api_docs().add_to_utoipa(&mut document);
    let app = api
        .route_layer(layer)
        .route_layer(middleware::map_request(authenticate))
        .route("/openapi.json", get(Json(document)))
        .route("/metrics", get(async move || metrics.render()));

    let port = env::var("PORT").unwrap_or("3000".into());
    let listener = TcpListener::bind(format!("127.0.0.1:{port}")).await?;
    let base = format!("http://{}", listener.local_addr()?);
    println!("Two tenants can use the same key, and each is replayed only its own order:");
    for key in ["north-key", "south-key"] {
        println!(
            r#"  curl -i {base}/orders -H 'X-Api-Key: {key}' -H 'Idempotency-Key: 1' --json '{{"item":"tea"}}'"#
        );
    }
    println!("  curl {base}/openapi.json\n  curl {base}/metrics");
    Ok(axum::serve(listener, app).await?)
}
