//! The service that the manual's examples belong to.

use std::{
    fmt,
    sync::{Arc, Mutex},
};

use axum::{
    BoxError,
    extract::FromRequestParts,
    http::{StatusCode, request::Parts},
    response::{IntoResponse, Response},
};
use idem_runtime::Resume;
use serde::{Deserialize, Serialize};
use sqlx::PgConnection;

#[derive(Clone)]
pub struct User {
    pub id: i64,
}

impl<S: Sync> FromRequestParts<S> for User {
    type Rejection = StatusCode;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, StatusCode> {
        parts.extensions.get().cloned().ok_or(StatusCode::UNAUTHORIZED)
    }
}

impl Resume for User {
    type State = Bank;
    type Saved = i64;

    fn save(&self) -> i64 {
        self.id
    }

    async fn restore(id: i64, _: &Bank) -> Result<Self, BoxError> {
        Ok(Self { id })
    }
}

#[derive(Serialize, Deserialize)]
pub struct Cart {
    pub amount: i64,
    pub items: Vec<Item>,
}

#[derive(Serialize, Deserialize)]
pub struct Item {
    pub id: i64,
}

#[derive(Serialize, Deserialize)]
pub struct Receipt {
    pub order: i64,
    pub charge: String,
}

#[derive(Debug)]
pub struct AppError;

impl<E: std::error::Error> From<E> for AppError {
    fn from(_: E) -> Self {
        Self
    }
}

impl fmt::Display for AppError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("it failed")
    }
}

impl IntoResponse for AppError {
    fn into_response(self) -> Response {
        StatusCode::INTERNAL_SERVER_ERROR.into_response()
    }
}

/// Charges once for each key.
#[derive(Clone, Default)]
pub struct Bank(Arc<Mutex<Vec<String>>>);

impl Bank {
    pub async fn charge(&self, _amount: i64, key: String) -> Result<String, AppError> {
        let mut keys = self.0.lock().unwrap();
        if !keys.contains(&key) {
            keys.push(key.clone());
        }
        Ok(key)
    }

    pub async fn refund(&self, _charge: &str, _key: String) -> Result<(), AppError> {
        Ok(())
    }

    pub fn charges(&self) -> usize {
        self.0.lock().unwrap().len()
    }
}

pub async fn insert_order(db: &mut PgConnection, cart: &Cart) -> sqlx::Result<i64> {
    let insert = sqlx::query_scalar("INSERT INTO orders (amount) VALUES ($1) RETURNING id");
    insert.bind(cart.amount).fetch_one(db).await
}

pub async fn mark_paid(db: &mut PgConnection, order: i64, charge: &str) -> sqlx::Result<()> {
    let update = sqlx::query("UPDATE orders SET charge = $1 WHERE id = $2");
    update.bind(charge).bind(order).execute(db).await.map(drop)
}

pub async fn ship(_: &Item, _key: String) -> Result<(), AppError> {
    Ok(())
}
