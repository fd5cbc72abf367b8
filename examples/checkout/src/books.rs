//! The shop's tables. A service with one database would have plain functions here.

use idem_runtime::TxDatabase;
use serde::Serialize;
use sqlx::{Pool, Postgres, Result, Sqlite, query, query_as, raw_sql};

/// Nothing here is unique, so only idem stands between a retry and a second row.
const TABLES: &str = "
    CREATE TABLE IF NOT EXISTS orders (id TEXT NOT NULL, item TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS outcomes (order_id TEXT NOT NULL, outcome TEXT NOT NULL)";

#[derive(Serialize)]
pub struct Order {
    id: String,
    item: String,
    /// `None` while it is pending.
    outcome: Option<String>,
}

pub trait Books: TxDatabase {
    fn create_tables(pool: &Pool<Self>) -> impl Future<Output = Result<()>> + Send;

    fn insert_order(
        db: &mut Self::Connection,
        order: &str,
        item: &str,
    ) -> impl Future<Output = Result<()>> + Send;

    fn insert_outcome(
        db: &mut Self::Connection,
        order: &str,
        outcome: &str,
    ) -> impl Future<Output = Result<()>> + Send;

    /// An order with two outcomes would appear twice.
    fn orders(pool: &Pool<Self>) -> impl Future<Output = Result<Vec<Order>>> + Send;
}

macro_rules! books_in {
    ($($database:ty),*) => {$(
        impl Books for $database {
            async fn create_tables(pool: &Pool<Self>) -> Result<()> {
                raw_sql(TABLES).execute(pool).await.map(drop)
            }

            async fn insert_order(db: &mut Self::Connection, order: &str, item: &str) -> Result<()> {
                let insert = query("INSERT INTO orders VALUES ($1, $2)");
                insert.bind(order).bind(item).execute(db).await.map(drop)
            }

            async fn insert_outcome(db: &mut Self::Connection, order: &str, outcome: &str) -> Result<()> {
                let insert = query("INSERT INTO outcomes VALUES ($1, $2)");
                insert.bind(order).bind(outcome).execute(db).await.map(drop)
            }

            async fn orders(pool: &Pool<Self>) -> Result<Vec<Order>> {
                let sql = "SELECT id, item, outcome FROM orders LEFT JOIN outcomes ON order_id = id";
                let rows = query_as(sql).fetch_all(pool).await?;
                Ok(rows.into_iter().map(|(id, item, outcome)| Order { id, item, outcome }).collect())
            }
        }
    )*};
}

books_in!(Postgres, Sqlite);
