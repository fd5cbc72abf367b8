//! One key behind each door in turn, and the providers that its steps call.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex},
};

use axum::{
    Extension, Router,
    http::{Method, StatusCode},
    routing::post as route,
};
use futures_util::{FutureExt, future::BoxFuture};
use idem_runtime::{
    Builder, Error, Filter, Idempotency, IdempotencyLayer, MemoryStore, Operation, RecordId,
    RecordInfo, RunError, RunState, Scope, Step, StepFailure, idempotent,
    store::{AnyStore, Store},
};
use idem_tests::{logs::Logs, post, seconds};
use tokio::time::sleep;

/// The error is an HTTP status. To a job, it is only an error.
pub type Outcome<T = String> = Result<T, u16>;

pub const HOUR: u64 = 3600;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Door {
    Attribute,
    Layer,
    Job,
    JobAttribute,
}

#[derive(Clone)]
pub struct Till {
    pub door: Door,
    pub idem: Idempotency,
    store: AnyStore,
    key: Option<&'static str>,
    providers: Arc<Mutex<Providers>>,
}

#[derive(Default)]
struct Providers {
    effects: Vec<String>,
    keys: HashSet<String>,
    down: Vec<String>,
    seconds_to_answer: HashMap<String, u64>,
}

#[derive(Clone)]
struct Work(Arc<dyn Fn(Operation) -> BoxFuture<'static, Outcome> + Send + Sync>);

async fn bare(Extension(work): Extension<Work>, op: Operation) -> Result<String, StatusCode> {
    work.0(op).await.map_err(|status| StatusCode::from_u16(status).unwrap())
}

#[idempotent]
async fn annotated(work: Extension<Work>, op: Operation) -> Result<String, StatusCode> {
    bare(work, op).await
}

#[idempotent(job = "buy", idem = till.idem, key = |till| till.key, fingerprint = || (), operation = op)]
async fn annotated_job(till: &Till, work: Work) -> Result<String, RunError<u16>> {
    work.0(op).await.map_err(RunError::Work)
}

/// Days pass in these tests, which would be thousands of counts.
fn builder(store: &AnyStore) -> Builder {
    Idempotency::builder(store.clone()).count_unfinished(None)
}

/// A till at each door, with a memory store of its own.
pub fn tills() -> impl Iterator<Item = Till> {
    tills_on(MemoryStore::new, |builder| builder)
}

pub fn tills_on<S: Store>(
    store: impl Fn() -> S,
    configure: fn(Builder) -> Builder,
) -> impl Iterator<Item = Till> {
    [Door::Attribute, Door::Layer, Door::Job, Door::JobAttribute].into_iter().map(move |door| {
        // So that a failure's output ends with its door.
        println!("{door:?}");
        let store = AnyStore::new(store());
        let idem = configure(builder(&store)).build();
        Till { door, idem, store, key: Some("k"), providers: Arc::default() }
    })
}

impl Till {
    pub fn is_http(&self) -> bool {
        matches!(self.door, Door::Attribute | Door::Layer)
    }

    /// Another instance of the service.
    pub fn beside(&self) -> Self {
        self.of(builder(&self.store).build())
    }

    pub fn of(&self, idem: Idempotency) -> Self {
        Self { idem, ..self.clone() }
    }

    pub fn with_key(&self, key: &'static str) -> Self {
        Self { key: Some(key), ..self.clone() }
    }

    /// `None` for `Job::run`, which always has a key.
    pub fn without_key(self) -> Option<Self> {
        (self.door != Door::Job).then_some(Self { key: None, ..self })
    }

    /// The work's value or its status, or idem's code, or a spent key's cause.
    pub async fn send<F>(
        &self,
        work: impl Fn(Till, Operation) -> F + Send + Sync + 'static,
    ) -> String
    where
        F: Future<Output = Outcome> + Send + 'static,
    {
        let till = self.clone();
        self.carry(Work(Arc::new(move |op| work(till.clone(), op).boxed()))).boxed().await
    }

    async fn carry(&self, work: Work) -> String {
        let app = match self.door {
            Door::Attribute => {
                Router::new().route("/", route(annotated)).layer(Extension(self.idem.clone()))
            }
            Door::Layer => Router::new()
                .route("/", route(bare))
                .layer(IdempotencyLayer::default_scope(self.idem.clone())),
            Door::Job => {
                let ran = self.idem.job("buy").run(self.key.unwrap(), &(), |op| work.0(op)).await;
                return text_of(ran.map(|ran| ran.value));
            }
            Door::JobAttribute => return text_of(annotated_job(self, work).await),
        };
        let request = self.key.into_iter().fold(post("/"), |request, key| request.key(key));
        let reply = request.extension(work).send(&app).await;
        match reply.code() {
            Some(code) => reply.json()["cause"].as_str().map_or(code, str::to_owned),
            None if reply.status.is_success() => reply.text().to_owned(),
            None => reply.status.as_u16().to_string(),
        }
    }

    /// A run that has these steps, and then ends with this status.
    pub async fn run(&self, names: &'static str, status: u16) -> String {
        self.send(move |till, op| async move {
            for name in names.split_whitespace() {
                till.step(&op, name).await?;
            }
            if status == 200 { done() } else { Err(status) }
        })
        .await
    }

    /// These providers refuse from now on, and all others work.
    pub fn take_down(&self, names: &str) {
        self.providers.lock().unwrap().down = names.split_whitespace().map(Into::into).collect();
    }

    pub fn slow_down(&self, name: &str, seconds: u64) {
        self.providers.lock().unwrap().seconds_to_answer.insert(name.into(), seconds);
    }

    /// A provider that acts once for each key. It gives its name.
    pub async fn call(&self, name: &str, key: String) -> Outcome {
        let delay = self.providers.lock().unwrap().seconds_to_answer.get(name).copied();
        if let Some(delay) = delay {
            sleep(seconds(delay)).await;
        }
        let mut providers = self.providers.lock().unwrap();
        if providers.down.iter().any(|down| down == name) {
            return Err(502);
        }
        if providers.keys.insert(key) {
            providers.effects.push(name.into());
        }
        Ok(name.into())
    }

    /// A provider that takes no key, and acts each time.
    pub async fn call_without_key(&self, name: &str) -> Outcome {
        self.call(name, fastrand::u128(..).to_string()).await
    }

    pub fn effects(&self) -> String {
        self.providers.lock().unwrap().effects.join(" ")
    }

    pub async fn step(&self, op: &Operation, name: &str) -> Outcome {
        op.step(name, |step| self.call(name, step.key())).await
    }

    pub async fn try_step(&self, op: &Operation, name: &str) -> Result<String, StepFailure> {
        op.try_step(name, |step| self.call(name, step.key())).await
    }

    pub async fn step_at_most_once(&self, op: &Operation, name: &str) -> Outcome {
        op.step_at_most_once(name, |_: Step| self.call_without_key(name)).await
    }

    pub fn id(&self) -> RecordId {
        let key = self.key.unwrap();
        match self.is_http() {
            true => RecordId::route(Scope::principal("Bearer first"), Method::POST, "/", key),
            false => RecordId::job(Scope::shared(), "buy", key),
        }
    }

    pub async fn record(&self) -> RecordInfo {
        self.idem.lookup(&self.id()).await.unwrap().unwrap()
    }

    /// As `lookup` tells it. A listing must agree, and have the record under no other state.
    pub async fn state(&self) -> Option<RunState> {
        use RunState::*;
        let state = self.idem.lookup(&self.id()).await.unwrap().map(|record| record.state);
        for wanted in [Running, InDoubt, Parked, Failed, Free, Spent, Completed, Unfinished] {
            let (mut listing, mut listed) = (self.idem.list(Filter::new().state(wanted)), 0);
            while let Some(page) = listing.next_page().await.unwrap() {
                listed += page.len();
            }
            let is_included = wanted == Unfinished && matches!(state, Some(InDoubt | Parked));
            assert_eq!(listed > 0, state == Some(wanted) || is_included, "{state:?} as {wanted:?}");
        }
        state
    }
}

pub fn done() -> Outcome {
    Ok("done".into())
}

pub fn has_line(logs: &Logs, parts: &[&str]) -> bool {
    logs.text().lines().any(|line| parts.iter().all(|part| line.contains(part)))
}

fn text_of(ran: Result<String, RunError<u16>>) -> String {
    match ran {
        Ok(value) => value,
        Err(RunError::Work(status)) => status.to_string(),
        Err(RunError::Idempotency(Error::NotReplayable { cause, .. })) => cause.code().into(),
        Err(RunError::Idempotency(error)) => error.code().into(),
    }
}
