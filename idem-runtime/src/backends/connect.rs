//! Chooses a store by its URL.

use super::{IfMissing, memory::MemoryStore};
use crate::store::{AnyStore, StoreError};

/// Connects to a store that is behind a feature, or says which feature to turn on.
macro_rules! optional {
    ($base:literal, $feature:literal, $store:ty, $url:expr, $if_missing:expr) => {{
        #[cfg(feature = $base)]
        let store = <$store>::connect_to($url, $if_missing).await.map(AnyStore::new);
        #[cfg(not(feature = $base))]
        let store = Err(StoreError::new(concat!(
            "this store is not in the build: turn on the feature `",
            $feature,
            "` of idem-runtime"
        )));
        store
    }};
}

impl AnyStore {
    /// Connects to the store at `url`, as [`Idempotency::connect`](crate::Idempotency::connect)
    /// does.
    ///
    /// # Errors
    ///
    /// If the URL is wrong, its store's feature is off, or the server cannot be reached. The
    /// error never holds the password.
    pub async fn connect(url: &str) -> Result<Self, StoreError> {
        Self::connect_to(url, IfMissing::Create).await
    }

    /// As [`connect`](Self::connect), for a tool that must find the store that a service uses. It
    /// creates no file and no table. It also connects to a Redis that `connect` refuses, so that
    /// `doctor` can report why, but claims no key there.
    ///
    /// # Errors
    ///
    /// Also if the file or the tables are missing, and for `memory:`.
    pub async fn connect_existing(url: &str) -> Result<Self, StoreError> {
        Self::connect_to(url, IfMissing::Fail).await
    }

    async fn connect_to(url: &str, if_missing: IfMissing) -> Result<Self, StoreError> {
        let (scheme, rest) = url.trim().split_once(':').unwrap_or_default();
        let scheme = scheme.to_ascii_lowercase();
        let url = format!("{scheme}:{rest}");
        match scheme.as_str() {
            "memory" if if_missing == IfMissing::Fail => Err(StoreError::new(
                "a memory store is inside its service's process, so nothing else can connect to it",
            )),
            "memory" if url == "memory:" || url == "memory://" => Ok(Self::new(MemoryStore::new())),
            "sqlite" => {
                optional!("sqlite-base", "sqlite", super::sqlite::SqliteStore, &url, if_missing)
            }
            "postgres" | "postgresql" => {
                optional!(
                    "postgres-base",
                    "postgres",
                    super::postgres::PostgresStore,
                    &url,
                    if_missing
                )
            }
            "redis" | "rediss" | "redis+cluster" | "rediss+cluster" | "redis+sentinel"
            | "rediss+sentinel" => {
                optional!("redis-base", "redis", super::redis::RedisStore, &url, if_missing)
            }
            // Nothing is quoted: in a URL that is this wrong, any part could be the password.
            _ => Err(StoreError::new(
                "the URL names no known store: write `memory:`, or start it with `sqlite://`, `redis://`, `rediss://` or `postgres://`",
            )),
        }
    }
}
