//! A payments service whose charges are safe to retry.
//!
//! `IDEM_STORE` is the store's URL, `memory:` by default. `PORT` is 3000 by default.

use std::{
    env,
    error::Error,
    process::ExitCode,
    sync::atomic::{AtomicU64, Ordering},
};

use axum::{
    Extension, Json, Router,
    extract::FromRequestParts,
    http::{StatusCode, header::AUTHORIZATION, request::Parts},
    routing::post,
};
use idem_runtime::{Idempotency, idempotent};
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;
use tracing::Level;
use tracing_subscriber::{filter::Targets, prelude::*};

#[derive(Deserialize)]
struct Charge {
    amount: u64,
    currency: String,
}

#[derive(Serialize)]
struct Receipt {
    id: u64,
    customer: String,
    amount: u64,
    currency: String,
}

static NEXT_ID: AtomicU64 = AtomicU64::new(1);

#[idempotent(scope = |user| user.name)]
async fn charge(user: User, Json(charge): Json<Charge>) -> (StatusCode, Json<Receipt>) {
    let Charge { amount, currency } = charge;
    let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
    (StatusCode::CREATED, Json(Receipt { id, customer: user.name, amount, currency }))
}

/// Stands in for real authentication: the bearer token is taken for the user's name.
struct User {
    name: String,
}

impl<S: Sync> FromRequestParts<S> for User {
    type Rejection = StatusCode;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, StatusCode> {
        let header = head.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
        let name = header.and_then(|value| value.strip_prefix("Bearer "));
        Ok(Self { name: name.ok_or(StatusCode::UNAUTHORIZED)?.to_owned() })
    }
}

async fn serve() -> Result<(), Box<dyn Error>> {
    let idem = Idempotency::connect(&env::var("IDEM_STORE").unwrap_or("memory:".into())).await?;
    let app = Router::new().route("/charges", post(charge)).layer(Extension(idem.clone()));

    let port = env::var("PORT").unwrap_or("3000".into());
    let listener = TcpListener::bind(format!("127.0.0.1:{port}")).await?;
    let curl = format!(
        "curl -i http://{}/charges -H 'Authorization: Bearer demo' -H 'Idempotency-Key: order-1' --json",
        listener.local_addr()?
    );
    println!("Send this twice. The second time it is replayed, not charged:");
    println!(r#"  {curl} '{{"amount":500,"currency":"eur"}}'"#);
    println!("The same key with another amount is refused:");
    println!(r#"  {curl} '{{"amount":900,"currency":"eur"}}'"#);

    let interrupted = async { tokio::signal::ctrl_c().await.unwrap_or(()) };
    axum::serve(listener, app).with_graceful_shutdown(interrupted).await?;
    idem.drain().await;
    Ok(())
}

#[tokio::main]
async fn main() -> ExitCode {
    let only_idem = Targets::new().with_target("idem_runtime", Level::DEBUG);
    tracing_subscriber::registry().with(tracing_subscriber::fmt::layer()).with(only_idem).init();
    match serve().await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}
