//! The suite that every [`Store`] must pass.
//!
//! ```
//! # use idem_runtime::{MemoryStore, store::conformance};
//! # #[tokio::main] async fn main() {
//! conformance::check(MemoryStore::new()).await.unwrap();
//! # }
//! ```
//!
//! It takes a few seconds. Its keys are random and begin with `idem-conformance:`, so the store
//! need not be empty, and its records expire within a few minutes.

mod checks;
mod due;
mod operator;
mod steps;
pub(crate) mod subject;

use std::fmt;

use futures_util::future::join_all;

use super::{AnyStore, Store};

/// Runs every check on `store`.
///
/// # Errors
///
/// Each rule that the store broke.
pub async fn check(store: impl Store) -> Result<(), Failures> {
    let store = AnyStore::new(store);
    let mut failures = Vec::new();
    for wave in checks::WAVES {
        let runs = wave.iter().map(async |(name, check)| {
            check(subject::Subject::new(store.clone()))
                .await
                .err()
                .map(|problem| (*name, problem.0))
        });
        failures.extend(join_all(runs).await.into_iter().flatten());
    }
    if failures.is_empty() { Ok(()) } else { Err(Failures(failures)) }
}

/// The checks that a store failed. It prints one to a line, also through `unwrap`.
#[derive(Clone)]
pub struct Failures(pub(crate) Vec<(&'static str, String)>);

impl fmt::Display for Failures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the store does not conform:")?;
        self.0.iter().try_for_each(|(check, problem)| write!(f, "\n  {check}: {problem}"))
    }
}

impl fmt::Debug for Failures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Failures {}
