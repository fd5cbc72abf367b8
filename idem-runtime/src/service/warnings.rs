//! Durations that do not fit together. Each is logged once for a service.

use std::{collections::HashSet, sync::Mutex, time::Duration};

use crate::{engine::Policy, support::lock};

/// Durations can be computed for each call, and must not fill the log or the memory.
const MOST_ODD_POLICIES: usize = 16;

#[derive(Default)]
pub(crate) struct Warnings {
    odd_policies: Mutex<HashSet<[Duration; 2]>>,
}

impl Warnings {
    pub(super) fn check(&self, &Policy { lease, ttl, .. }: &Policy) {
        if lease <= ttl {
            return;
        }
        let mut seen = lock(&self.odd_policies);
        if seen.len() < MOST_ODD_POLICIES && seen.insert([lease, ttl]) {
            drop(seen);
            tracing::warn!(lock_ttl = ?lease, ?ttl, "`lock_ttl` is longer than `ttl`, so a crash blocks a key for longer than a result is kept: shorten `lock_ttl`, or raise `ttl`");
        }
    }
}
