use axum::Json;
use idem_manual::shop::{AppError as Failure, Cart, User};
use idem_runtime::{Tx, idempotent};
use sqlx::{Sqlite, SqliteConnection};

async fn insert_order(_: &mut SqliteConnection, _: &Cart) -> sqlx::Result<i64> { Ok(1) }
