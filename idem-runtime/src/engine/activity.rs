//! Counts the work that a graceful shutdown waits for.

use std::{
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use tokio::sync::Notify;

use super::Engine;

#[derive(Default)]
pub(super) struct Activity {
    count: AtomicUsize,
    has_waiters: std::sync::atomic::AtomicBool,
    idle: Notify,
}

impl Activity {
    pub(super) async fn until_idle(&self) {
        self.has_waiters.store(true, SeqCst);
        loop {
            let idle = self.idle.notified();
            if self.count.load(SeqCst) == 0 {
                return;
            }
            idle.await;
        }
    }
}

/// A handle to the engine that keeps it from draining.
pub(super) struct Busy(Arc<Engine>);

impl Busy {
    pub(super) fn new(engine: &Arc<Engine>) -> Self {
        engine.activity.count.fetch_add(1, SeqCst);
        Self(Arc::clone(engine))
    }
}

impl Deref for Busy {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        &self.0
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let activity = &self.0.activity;
        if activity.count.fetch_sub(1, SeqCst) == 1 && activity.has_waiters.load(SeqCst) {
            activity.idle.notify_waiters();
        }
    }
}
