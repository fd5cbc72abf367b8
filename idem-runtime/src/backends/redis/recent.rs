//! The keys that this instance has lately seen completed. A retry of one needs only a read.

use std::sync::Mutex;

use crate::{store::StorageKey, support::lock};

const SLOTS: usize = 1 << 18;

/// Each slot has a mark of the last key that fell on it. A wrong answer costs a round trip at most.
pub(super) struct RecentResults(Mutex<Box<[u16]>>);

impl Default for RecentResults {
    fn default() -> Self {
        Self(Mutex::new(vec![0; SLOTS].into()))
    }
}

/// No mark is zero.
fn slot_and_mark(key: &StorageKey) -> (usize, u16) {
    let [a, b, c, d, e, f, ..] = key.identity;
    (u32::from_le_bytes([a, b, c, d]) as usize % SLOTS, u16::from_le_bytes([e, f]).max(1))
}

impl RecentResults {
    pub(super) fn insert(&self, key: &StorageKey) {
        let (slot, mark) = slot_and_mark(key);
        lock(&self.0)[slot] = mark;
    }

    pub(super) fn remove(&self, key: &StorageKey) {
        lock(&self.0)[slot_and_mark(key).0] = 0;
    }

    pub(super) fn contains(&self, key: &StorageKey) -> bool {
        let (slot, mark) = slot_and_mark(key);
        lock(&self.0)[slot] == mark
    }
}
