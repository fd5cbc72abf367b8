//! Stands in for other companies: a bank, a warehouse and a mailer. It does not use idem.
//!
//! As at Stripe, a key that comes back gets its first answer, and is refused with other parameters.

use axum::{
    Json, Router,
    extract::{Path, State},
    http::{HeaderMap, StatusCode},
    routing::{get, post},
};
use sqlx::{
    SqlitePool,
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous},
};

use crate::failure::Failure;

const CARD_LIMIT: u32 = 100_000;

const TABLE: &str = "CREATE TABLE IF NOT EXISTS calls (key TEXT UNIQUE, order_id, effect, detail)";

pub async fn routes(file: &str) -> sqlx::Result<Router> {
    let options = SqliteConnectOptions::new()
        .filename(file)
        .create_if_missing(true)
        .journal_mode(SqliteJournalMode::Wal)
        .synchronous(SqliteSynchronous::Normal);
    let pool = SqlitePoolOptions::new().max_connections(1).connect_with(options).await?;
    sqlx::raw_sql(TABLE).execute(&pool).await?;
    let routes = Router::new().route("/{call}/{order}", post(call)).route("/log", get(log));
    Ok(routes.with_state(pool))
}

async fn call(
    State(pool): State<SqlitePool>,
    Path((call, order)): Path<(String, String)>,
    headers: HeaderMap,
    detail: String,
) -> Result<StatusCode, Failure> {
    let effect = match &*call {
        "charge" if !detail.parse().is_ok_and(|amount: u32| amount <= CARD_LIMIT) => "decline",
        "ship" if detail.starts_with("unicorn") => "sold-out",
        call => call,
    };
    let key = headers.get("idempotency-key").map(|key| key.to_str()).transpose()?;
    let sql = "INSERT INTO calls VALUES ($1, $2, $3, $4)
               ON CONFLICT (key) DO UPDATE SET key = key RETURNING order_id = $2 AND detail = $4";
    let insert = sqlx::query_scalar::<_, bool>(sql).bind(key).bind(order).bind(effect).bind(detail);
    // `fetch_one` would return before the statement has ended, and so before its commit.
    let is_same_call = insert.fetch_all(&pool).await? == [true];
    Ok(match (is_same_call, effect) {
        (false, _) => StatusCode::BAD_REQUEST,
        (true, "decline") => StatusCode::PAYMENT_REQUIRED,
        (true, "sold-out") => StatusCode::GONE,
        (true, _) => StatusCode::OK,
    })
}

/// The order, effect and detail of all that has happened, oldest first.
async fn log(
    State(pool): State<SqlitePool>,
) -> Result<Json<Vec<(String, String, String)>>, Failure> {
    let sql = "SELECT order_id, effect, detail FROM calls ORDER BY rowid";
    Ok(Json(sqlx::query_as(sql).fetch_all(&pool).await?))
}
