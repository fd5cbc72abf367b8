//! The operations that this instance has lately found due and could not run.

use std::{
    collections::HashMap,
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::Instant;

use crate::{engine::telemetry, model::StorageKey, support::lock};

/// One that has not come back for this long was run by another instance.
const MEMORY: Duration = Duration::from_mins(1);
/// Bounds the memory and the log.
const MOST: usize = 1000;

#[derive(Default)]
pub(super) struct Miswiring {
    /// When each was last seen, and what was wrong.
    seen: Mutex<HashMap<StorageKey, (Instant, String)>>,
    /// Its share of the gauge, which a process's other resumers add to.
    published: AtomicUsize,
}

impl Miswiring {
    pub(super) fn note(&self, key: &StorageKey, problem: String) {
        let mut seen = lock(&self.seen);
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
        lock(&self.seen).remove(key);
    }

    pub(super) fn publish(&self) {
        let mut seen = lock(&self.seen);
        seen.retain(|_, (last, _)| last.elapsed() < MEMORY);
        telemetry::miswired_count(self.published.swap(seen.len(), Relaxed), seen.len());
    }

    #[cfg(feature = "testing")]
    pub(super) fn any(&self) -> Option<String> {
        lock(&self.seen).values().next().map(|(_, problem)| problem.clone())
    }
}

impl Drop for Miswiring {
    fn drop(&mut self) {
        telemetry::miswired_count(*self.published.get_mut(), 0);
    }
}
