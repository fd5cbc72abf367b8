//! One sleeping task for many deadlines. It starts on demand and ends with its owner.

use std::{
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    thread::{self, Thread},
    time::Duration,
};

use tokio::{
    runtime::{Handle, RuntimeFlavor},
    sync::Notify,
    time::Instant,
};

use super::{lock, task};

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
            state.announce_change();
        }
        if !state.watched.load(SeqCst) && !state.watched.swap(true, SeqCst) {
            Watcher(Arc::clone(state)).start(Arc::downgrade(self));
        }
    }
}

pub(crate) struct Alarm(Arc<State>);

struct State {
    epoch: Instant,
    due: AtomicU64,
    changed: Notify,
    watched: AtomicBool,
    timer: Timer,
    /// The thread that keeps the time, while there is one.
    thread: Mutex<Option<Thread>>,
}

#[derive(PartialEq)]
enum Timer {
    Tokios,
    OwnThread,
}

impl State {
    fn announce_change(&self) {
        match &*lock(&self.thread) {
            Some(thread) => thread.unpark(),
            None => self.changed.notify_one(),
        }
    }

    fn due_at(&self) -> Option<Instant> {
        let due = Some(self.due.load(SeqCst)).filter(|due| *due != Tick::NEVER.0)?;
        self.epoch.checked_add(Duration::from_micros(due))
    }

    async fn ring<C: Chore>(&self, chore: Arc<C>) {
        self.due.store(Tick::NEVER.0, SeqCst);
        let next = chore.run().await;
        self.due.fetch_min(next.0, SeqCst);
    }
}

impl Alarm {
    pub(crate) fn new() -> Self {
        Self::with(Timer::Tokios)
    }

    /// An alarm that rings even while a task blocks one of the runtime's workers.
    ///
    /// If that worker was the last to watch the runtime's timers and sockets, they all stand still
    /// until another worker is woken from outside. So a thread keeps this alarm's time, and the
    /// tasks that its chore spawns do the waking. A runtime with one thread gets a plain alarm.
    pub(crate) fn punctual() -> Self {
        Self::with(Timer::OwnThread)
    }

    fn with(timer: Timer) -> Self {
        Self(Arc::new(State {
            timer,
            thread: Mutex::default(),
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
    fn start<C: Chore>(self, chore: Weak<C>) {
        let runtime = Handle::try_current().ok().filter(|runtime| {
            self.0.timer == Timer::OwnThread
                && runtime.runtime_flavor() == RuntimeFlavor::MultiThread
        });
        if let Some(runtime) = runtime {
            let (state, chore) = (Arc::clone(&self.0), Weak::clone(&chore));
            let mut slot = lock(&self.0.thread);
            let builder = thread::Builder::new().name("idem-alarm".to_owned());
            match builder.spawn(move || keep_time(&state, &chore, &runtime)) {
                Ok(handle) => *slot = Some(handle.thread().clone()),
                Err(error) => tracing::warn!(%error, "cannot start a thread; using tokio's timer"),
            }
        }
        task::spawn(self.watch(chore));
    }

    /// Beside a thread, this only waits for the end of the owner or of the runtime.
    async fn watch<C: Chore>(self, chore: Weak<C>) {
        let has_thread = lock(&self.0.thread).is_some();
        while chore.strong_count() > 0 {
            let due_at = self.0.due_at().filter(|_| !has_thread);
            tokio::select! {
                biased;
                () = self.0.changed.notified() => continue,
                () = async { tokio::time::sleep_until(due_at.unwrap_or(self.0.epoch)).await }, if due_at.is_some() => {}
            }
            let Some(chore) = chore.upgrade() else { return };
            self.0.ring(chore).await;
        }
    }
}

fn keep_time<C: Chore>(state: &State, chore: &Weak<C>, runtime: &Handle) {
    let this = thread::current().id();
    while lock(&state.thread).as_ref().is_some_and(|thread| thread.id() == this) {
        match state.due_at().map(|due_at| due_at.saturating_duration_since(Instant::now())) {
            None => thread::park(),
            Some(Duration::ZERO) => {
                let Some(chore) = chore.upgrade() else { return };
                runtime.block_on(state.ring(chore));
            }
            Some(left) => thread::park_timeout(left),
        }
    }
}

impl Drop for Watcher {
    /// The owner may outlive the runtime that watched for it. Then the next runtime takes over.
    fn drop(&mut self) {
        lock(&self.0.thread).take().inspect(Thread::unpark);
        self.0.watched.store(false, SeqCst);
    }
}
