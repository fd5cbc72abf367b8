//! One sleeping task for many deadlines. It starts on demand and ends with its owner.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use tokio::{sync::Notify, time::Instant};

use super::task;

/// Microseconds since an alarm was made, on tokio's clock.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tick(pub(crate) u64);

impl Tick {
    pub(crate) const NEVER: Self = Self(u64::MAX);

    pub(crate) fn plus(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_micros().try_into().unwrap_or(u64::MAX)))
    }
}

pub(crate) trait Chore: Send + Sync + 'static {
    fn alarm(&self) -> &Alarm;

    /// Does what is due, and says when there is more.
    fn run(self: &Arc<Self>) -> impl Future<Output = Tick> + Send;

    /// Has [`run`](Self::run) called no later than `tick`.
    fn run_by(self: &Arc<Self>, tick: Tick)
    where
        Self: Sized,
    {
        let state = &self.alarm().0;
        if tick.0 < state.due.load(SeqCst) && tick.0 < state.due.fetch_min(tick.0, SeqCst) {
            state.changed.notify_one();
        }
        if !state.watched.load(SeqCst) && !state.watched.swap(true, SeqCst) {
            task::spawn(Watcher(Arc::clone(state)).watch(Arc::downgrade(self)));
        }
    }
}

pub(crate) struct Alarm(Arc<State>);

struct State {
    epoch: Instant,
    due: AtomicU64,
    changed: Notify,
    watched: AtomicBool,
}

impl Alarm {
    pub(crate) fn new() -> Self {
        Self(Arc::new(State {
            epoch: Instant::now(),
            due: AtomicU64::new(Tick::NEVER.0),
            changed: Notify::new(),
            watched: AtomicBool::new(false),
        }))
    }

    pub(crate) fn now(&self) -> Tick {
        self.tick(Instant::now())
    }

    pub(crate) fn tick(&self, instant: Instant) -> Tick {
        Tick(0).plus(instant.saturating_duration_since(self.0.epoch))
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        self.0.changed.notify_one();
    }
}

struct Watcher(Arc<State>);

impl Watcher {
    async fn watch<C: Chore>(self, chore: Weak<C>) {
        while chore.strong_count() > 0 {
            tokio::select! {
                biased;
                () = self.0.changed.notified() => continue,
                () = self.until_due() => {}
            }
            let Some(chore) = chore.upgrade() else { return };
            self.0.due.store(Tick::NEVER.0, SeqCst);
            let next = chore.run().await;
            self.0.due.fetch_min(next.0, SeqCst);
        }
    }

    async fn until_due(&self) {
        let due = Tick(self.0.due.load(SeqCst));
        match self.0.epoch.checked_add(Duration::from_micros(due.0)) {
            Some(instant) if due != Tick::NEVER => tokio::time::sleep_until(instant).await,
            _ => std::future::pending().await,
        }
    }
}

impl Drop for Watcher {
    /// The owner may outlive the runtime that watched for it. Then the next runtime takes over.
    fn drop(&mut self) {
        self.0.watched.store(false, SeqCst);
    }
}
