//! What a handler's `Operation` and `Tx` share with the engine.
//!
//! They are extracted before the key is claimed, so they get this empty and the engine fills it.
#![cfg_attr(not(any(feature = "postgres-base", feature = "sqlite-base")), allow(dead_code))]

use std::{
    mem,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use super::{Control, Journal};
use crate::{
    engine::{Engine, attempt::Attempt, decide::Trail, telemetry},
    model::{
        Error, StoreError,
        identity::Key,
        provider_keys::Seed,
        steps::{History, StepName},
        time::UnixTime,
    },
    store::transaction::{Commit, Fence, FencedWrite, OpenTransaction},
    support::lock,
};

#[derive(Default)]
pub(crate) struct Context {
    /// The work has an `Operation` or a `Tx`, or may get one.
    can_take_steps: AtomicBool,
    run: OnceLock<Box<Run>>,
    transaction: Mutex<Transaction>,
}

/// The facts of one run.
pub(crate) struct Run {
    pub(crate) key: Option<String>,
    pub(crate) is_takeover: bool,
    pub(crate) is_unattended: bool,
    /// Of its operation's first run.
    pub(crate) birth: UnixTime,
    pub(crate) fence: Option<Fence>,
    pub(crate) engine: Arc<Engine>,
    /// `None` without a key.
    pub(in crate::engine) journal: Option<Journal>,
    pub(in crate::engine) control: Control,
    seed: Seed,
}

impl Run {
    pub(in crate::engine) fn keyed(
        engine: &Arc<Engine>,
        key: &Key,
        attempt: &Attempt,
        journal: Journal,
        history: History,
    ) -> Self {
        let (owner, lease, earlier) = (attempt.owner, attempt.policy.lease, attempt.earlier_runs());
        Self {
            key: Some(key.text()),
            is_takeover: earlier.is_some(),
            is_unattended: attempt.is_unattended,
            birth: attempt.data.stamp.birth,
            fence: Some(Fence { owner, lease, store_timeout: engine.store.timeout }),
            engine: Arc::clone(engine),
            journal: Some(journal),
            control: Control::new(history, earlier.is_some_and(|earlier| earlier.has_effects)),
            seed: attempt.data.stamp.seed(&attempt.key),
        }
    }

    pub(in crate::engine) fn unkeyed(engine: &Arc<Engine>) -> Self {
        Self {
            key: None,
            is_takeover: false,
            is_unattended: false,
            birth: UnixTime::now(),
            fence: None,
            engine: Arc::clone(engine),
            journal: None,
            control: Control::default(),
            seed: Seed::random(),
        }
    }

    pub(crate) fn downstream_key(&self, label: &str) -> String {
        self.control.with(|state| state.gave_key = true);
        self.seed.downstream_key(label.as_bytes())
    }

    pub(crate) fn step_key(&self, name: &StepName) -> String {
        self.seed.step_key(name)
    }

    pub(in crate::engine) fn trail(&self) -> Trail {
        self.control.with(|state| Trail {
            has_effects: state.has_effects,
            gave_key: state.gave_key,
            reach: state.roster.reach(),
            doubt: state.roster.doubt(),
        })
    }

    pub(in crate::engine) fn failed_step(&self) -> Option<StepName> {
        self.control.with(|state| state.roster.failed_step().cloned())
    }

    /// The recorded steps that the run did not come to, unless another step's failure explains that.
    pub(in crate::engine) fn missed_steps(&self) -> Vec<StepName> {
        self.control.with(|state| match state.roster.failed_step() {
            Some(_) => Vec::new(),
            None => state.roster.unreached().cloned().collect(),
        })
    }

    /// For a run without a key, so that development shows what production would refuse.
    pub(in crate::engine) fn warn_of_refusal(&self, step: &StepName, error: &Error) {
        let reason = std::error::Error::source(error).unwrap_or(error);
        assert!(
            self.engine.saboteur.is_none(),
            "with a key, the step {:?} would be refused: {reason}",
            step.text()
        );
        if !self.control.with(|state| mem::replace(&mut state.has_warned, true)) {
            telemetry::would_be_refused(step, reason);
        }
    }

    /// No step can run from here on.
    pub(crate) fn note_transaction(&self) {
        self.control.with(|state| state.is_in_transaction = true);
    }

    /// Has the run dropped, with `error` as its answer. It never returns.
    pub(crate) async fn halt<T>(&self, error: Error) -> T {
        self.control.halt(error);
        self.control.never().await
    }

    /// Waits for the writes and rollbacks of steps that did not wait themselves.
    pub(in crate::engine) async fn finish_errands(&self) {
        if self.control.with(|state| state.errands > 0) {
            let are_done = self.control.until(|state| (state.errands == 0).then_some(()));
            Box::pin(tokio::time::timeout(self.engine.store.timeout, are_done)).await.ok();
        }
    }
}

#[derive(Default)]
enum Transaction {
    /// No `Tx` is out, and none has begun a transaction.
    #[default]
    Unused,
    /// The handler has its `Tx`.
    Lent,
    /// The `Tx` is back, with what came of beginning its transaction.
    Returned(Result<Box<dyn OpenTransaction>, StoreError>),
    /// The run is over.
    Closed,
}

impl Context {
    #[cfg(feature = "testing")]
    pub(crate) fn unkeyed(engine: &Arc<Engine>) -> Arc<Self> {
        let context = Self::default();
        context.start(Run::unkeyed(engine));
        Arc::new(context)
    }

    /// A crash inside a first step leaves no trace of it, so the claim must know of this beforehand.
    pub(crate) fn allow_steps(&self) {
        self.can_take_steps.store(true, Relaxed);
    }

    pub(in crate::engine) fn can_take_steps(&self) -> bool {
        self.can_take_steps.load(Relaxed)
    }

    pub(in crate::engine) fn start(&self, run: Run) -> &Run {
        self.run.get_or_init(|| Box::new(run))
    }

    /// `None` until the handler is about to run.
    pub(crate) fn run(&self) -> Option<&Run> {
        self.run.get().map(Box::as_ref)
    }

    /// Whether a `Tx` may be handed out. There is only one transaction.
    pub(crate) fn lend_transaction(&self) -> bool {
        let mut transaction = lock(&self.transaction);
        let is_free = matches!(*transaction, Transaction::Unused);
        if is_free {
            *transaction = Transaction::Lent;
        }
        is_free
    }

    pub(crate) fn is_closed(&self) -> bool {
        matches!(*lock(&self.transaction), Transaction::Closed)
    }

    /// Takes a `Tx` back. After the run, its transaction is dropped instead, which rolls it back.
    pub(crate) fn return_transaction(
        &self,
        begun: Option<Result<Box<dyn OpenTransaction>, StoreError>>,
    ) {
        let mut transaction = lock(&self.transaction);
        if matches!(*transaction, Transaction::Lent) {
            *transaction = begun.map_or(Transaction::Unused, Transaction::Returned);
        }
    }

    pub(crate) fn has_transaction(&self) -> bool {
        matches!(*lock(&self.transaction), Transaction::Lent | Transaction::Returned(_))
    }

    fn take(&self) -> Transaction {
        mem::replace(&mut lock(&self.transaction), Transaction::Closed)
    }

    pub(in crate::engine) fn close(&self) {
        self.take();
    }

    pub(in crate::engine) async fn commit(
        &self,
        write: Option<FencedWrite>,
    ) -> Result<Commit, StoreError> {
        match (self.take(), self.run()) {
            (Transaction::Returned(begun), Some(run)) => {
                run.engine.store.timed("commit", begun?.commit(write)).await
            }
            (Transaction::Unused, _) if write.is_none() => Ok(Commit::Done),
            _ => Err(StoreError::new(
                "the `Tx` outlived its handler: finish with it before returning, and do not move it into a task or a stream",
            )),
        }
    }

    /// `false` if the database did not answer in time. The transaction still never commits.
    pub(in crate::engine) async fn roll_back(&self) -> bool {
        let (Transaction::Returned(Ok(open)), Some(run)) = (self.take(), self.run()) else {
            return true;
        };
        tokio::time::timeout(run.engine.store.timeout, open.roll_back()).await.is_ok()
    }
}
