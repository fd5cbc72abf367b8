//! The checkout.

use axum::{
    BoxError, Json, Router,
    extract::State,
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use idem_runtime::{Operation, Treat, Tx, idempotent};
use serde::{Deserialize, Serialize};
use sqlx::Pool;

use crate::{
    books::{Books, Order},
    provider::{self, Payment},
    user::User,
};

#[derive(Deserialize)]
struct Cart {
    item: String,
    amount: u32,
}

#[derive(Serialize)]
struct Receipt {
    order: String,
    charge: String,
}

#[idempotent(required, scope = |user| user.name)]
async fn checkout<DB: Books>(
    user: User,
    State(provider): State<provider::Client>,
    op: Operation,
    mut tx: Tx<DB>,
    headers: HeaderMap,
    Json(cart): Json<Cart>,
) -> Result<Response, Failure> {
    let crash_after = |effect: &str| {
        if headers.get("crash-after").is_some_and(|asked| asked == effect) {
            eprintln!("Crashing after the {effect}.");
            std::process::exit(1);
        }
    };

    // The id is random, so it is made in a step: every retry then charges for the same order.
    let new_order = async |db: &mut DB::Connection| {
        let order = format!("order_{:016x}", rand::random::<u64>());
        DB::insert_order(db, &order, &cart.item).await.map(|()| order)
    };
    let order = tx.step("order", new_order).await?;
    crash_after("order");

    let charge = async |step: idem_runtime::Step| {
        provider.charge(&order, cart.amount, step.key()).await.inspect(|_| crash_after("charge"))
    };
    let Payment::Charged(charge) = op.step("charge", charge).await? else {
        return Ok((StatusCode::PAYMENT_REQUIRED, Treat::AsResult, "declined\n").into_response());
    };

    // The warehouse takes no key, and would ship twice.
    let fax = async |_| provider.fax(&order).await.inspect(|()| crash_after("fax"));
    op.step_at_most_once("fax", fax).await?;

    // This commits together with the response.
    DB::insert_payment(tx.connection().await?, &order, &charge).await?;
    Ok(Json(Receipt { order, charge }).into_response())
}

async fn orders<DB: Books>(State(pool): State<Pool<DB>>) -> Result<Json<Vec<Order>>, Failure> {
    Ok(Json(DB::orders(&pool).await?))
}

pub async fn routes<DB: Books>(
    pool: &Pool<DB>,
    provider: provider::Client,
) -> sqlx::Result<Router> {
    DB::create_tables(pool).await?;
    Ok(Router::new()
        .route("/checkout", post(checkout::<DB>).with_state(provider))
        .route("/orders", get(orders::<DB>).with_state(pool.clone())))
}

/// Something that the client's retry may overcome.
pub struct Failure(BoxError);

impl<E: Into<BoxError>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        eprintln!("{}", self.0);
        (StatusCode::INTERNAL_SERVER_ERROR, "retry with the same key\n").into_response()
    }
}
