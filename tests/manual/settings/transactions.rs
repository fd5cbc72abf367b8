use axum::{
    Extension, Json, Router, extract::Request, http::StatusCode, middleware::Next, response::Response,
    routing::post,
};
use idem_manual::shop::*;
use idem_runtime::{Idempotency, PostgresStore, Tx, TxSettings, idempotent};
use sqlx::Postgres;
