//! Transfers that commit together with their responses. Kill it at any moment: after a retry, each
//! transfer has moved its money exactly once.
//!
//! `IDEM_STORE` is the database's URL, `sqlite://ledger.db` by default. `PORT` is 3000 by default.

mod user;

use std::{env, error::Error};

use axum::{
    Extension, Json, Router,
    extract::{Path, State},
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use idem_runtime::{Idempotency, SqliteStore, Tx, idempotent};
use serde::{Deserialize, Serialize};
use sqlx::{Sqlite, SqlitePool};
use tokio::net::TcpListener;

use crate::user::User;

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS accounts (name TEXT PRIMARY KEY, balance INTEGER NOT NULL);
    CREATE TABLE IF NOT EXISTS transfers (id INTEGER PRIMARY KEY, source TEXT, target TEXT, amount INTEGER);
    INSERT OR IGNORE INTO accounts VALUES ('checking', 1000), ('savings', 0);";

#[derive(Deserialize)]
struct Transfer {
    to: String,
    amount: u32,
}

#[derive(Serialize)]
struct Receipt {
    id: i64,
    balance: i64,
}

#[idempotent(required, scope = |user| user.name)]
async fn transfer(
    user: User,
    Path(account): Path<String>,
    mut tx: Tx<Sqlite>,
    Json(transfer): Json<Transfer>,
) -> Result<Json<Receipt>, Refusal> {
    let connection = tx.connection().await?;
    let change = |name: &str, amount: i64| {
        let sql = "UPDATE accounts SET balance = balance + ? WHERE name = ? RETURNING balance";
        sqlx::query_scalar::<_, i64>(sql).bind(amount).bind(name.to_owned())
    };
    let amount = i64::from(transfer.amount);
    let balance = change(&account, -amount).fetch_one(&mut *connection).await?;
    if balance < 0 {
        // An error status rolls the debit back.
        return Err(Refusal::InsufficientFunds);
    }
    change(&transfer.to, amount).fetch_one(&mut *connection).await?;
    let entry = sqlx::query_scalar("INSERT INTO transfers VALUES (NULL, ?, ?, ?) RETURNING id");
    let id = entry.bind(&account).bind(&transfer.to).bind(amount).fetch_one(connection).await?;
    Ok(Json(Receipt { id, balance }))
}

async fn balance(
    State(pool): State<SqlitePool>,
    Path(account): Path<String>,
) -> Result<Json<i64>, Refusal> {
    let query = sqlx::query_scalar("SELECT balance FROM accounts WHERE name = ?").bind(account);
    Ok(Json(query.fetch_one(&pool).await?))
}

enum Refusal {
    InsufficientFunds,
    Database(sqlx::Error),
}

impl From<sqlx::Error> for Refusal {
    fn from(error: sqlx::Error) -> Self {
        Self::Database(error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        match self {
            Self::InsufficientFunds => (StatusCode::PAYMENT_REQUIRED, "insufficient funds"),
            Self::Database(sqlx::Error::RowNotFound) => (StatusCode::NOT_FOUND, "no such account"),
            Self::Database(error) => {
                eprintln!("{error}");
                (StatusCode::INTERNAL_SERVER_ERROR, "the database failed")
            }
        }
        .into_response()
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let store =
        SqliteStore::connect(&env::var("IDEM_STORE").unwrap_or("sqlite://ledger.db".into()))
            .await?;
    sqlx::raw_sql(SCHEMA).execute(store.pool()).await?;
    let app = Router::new()
        .route("/accounts/{name}", get(balance))
        .route("/accounts/{name}/transfers", post(transfer))
        .with_state(store.pool().clone())
        .layer(Extension(Idempotency::new(store)));

    let port = env::var("PORT").unwrap_or("3000".into());
    let listener = TcpListener::bind(format!("127.0.0.1:{port}")).await?;
    let account = format!("http://{}/accounts/checking", listener.local_addr()?);
    println!("Send this as often as you like, also after a restart:");
    println!(
        r#"  curl -i {account}/transfers -H 'Authorization: Bearer demo' -H 'Idempotency-Key: rent' --json '{{"to":"savings","amount":300}}'"#
    );
    println!("The balance has fallen once:\n  curl {account}");
    Ok(axum::serve(listener, app).await?)
}
