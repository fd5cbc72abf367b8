//! The operations that this instance has lately found due and could not run.

use std::{collections::HashMap, sync::Mutex, time::Duration};

use tokio::time::Instant;

use crate::{engine::telemetry, model::StorageKey, support::lock};

/// One that has not come back for this long was run by another instance.
const MEMORY: Duration = Duration::from_mins(1);
/// Bounds the memory and the log.
const MOST: usize = 1000;

/// When each was last seen, and what was wrong.
#[derive(Default)]
pub(super) struct Miswiring(Mutex<HashMap<StorageKey, (Instant, String)>>);

impl Miswiring {
    pub(super) fn note(&self, key: &StorageKey, problem: String) {
        let mut seen = lock(&self.0);
        let is_new = !seen.contains_key(key);
        if is_new && seen.len() >= MOST {
            return;
        }
        if is_new {
            telemetry::miswired(key, &problem);
        }
        seen.insert(key.clone(), (Instant::now(), problem));
    }

    pub(super) fn clear(&self, key: &StorageKey) {
        lock(&self.0).remove(key);
    }

    pub(super) fn publish(&self) {
        let mut seen = lock(&self.0);
        seen.retain(|_, (last, _)| last.elapsed() < MEMORY);
        telemetry::miswired_count(seen.len());
    }

    #[cfg(feature = "testing")]
    pub(super) fn any(&self) -> Option<String> {
        lock(&self.0).values().next().map(|(_, problem)| problem.clone())
    }
}
