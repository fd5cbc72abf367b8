//! One seed's service, clients and faults.

use std::{
    collections::HashMap,
    panic::resume_unwind,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Extension, Json, Router,
    http::{Method, StatusCode},
    routing::post as route,
};
use fastrand::Rng;
use idem_runtime::{Idempotency, MemoryStore, RecordId, Scope, idempotent, store::StorageKey};
use idem_tests::{
    Reply, millis, post, seconds,
    stores::{Fate, Faulty, ModelStore},
};
use tokio::time::{sleep, timeout};

use crate::{
    network::{Claims, LEASE, unreliable, up_to},
    referee::Referee,
};

const REQUESTS: usize = 40;
const CALLERS: u8 = 2;
const KEYS: u8 = 3;

/// A caller and a key.
type Slot = (u8, u8);

#[derive(Clone)]
struct Visit {
    slot: Slot,
    amount: u8,
    work: Duration,
    ending: Ending,
    world: Arc<World>,
}

#[derive(Clone, Copy)]
enum Ending {
    Success,
    Failure,
    Panic,
}

struct World {
    referee: Referee,
    storage_keys: HashMap<Slot, StorageKey>,
    runs: Mutex<HashMap<Slot, usize>>,
    replays: Mutex<HashMap<Slot, Reply>>,
}

#[idempotent(scope = |visit| visit.slot.0)]
async fn handler(
    Extension(visit): Extension<Visit>,
    Json(amount): Json<u8>,
) -> (StatusCode, Json<(Slot, u8, usize)>) {
    let Visit { slot, world, .. } = visit;
    world.referee.run_starts(&world.storage_keys[&slot]);
    let run = *world.runs.lock().unwrap().entry(slot).and_modify(|runs| *runs += 1).or_insert(1);
    sleep(visit.work).await;
    match visit.ending {
        Ending::Success => (StatusCode::OK, Json((slot, amount, run))),
        Ending::Failure => (StatusCode::BAD_GATEWAY, Json((slot, amount, run))),
        Ending::Panic => resume_unwind(Box::new(())),
    }
}

fn service(idem: Idempotency) -> Router {
    Router::new().route("/", route(handler)).layer(Extension(idem))
}

fn slots() -> impl Iterator<Item = Slot> {
    (0..CALLERS).flat_map(|caller| (0..KEYS).map(move |key| (caller, key)))
}

/// Learns each slot's storage key from a service of its own.
async fn storage_keys() -> HashMap<Slot, StorageKey> {
    #[idempotent(scope = |caller| caller)]
    async fn note(Extension(caller): Extension<u8>) {}
    let (idem, mut keys) = (Idempotency::new(MemoryStore::new()), HashMap::new());
    let app = Router::new().route("/", route(note)).layer(Extension(idem.clone()));
    for (caller, key) in slots() {
        post("/").key(key.to_string()).extension(caller).send(&app).await;
        let record = idem
            .lookup(&RecordId::route(Scope::new(caller), Method::POST, "/", key.to_string()))
            .await;
        keys.insert((caller, key), record.unwrap().unwrap().storage_key);
    }
    keys
}

impl Visit {
    async fn send(self, app: Router) -> Reply {
        let Self { slot, amount, .. } = self;
        let world = Arc::clone(&self.world);
        let reply = post("/")
            .key(slot.1.to_string())
            .json(amount.to_string())
            .extension(self)
            .send(&app)
            .await;
        if reply.code().is_none() {
            let (its_slot, its_amount, _): (Slot, u8, usize) =
                serde_json::from_slice(&reply.body).unwrap();
            world.referee.expect(
                (its_slot, its_amount) == (slot, amount),
                "a response crossed callers or requests",
            );
        }
        if reply.is_replay() {
            let first =
                world.replays.lock().unwrap().entry(slot).or_insert_with(|| reply.clone()).clone();
            let is_same = (first.status, &first.headers, &first.body)
                == (reply.status, &reply.headers, &reply.body);
            world.referee.expect(is_same, "two replays of a key differ");
        }
        reply
    }
}

/// Returns the rules that were broken.
pub async fn run(seed: u64, store: ModelStore) -> Vec<String> {
    let mut random = Rng::with_seed(seed);
    let referee = Referee::new(store);
    let world = Arc::new(World {
        referee: referee.clone(),
        storage_keys: storage_keys().await,
        runs: Mutex::default(),
        replays: Mutex::default(),
    });
    let is_at_most_once = random.u8(..4) == 0;
    let instances = [(); 3].map(|()| {
        let network = Faulty::new(referee.clone());
        unreliable(&network, None, Claims::MayEcho, random.fork());
        let builder = Idempotency::builder(network.clone())
            .lock_ttl(LEASE)
            .max_run(LEASE * 5)
            .release_on_error(!is_at_most_once);
        let idem = builder
            .store_timeout(seconds(random.u64(1..6)))
            .wait(seconds(random.u64(..3)))
            .max_in_flight(random.usize(2..9))
            .build();
        (service(idem.clone()), idem, network)
    });

    let mut clients = Vec::new();
    for _ in 0..REQUESTS {
        let visit = Visit {
            slot: (random.u8(..CALLERS), random.u8(..KEYS)),
            amount: u8::from(random.u8(..8) == 0),
            work: up_to(random.choice([millis(1), LEASE, LEASE * 6]).unwrap(), &mut random),
            ending: random
                .choice([
                    Ending::Success,
                    Ending::Success,
                    Ending::Failure,
                    Ending::Failure,
                    Ending::Panic,
                ])
                .unwrap(),
            world: Arc::clone(&world),
        };
        let patience = if random.u8(..4) == 0 { up_to(LEASE, &mut random) } else { seconds(600) };
        clients.push(tokio::spawn(timeout(
            patience,
            visit.send(instances[random.usize(..3)].0.clone()),
        )));
        sleep(up_to(LEASE / 2, &mut random)).await;
    }
    for ended in futures_util::future::join_all(clients).await {
        referee.expect(
            !ended.is_err_and(|error| !error.into_panic().is::<()>()),
            "something other than a handler panicked",
        );
    }

    instances.iter().for_each(|(_, _, network)| network.all(Fate::Pass));
    for (_, idem, _) in &instances {
        referee
            .expect(timeout(seconds(600), idem.drain()).await.is_ok(), "an instance never drained");
    }
    sleep(LEASE * 10).await;
    for slot in slots() {
        let mut answers = Vec::new();
        for amount in [0, 1] {
            let visit = Visit {
                slot,
                amount,
                work: millis(0),
                ending: Ending::Success,
                world: Arc::clone(&world),
            };
            answers.push(visit.send(instances[0].0.clone()).await.code());
        }
        answers.retain(|code| code.as_deref() != Some("key_reused"));
        let is_settled = matches!(&answers[..], [answer] if answer.as_deref().is_none_or(|code| code == "not_replayable"));
        referee.expect(is_settled, "a key ended neither usable nor spent");
    }
    let most_runs = world.runs.lock().unwrap().values().copied().max();
    referee.expect(
        !is_at_most_once || most_runs <= Some(1),
        "a key ran twice under release_on_error = false",
    );
    referee.violations()
}
