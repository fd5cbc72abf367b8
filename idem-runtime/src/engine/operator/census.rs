//! Counts the store's unfinished operations from time to time.
//!
//! The process that left one may be dead, so every instance looks for itself.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{StreamExt, stream};
use tokio::time::Instant;

use super::inspect::Pages;
use crate::{
    engine::{
        Engine,
        telemetry::{self, Unfinished},
    },
    model::{RunState, StoreError},
    store::{Query, RecordState, Store},
    support::alarm::{Alarm, Chore, Tick},
};

const USUAL_PAUSE: Duration = Duration::from_mins(1);
/// A pause is at least this many times as long as the count before it, which bounds the load.
const REST_PER_WORK: u32 = 100;
const LOOKS_AT_ONCE: usize = 8;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum Pace {
    #[default]
    Adaptive,
    Every(Duration),
    Never,
}

pub(crate) struct Census {
    pace: Pace,
    has_started: AtomicBool,
    has_seen_steps: AtomicBool,
    has_failed: AtomicBool,
    alarm: Alarm,
}

impl Census {
    pub(crate) fn new(pace: Pace) -> Self {
        let no = || AtomicBool::new(false);
        Self {
            pace,
            has_started: no(),
            has_seen_steps: no(),
            has_failed: no(),
            alarm: Alarm::new(),
        }
    }

    fn next_count(&self, last_took: Duration) -> Tick {
        self.alarm.now().plus(match self.pace {
            Pace::Adaptive => USUAL_PAUSE.max(last_took * REST_PER_WORK),
            Pace::Every(pause) => pause,
            Pace::Never => Duration::MAX,
        })
    }
}

impl Engine {
    /// A store inside this process has nothing to count until a run here leaves something, so a
    /// service that never does pays for no task.
    pub(in crate::engine) fn open_census(self: &Arc<Self>) {
        if !self.store.inner.__is_in_this_process() || matches!(self.census.pace, Pace::Every(_)) {
            self.note_unfinished();
        }
    }

    /// The engine may have been built outside a runtime, or have outlived one.
    pub(in crate::engine) fn keep_census_going(self: &Arc<Self>) {
        if self.census.has_started.load(Relaxed) {
            self.run_by(Tick::NEVER);
        }
    }

    pub(in crate::engine) fn note_unfinished(self: &Arc<Self>) {
        if !matches!(self.census.pace, Pace::Never) && !self.census.has_started.swap(true, Relaxed)
        {
            self.run_by(self.census.next_count(Duration::ZERO));
        }
    }

    /// A store that cannot list is worth a warning only now, so the count is tried once more.
    pub(in crate::engine) fn note_step(self: &Arc<Self>) {
        let census = &self.census;
        if !census.has_seen_steps.swap(true, Relaxed) && census.has_failed.load(Relaxed) {
            self.run_by(census.next_count(Duration::ZERO));
        }
    }

    async fn count_unfinished(&self) -> Result<Unfinished, StoreError> {
        let mut count = Unfinished::default();
        let mut pages = Pages::new(Query::in_state(Some(RunState::Unfinished)));
        while let Some(page) = pages.next(self).await? {
            let vacant =
                page.iter().filter(|listed| listed.record.state == RecordState::LeaseEnded);
            let looks = Vec::from_iter(vacant.map(|listed| self.glance(listed)));
            let mut looks = stream::iter(looks).buffer_unordered(LOOKS_AT_ONCE);
            while let Some(look) = looks.next().await {
                if let Some(data) = look? {
                    count.add(&data);
                }
            }
        }
        Ok(count)
    }
}

impl Chore for Engine {
    fn alarm(&self) -> &Alarm {
        &self.census.alarm
    }

    async fn run(self: &Arc<Self>) -> Tick {
        let (census, started) = (&self.census, Instant::now());
        let count = self.count_unfinished().await;
        let had_failed = census.has_failed.swap(count.is_err(), Relaxed);
        match count {
            Ok(count) => {
                count.report();
                census.next_count(started.elapsed())
            }
            Err(error) if error.is_unsupported() => {
                if census.has_seen_steps.load(Relaxed) {
                    telemetry::census_failed(&error);
                }
                Tick::NEVER
            }
            Err(error) => {
                if !had_failed {
                    telemetry::census_failed(&error);
                }
                census.next_count(Duration::ZERO)
            }
        }
    }
}
