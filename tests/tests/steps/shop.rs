//! One job's key, and the effects that its runs have had.

use std::{
    fmt::Debug,
    future::pending,
    sync::{Arc, Mutex},
};

use idem_runtime::{
    Builder, Error, Idempotency, MemoryStore, Operation, RecordId, RunError, RunState, Scope, Step,
    StepState, store::Store,
};
use idem_tests::{eventually, seconds};
use tokio::sync::Notify;

pub type Attempted<T> = Result<T, RunError<&'static str>>;

#[derive(Clone)]
pub struct Shop {
    pub idem: Idempotency,
    effects: Arc<Mutex<Vec<String>>>,
    is_stuck: Arc<Notify>,
}

impl Shop {
    pub fn on(store: impl Store) -> Self {
        Self::with(store, |builder| builder)
    }

    pub fn in_memory() -> Self {
        Self::on(MemoryStore::new())
    }

    pub fn with(store: impl Store, configure: impl FnOnce(Builder) -> Builder) -> Self {
        let idem = configure(Idempotency::builder(store).store_timeout(seconds(30))).build();
        Self { idem, effects: Arc::default(), is_stuck: Arc::default() }
    }

    /// Another instance, whose effects are noted together with this one's.
    pub fn beside(&self, store: impl Store) -> Self {
        Self { effects: Arc::clone(&self.effects), ..Self::on(store) }
    }

    pub async fn run<F>(&self, work: impl FnOnce(Operation) -> F) -> Attempted<Vec<usize>>
    where
        F: Future<Output = Result<Vec<usize>, &'static str>>,
    {
        Ok(self.idem.job("buy").run("k", &1, work).await?.value)
    }

    /// The same key, for another request.
    pub async fn run_another(&self) -> Attempted<()> {
        self.idem.job("buy").run("k", &2, async |_| Ok(())).await.map(|ran| ran.value)
    }

    /// Runs `work` until it reaches [`stuck`](Self::stuck), and drops it there.
    pub async fn crash<F>(&self, work: impl FnOnce(Operation) -> F)
    where
        F: Future<Output = Result<Vec<usize>, &'static str>>,
    {
        tokio::select! {
            ended = self.run(work) => panic!("it ended before its crash: {ended:?}"),
            () = self.until_stuck() => {}
        }
        self.idem.drain().await;
    }

    pub async fn stuck<T>(&self) -> T {
        self.is_stuck.notify_one();
        pending().await
    }

    pub async fn until_stuck(&self) {
        self.is_stuck.notified().await;
    }

    /// Notes an effect, and returns a number that no other effect has.
    pub fn effect(&self, name: impl ToString) -> usize {
        let mut effects = self.effects.lock().unwrap();
        effects.push(name.to_string());
        effects.len()
    }

    pub fn effects(&self) -> String {
        self.effects.lock().unwrap().join(" ")
    }

    /// A step with one effect, noted with a `?` if it may have run before.
    pub async fn step(&self, op: &Operation, name: &str) -> Result<usize, &'static str> {
        op.step(name, async |step| Ok(self.effect_of(name, &step))).await
    }

    pub fn effect_of(&self, name: &str, step: &Step) -> usize {
        self.effect(format!("{name}{}", if step.may_have_run() { "?" } else { "" }))
    }

    pub async fn steps(&self, op: &Operation, names: &str) -> Result<Vec<usize>, &'static str> {
        let mut values = Vec::new();
        for name in names.split(' ') {
            values.push(self.step(op, name).await?);
        }
        Ok(values)
    }

    /// A run that has these steps and nothing else.
    pub async fn finish(&self, names: &str) -> Attempted<Vec<usize>> {
        self.run(async |op| self.steps(&op, names).await).await
    }

    /// A run that fails after these steps.
    pub async fn fail_after(&self, names: &str) {
        let failed = self.run(async |op| self.steps(&op, names).await.and(Err("told to"))).await;
        assert_eq!(code(failed), "told to");
    }

    pub fn id() -> RecordId {
        RecordId::job(Scope::shared(), "buy", "k")
    }

    pub async fn look(&self) -> Option<(RunState, Vec<(String, StepState)>)> {
        let record = self.idem.lookup(&Self::id()).await.unwrap()?;
        Some((record.state, record.steps.into_iter().map(|step| (step.name, step.state)).collect()))
    }

    pub async fn until_its_lease_ends(&self) {
        let has_ended = async || self.look().await.filter(|seen| seen.0 != RunState::Running);
        eventually("the lease ends", has_ended).await;
    }
}

/// The work's own error, or idem's code, or a spent key's cause.
#[track_caller]
pub fn code<T: Debug>(attempted: Attempted<T>) -> &'static str {
    match attempted.unwrap_err() {
        RunError::Work(error) => error,
        RunError::Idempotency(Error::NotReplayable { cause, .. }) => cause.code(),
        RunError::Idempotency(error) => error.code(),
    }
}

#[track_caller]
pub fn assert_misuse<T: Debug>(attempted: Attempted<T>, advice: &str) {
    let error = attempted.unwrap_err();
    let is_misuse = matches!(error, RunError::Idempotency(Error::NotConfigured { .. }));
    assert!(is_misuse && error.to_string().contains(advice), "{error:?}");
}
