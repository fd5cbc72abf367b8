//! An order is accepted with a 202, and is fulfilled even if its client never returns. Its message
//! goes to a pgmq queue in the same transaction, so it exists exactly if the order does.
//!
//! `IDEM_STORE` is a Postgres URL. `PORT` is 3000 by default.

mod user;

use std::{env, time::Duration};

use axum::{BoxError, Extension, Json, Router, extract::State, http::StatusCode, routing::post};
use idem_runtime::{Idempotency, PostgresStore, Tx, idempotent};
use pgmq::{Message, PGMQueueExt};
use serde::{Deserialize, Serialize};
use sqlx::{PgConnection, Postgres};
use tokio::{net::TcpListener, time::sleep};

use crate::user::User;

const QUEUE: &str = "orders";
/// A message that is not deleted by then is delivered again.
const REDELIVERY: Duration = Duration::from_secs(2);

const TABLES: &str = "
    CREATE TABLE IF NOT EXISTS orders (id BIGINT GENERATED ALWAYS AS IDENTITY, item TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS invoices (id BIGINT GENERATED ALWAYS AS IDENTITY, order_id BIGINT NOT NULL);
    CREATE TABLE IF NOT EXISTS shipments (order_id BIGINT NOT NULL, invoice_id BIGINT NOT NULL)";

#[derive(Deserialize)]
struct Cart {
    item: String,
}

#[derive(Serialize, Deserialize)]
struct Placed {
    order: i64,
}

#[idempotent(required, scope = |user| user.name)]
async fn accept(
    user: User,
    State(queue): State<PGMQueueExt>,
    mut tx: Tx<Postgres>,
    Json(cart): Json<Cart>,
) -> Result<(StatusCode, Json<Placed>), StatusCode> {
    let placed = async { place(tx.connection().await?, &queue, cart).await };
    let placed = placed.await.inspect_err(|error| eprintln!("{error}"));
    Ok((StatusCode::ACCEPTED, Json(placed.or(Err(StatusCode::INTERNAL_SERVER_ERROR))?)))
}

async fn place(db: &mut PgConnection, queue: &PGMQueueExt, cart: Cart) -> Result<Placed, BoxError> {
    let insert = sqlx::query_scalar("INSERT INTO orders (item) VALUES ($1) RETURNING id");
    let placed = Placed { order: insert.bind(cart.item).fetch_one(&mut *db).await? };
    queue.send_with_cxn(QUEUE, &placed, db).await?;
    Ok(placed)
}

#[idempotent(job = "fulfil", idem = idem, key = |order| order, fingerprint = || (), operation = op)]
async fn fulfil(idem: &Idempotency, order: i64) -> Result<(), BoxError> {
    let mut tx = op.tx::<Postgres>()?;
    let insert = sqlx::query_scalar("INSERT INTO invoices (order_id) VALUES ($1) RETURNING id");
    let invoice: i64 =
        tx.step("invoice", async |db| insert.bind(order).fetch_one(db).await).await?;
    op.step("carrier", async |step| book_carrier(order, step.key()).await).await?;
    let insert = sqlx::query("INSERT INTO shipments VALUES ($1, $2)").bind(order).bind(invoice);
    insert.execute(tx.connection().await?).await?;
    Ok(())
}

/// Stands in for a slow call to another service.
async fn book_carrier(order: i64, key: String) -> Result<(), BoxError> {
    println!("Booking a carrier for order {order}, with the key {key}.");
    sleep(Duration::from_secs(2)).await;
    Ok(())
}

async fn consume_one(idem: &Idempotency, queue: &PGMQueueExt) -> Result<(), BoxError> {
    let delivered: Option<Message<Placed>> = queue.read(QUEUE, REDELIVERY).await?;
    let Some(Message { msg_id, message, .. }) = delivered else {
        sleep(Duration::from_millis(200)).await;
        return Ok(());
    };
    fulfil(idem, message.order).await?;
    queue.delete(QUEUE, msg_id).await?;
    println!("Order {} is shipped.", message.order);
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = env::var("IDEM_STORE").or(Err("set IDEM_STORE to a Postgres URL"))?;
    let store = PostgresStore::connect(&url).await?;
    sqlx::raw_sql(TABLES).execute(store.pool()).await?;
    let queue = PGMQueueExt::new_with_pool(store.pool().clone()).await;
    queue.install_sql_from_embedded().await?;
    queue.create(QUEUE).await?;
    let idem = Idempotency::builder(store).lock_ttl(REDELIVERY).build();

    let port = env::var("PORT").unwrap_or("3000".into());
    let listener = TcpListener::bind(format!("127.0.0.1:{port}")).await?;
    let orders = format!("http://{}/orders", listener.local_addr()?);
    println!("Send this, kill the service before the order is shipped, and start it again:");
    println!(
        r#"  curl -i {orders} -H 'Authorization: Bearer demo' -H 'Idempotency-Key: cart-1' --json '{{"item":"book"}}'"#
    );

    let app = Router::new().route("/orders", post(accept)).with_state(queue.clone());
    tokio::spawn(axum::serve(listener, app.layer(Extension(idem.clone()))).into_future());
    loop {
        if let Err(error) = consume_one(&idem, &queue).await {
            eprintln!("The queue will deliver it again: {error}");
            sleep(Duration::from_millis(200)).await;
        }
    }
}
