//! Transfers that happen exactly once, on sqlx 0.8.
//!
//! ```sh
//! DATABASE_URL=postgres://localhost/bank PORT=3000 cargo run -p idem-sqlx-08 --example transfers
//! curl -i localhost:3000/transfers -H 'Authorization: Bearer ada' -H 'Idempotency-Key: 1' --json '{"id":"a"}'
//! ```

use std::env;

use axum::{
    BoxError, Extension, Json, Router,
    extract::FromRequestParts,
    http::{StatusCode, header::AUTHORIZATION, request::Parts},
    routing::post,
};
use idem_runtime::{Idempotency, idempotent};
use idem_sqlx_08::Tx;
use serde::{Deserialize, Serialize};
use sqlx::{PgConnection, PgPool};
use tokio::net::TcpListener;

/// Without the lock, one of two instances that start at once would fail.
const CREATE_TABLE: &str = "SELECT pg_advisory_xact_lock(hashtext('transfers')); \
                            CREATE TABLE IF NOT EXISTS transfers (id text)";

/// Stands in for real authentication: the bearer token is taken for the user's name.
struct User(String);

impl<S: Sync> FromRequestParts<S> for User {
    type Rejection = StatusCode;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, StatusCode> {
        let header = head.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
        let name = header.and_then(|value| value.strip_prefix("Bearer "));
        name.map(|name| Self(name.to_owned())).ok_or(StatusCode::UNAUTHORIZED)
    }
}

#[derive(Deserialize, Serialize)]
struct Transfer {
    id: String,
}

/// Repository code, which knows nothing of idem.
async fn insert(db: &mut PgConnection, transfer: &Transfer) -> sqlx::Result<()> {
    sqlx::query("INSERT INTO transfers VALUES ($1)").bind(&transfer.id).execute(db).await.map(drop)
}

// `max_run` ends a run whose connection has gone silent.
#[idempotent(scope = |user| user.0.clone(), lock_ttl = "1s", max_run = "3s")]
async fn transfer(
    user: User,
    mut tx: Tx,
    Json(transfer): Json<Transfer>,
) -> Result<Json<Transfer>, StatusCode> {
    insert(tx.connection().await.map_err(failed)?, &transfer).await.map_err(failed)?;
    Ok(Json(transfer))
}

fn failed(error: impl std::fmt::Debug) -> StatusCode {
    eprintln!("a transfer failed: {error:?}");
    StatusCode::INTERNAL_SERVER_ERROR
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = env::var("DATABASE_URL").or(Err("set DATABASE_URL"))?;
    let port: u16 = env::var("PORT").or(Err("set PORT"))?.parse()?;
    let pool = PgPool::connect(&url).await?;
    sqlx::raw_sql(CREATE_TABLE).execute(&pool).await?;
    let idem = Idempotency::new(idem_sqlx_08::store(pool));

    let app = Router::new().route("/transfers", post(transfer)).layer(Extension(idem));
    let listener = TcpListener::bind(("127.0.0.1", port)).await?;
    println!("http://{}/transfers", listener.local_addr()?);
    Ok(axum::serve(listener, app).await?)
}
