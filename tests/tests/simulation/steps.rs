//! One seed's operations with steps, which fail, crash and overtake each other.

use std::{
    collections::{HashMap, HashSet},
    panic::resume_unwind,
    sync::{Arc, Mutex},
};

use fastrand::Rng;
use futures_util::future::{join_all, try_join_all};
use idem_runtime::{Error, Idempotency, Operation, RunError, SpentCause, Step};
use idem_tests::{
    millis, seconds,
    stores::{Call, Fate, Faulty, ModelStore},
};
use tokio::time::{sleep, timeout};

use crate::network::{Claims, LEASE, unreliable, up_to};

const REQUESTS: usize = 60;
const KEYS: u8 = 6;
const STEPS: [&str; 4] = ["a", "b", "c", AT_MOST_ONCE];
const AT_MOST_ONCE: &str = "fax";

/// What has happened under one key.
#[derive(Default)]
struct History {
    /// The request for which a step has begun.
    bound_to: Option<u8>,
    /// The key of each step that has begun.
    begun: HashMap<&'static str, String>,
    /// What a run has been given as each step's result.
    seen: HashMap<&'static str, u64>,
    responses: HashSet<Vec<u64>>,
    violations: Vec<String>,
}

impl History {
    fn expect(&mut self, holds: bool, rule: &str) {
        self.violations.extend((!holds).then(|| rule.to_owned()));
    }

    fn begin(&mut self, request: u8, name: &'static str, step: &Step) {
        let bound_to = *self.bound_to.get_or_insert(request);
        self.expect(bound_to == request, "a key was freed after a step began");
        self.expect(!self.seen.contains_key(name), "a step began after it had a result");
        if let Some(key) = self.begun.insert(name, step.key()) {
            self.expect(key == step.key(), "a step's key changed");
            self.expect(step.may_have_run(), "a step did not know that it may have run");
            self.expect(name != AT_MOST_ONCE, "an at-most-once step ran twice");
        }
    }

    fn see(&mut self, name: &'static str, value: u64) {
        let first = *self.seen.entry(name).or_insert(value);
        self.expect(first == value, "two runs saw different results of a step");
    }
}

#[derive(Clone)]
struct Visit {
    key: u8,
    request: u8,
    seed: u64,
    /// Whether its steps may be slow, fail or panic.
    is_troubled: bool,
    history: Arc<Mutex<History>>,
}

impl Visit {
    async fn step(&self, op: &Operation, name: &'static str, seed: u64) -> Result<u64, ()> {
        let mut random = Rng::with_seed(seed);
        let work = async |step| {
            self.history.lock().unwrap().begin(self.request, name, &step);
            // An operation that is in doubt tests nothing more, so that step is mostly quick.
            if self.is_troubled && (name != AT_MOST_ONCE || random.u8(..3) == 0) {
                self.dawdle(&mut random).await?;
            }
            Ok(seed)
        };
        let value = match name {
            AT_MOST_ONCE => op.step_at_most_once(name, work).await?,
            _ => op.step(name, work).await?,
        };
        self.history.lock().unwrap().see(name, value);
        Ok(value)
    }

    async fn dawdle(&self, random: &mut Rng) -> Result<(), ()> {
        sleep(up_to(random.choice([millis(1), LEASE, LEASE * 2]).unwrap(), random)).await;
        match random.u8(..12) {
            0 => resume_unwind(Box::new(())),
            1..4 => Err(()),
            _ => Ok(()),
        }
    }

    /// As deploys would, each run has the steps in an order of its own, and some together.
    async fn work(&self, op: Operation) -> Result<Vec<u64>, ()> {
        let (mut random, mut names) = (Rng::with_seed(self.seed), STEPS);
        random.shuffle(&mut names[..STEPS.len() - usize::from(self.key.is_multiple_of(2))]);
        let mut values = Vec::new();
        for together in names.chunks(random.usize(1..3)) {
            let steps = together.iter().map(|name| self.step(&op, name, random.u64(..)));
            values.extend(try_join_all(Vec::from_iter(steps)).await?);
            if self.is_troubled {
                self.dawdle(&mut random).await?;
            }
        }
        values.sort_unstable();
        Ok(values)
    }

    async fn send(self, idem: Idempotency) -> Result<(), RunError<()>> {
        let job = idem.job("buy");
        let response = job.run(self.key, &self.request, |op| self.work(op)).await?.value;
        let mut history = self.history.lock().unwrap();
        history.responses.insert(response);
        let is_alone = history.responses.len() == 1;
        history.expect(is_alone, "two responses of a key differ");
        Ok(())
    }
}

/// Returns the rules that were broken.
pub async fn run(seed: u64, store: ModelStore) -> Vec<String> {
    let mut random = Rng::with_seed(seed);
    let instances = [(); 3].map(|()| {
        let network = Faulty::new(store.clone());
        let slow = [None, Some(Call::TakeOver), Some(Call::Renew), Some(Call::AppendStep)];
        unreliable(&network, random.choice(slow).unwrap(), Claims::MayEcho, random.fork());
        let builder = Idempotency::builder(network.clone());
        let builder = builder.lock_ttl(LEASE).max_run(LEASE * 8).wait(seconds(random.u64(..3)));
        (builder.store_timeout(seconds(random.u64(1..8))).build(), network)
    });
    let keys = [(); KEYS as usize].map(|()| Arc::<Mutex<History>>::default());
    let visit = |key: u8, request, seed, is_troubled| {
        let history = Arc::clone(&keys[usize::from(key)]);
        Visit { key, request, seed, is_troubled, history }
    };

    let mut clients = Vec::new();
    for number in 0..REQUESTS {
        // One key after another, so that each has its duplicates close together.
        let key = (number * usize::from(KEYS) / REQUESTS) as u8;
        let visit = visit(key, u8::from(random.u8(..8) == 0), random.u64(..), true);
        let patience = if random.u8(..4) == 0 { up_to(LEASE, &mut random) } else { seconds(600) };
        let idem = instances[random.usize(..3)].0.clone();
        clients.push(tokio::spawn(timeout(patience, visit.send(idem))));
        sleep(up_to(LEASE, &mut random)).await;
    }
    let mut violations = Vec::new();
    for error in join_all(clients).await.into_iter().filter_map(Result::err) {
        violations.extend((!error.into_panic().is::<()>()).then(|| "idem panicked".to_owned()));
    }
    instances.iter().for_each(|(_, network)| network.all(Fate::Pass));
    for (idem, _) in &instances {
        let never = timeout(seconds(600), idem.drain()).await.is_err();
        violations.extend(never.then(|| "an instance never drained".to_owned()));
    }

    sleep(LEASE * 10).await;
    for (key, history) in (0..).zip(&keys) {
        let mut has_ended = false;
        for request in [0, 1] {
            has_ended |= matches!(
                visit(key, request, seed, false).send(instances[0].0.clone()).await,
                Ok(())
                    | Err(RunError::Idempotency(Error::NotReplayable {
                        cause: SpentCause::StepInDoubt,
                        ..
                    }))
            );
        }
        let mut history = history.lock().unwrap();
        history.expect(has_ended, "an operation could neither finish nor was in doubt");
        violations.append(&mut history.violations);
    }
    violations
}
