//! Keeps the store's connections from being less private than the pool's.

use std::time::Duration;

use idem_runtime::{
    postgres::{Pool, Session},
    store::StoreError,
};
use tokio::time::timeout;

const PLAIN_TEXT: &str = "the pool's connections use TLS, but the store's own would carry responses in plain text: turn on idem-runtime's feature `postgres` or one of sqlx 0.9's TLS features, and put `sslmode=verify-full` in the store's URL";
const TIME_LIMIT: Duration = Duration::from_secs(30);

pub(crate) async fn check(store: &impl Pool, pool: &impl Pool) -> Result<(), StoreError> {
    let is_weaker = async { Ok(!has_tls(store).await? && has_tls(pool).await?) };
    let silent = |_| Err(StoreError::new("the pool lent no connection that answers"));
    match timeout(TIME_LIMIT, is_weaker).await.unwrap_or_else(silent)? {
        true => Err(StoreError::new(PLAIN_TEXT)),
        false => Ok(()),
    }
}

/// Neither client tells, so this asks the server. Only the role that logged in sees the answer.
async fn has_tls(pool: &impl Pool) -> Result<bool, StoreError> {
    let question = "SELECT true FROM pg_stat_ssl WHERE pid = pg_backend_pid() AND ssl";
    let mut session = pool.acquire().await.map_err(StoreError::new)?;
    session.begin("SET LOCAL ROLE NONE").await.map_err(StoreError::new)?;
    let answer = session.fetch_bool(question, &[]).await.map_err(StoreError::new)?;
    session.roll_back().await.map_err(StoreError::new)?;
    session.give_back().await;
    Ok(answer.is_some())
}
