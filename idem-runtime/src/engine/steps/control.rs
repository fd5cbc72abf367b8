//! How steps, which may be in any task, and their run tell each other what is going on.

use std::{
    future::poll_fn,
    pin::pin,
    sync::Mutex,
    task::{Poll, Waker},
};

use tokio::sync::Notify;

use super::roster::Roster;
use crate::{
    model::{Error, steps::History},
    support::lock,
};

#[derive(Default)]
pub(in crate::engine) struct Control {
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
pub(in crate::engine) struct State {
    pub(in crate::engine) roster: Roster,
    /// A step of this run or an earlier one may have had an effect.
    pub(in crate::engine) has_effects: bool,
    /// The run's own transaction has begun, and stays open to its end.
    pub(in crate::engine) is_in_transaction: bool,
    /// A step's transaction is open.
    pub(in crate::engine) is_in_step_transaction: bool,
    /// Writes and rollbacks that are on their way, each in a task of its own.
    pub(in crate::engine) errands: usize,
    /// The work has returned or was dropped.
    pub(in crate::engine) is_over: bool,
    /// A provider key has been handed out.
    pub(in crate::engine) gave_key: bool,
    /// A step was about to leave the recorded path. This is the run's answer, whatever it returns.
    pub(in crate::engine) strayed: Option<Error>,
    /// A run without a key has said what a keyed one would refuse.
    pub(in crate::engine) has_warned: bool,
    halt: Option<Error>,
    run_waker: Option<Waker>,
}

impl State {
    pub(in crate::engine) fn is_halted(&self) -> bool {
        self.halt.is_some()
    }
}

impl Control {
    pub(in crate::engine) fn new(history: History, has_effects: bool) -> Self {
        let roster = Roster::resuming(history);
        Self {
            state: Mutex::new(State { roster, has_effects, ..State::default() }),
            changed: Notify::new(),
        }
    }

    /// For what nobody waits on.
    pub(in crate::engine) fn with<T>(&self, access: impl FnOnce(&mut State) -> T) -> T {
        access(&mut lock(&self.state))
    }

    pub(in crate::engine) fn announce<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let changed = self.with(change);
        self.changed.notify_waiters();
        changed
    }

    /// Tries `attempt` now and after each announcement, until it gives something.
    pub(in crate::engine) async fn until<T>(
        &self,
        mut attempt: impl FnMut(&mut State) -> Option<T>,
    ) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = self.with(&mut attempt) {
                return found;
            }
            changed.await;
        }
    }

    /// Has the run dropped, with `error` as its answer. The first error counts.
    pub(in crate::engine) fn halt(&self, error: Error) {
        let waker = self.with(|state| {
            state.halt.get_or_insert(error);
            state.run_waker.take()
        });
        waker.inspect(Waker::wake_by_ref);
    }

    /// A step that cannot go on has nothing to return, so it waits to be dropped with its run. In a
    /// task or a stream that outlives the run, it unwinds instead.
    pub(in crate::engine) async fn never<T>(&self) -> T {
        self.until(|state| state.is_over.then_some(())).await;
        tracing::error!(
            "a step has outlived its run, so its task ends here: finish every step before returning"
        );
        if cfg!(panic = "unwind") {
            std::panic::resume_unwind(Box::new("a step has outlived its run"));
        }
        std::future::pending().await
    }

    /// Polls `work` until it returns or a step halts the run.
    pub(in crate::engine) async fn watch<T>(
        &self,
        work: impl Future<Output = T>,
    ) -> Result<T, Error> {
        /// Declared before the work, so that the work is dropped first.
        struct Over<'a>(&'a Control);
        impl Drop for Over<'_> {
            fn drop(&mut self) {
                self.0.announce(|state| state.is_over = true);
            }
        }
        let _over = Over(self);
        let mut work = pin!(work);
        poll_fn(|context| {
            let halted = |state: &mut State| state.halt.clone().map_or(Ok(()), Err);
            self.with(halted)?;
            let poll = work.as_mut().poll(context);
            self.with(|state| {
                match (poll.is_pending(), &state.strayed) {
                    (true, _) => state.run_waker = Some(context.waker().clone()),
                    (false, Some(strayed)) => return Err(strayed.clone()),
                    (false, None) => {}
                }
                halted(state)
            })?;
            poll.map(Ok::<_, Error>) as Poll<Result<T, Error>>
        })
        .await
    }
}
