//! A checkout that writes an order, charges a card, sends a fax and notes the payment. Kill it at
//! any moment: a retry goes on from the last step that finished. The handler is in `shop.rs`.
//!
//! | Variable | Default | |
//! |---|---|---|
//! | `IDEM_STORE` | `sqlite://checkout.db` | the shop's database, SQLite or Postgres |
//! | `PORT` | 3000 | |
//! | `LEASE_MS` | 2000 | how long a crashed run keeps its key |
//! | `PROVIDER_URL` | its own, at `/provider` | the payment provider |
//! | `PROVIDER_FILE` | `provider.db` | where its own provider keeps its charges |

mod books;
mod provider;
mod shop;
mod user;

use std::{env, time::Duration};

use axum::{BoxError, Extension};
use idem_runtime::{Idempotency, PostgresStore, SqliteStore};
use tokio::net::TcpListener;

fn setting(name: &str, default: &str) -> String {
    env::var(name).unwrap_or(default.to_owned())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let listener = TcpListener::bind(format!("127.0.0.1:{}", setting("PORT", "3000"))).await?;
    let here = format!("http://{}", listener.local_addr()?);
    let provider = provider::Client::new(setting("PROVIDER_URL", &format!("{here}/provider")));

    let url = setting("IDEM_STORE", "sqlite://checkout.db");
    let (builder, shop) = if url.starts_with("sqlite:") {
        let store = SqliteStore::connect(&url).await?;
        (Idempotency::builder(store.clone()), shop::routes(store.pool(), provider).await?)
    } else {
        let store = PostgresStore::connect(&url).await?;
        (Idempotency::builder(store.clone()), shop::routes(store.pool(), provider).await?)
    };
    let lease = Duration::from_millis(setting("LEASE_MS", "2000").parse()?);
    let idem = builder.lock_ttl(lease).store_timeout(lease * 5).max_run(lease * 10).build();
    let provider = provider::routes(&setting("PROVIDER_FILE", "provider.db")).await?;
    let app = shop.layer(Extension(idem)).nest("/provider", provider);

    let buy = format!(
        r#"curl -i {here}/checkout -H 'Authorization: Bearer demo' -H 'Idempotency-Key: cart-1' --json '{{"item":"book","amount":1200}}'"#
    );
    println!("Crash the shop just after the card is charged:\n  {buy} -H 'Crash-After: charge'");
    println!("Start it again, and retry as often as you like:\n  {buy}");
    println!(
        "There is one order, one charge and one fax:\n  curl {here}/orders {here}/provider/log"
    );
    println!("With other keys, try `Crash-After: order` and `fax`, and an amount over 100000.");
    Ok(axum::serve(listener, app).await?)
}
