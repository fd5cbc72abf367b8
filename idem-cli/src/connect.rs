//! Reaches the service's store, with the service's keys.

use std::{env, time::Duration};

use clap::Args;
use idem_runtime::{Builder, EncryptionKey, Idempotency, store::AnyStore};

use crate::failure::{Exit, Failure};

/// No option takes the keys: other users of a machine can read a command line.
const KEYS_VARIABLE: &str = "IDEM_ENCRYPTION_KEYS";
/// The service's own limit is not known here.
const LARGEST_RESULT: usize = 64 << 20;
const STORE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct StoreOptions {
    /// The store, as the service has it: postgres://, sqlite:// or redis://
    #[arg(long, global = true, env = "IDEM_STORE", hide_env_values = true, value_name = "URL")]
    #[arg(help_heading = "Global options")]
    store: Option<String>,
}

impl StoreOptions {
    pub fn url(&self) -> Result<&str, Failure> {
        let url = self.store.as_deref().map(str::trim).filter(|url| !url.is_empty());
        url.ok_or_else(|| {
            Exit::Usage.because("give the store's URL in IDEM_STORE, or with --store")
        })
    }

    pub async fn open(&self) -> Result<Idempotency, Failure> {
        self.builder().await.map(Builder::build)
    }

    pub async fn builder(&self) -> Result<Builder, Failure> {
        let mut keys = keys()?.into_iter();
        let store = AnyStore::connect_existing(self.url()?).await;
        let builder = Idempotency::builder(store.map_err(|error| Exit::Failed.because(error))?)
            .count_unfinished(None)
            .store_timeout(STORE_TIMEOUT)
            .response_limit(LARGEST_RESULT)
            .store_set_cookie(true);
        Ok(match keys.next() {
            Some(current) => builder.encryption(current, keys),
            None => builder,
        })
    }
}

/// The current one comes first.
pub fn keys() -> Result<Vec<EncryptionKey>, Failure> {
    let text = env::var_os(KEYS_VARIABLE).unwrap_or_default();
    let text = text.to_string_lossy();
    let keys = text.split([',', ' ', '\n']).filter(|key| !key.trim().is_empty()).map(str::parse);
    keys.collect::<Result<_, _>>()
        .map_err(|error| Exit::Usage.because(format!("{KEYS_VARIABLE} is wrong: {error}")))
}
