//! A process is killed with 1,000 operations in their second step of three, and another ends them:
//! as jobs with `resume`, and as workflows of the crate `dbos`.

use std::{
    convert::Infallible,
    future::pending,
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use dbos::{Config, DBOS, RunOptions};
use idem_runtime::{Filter, Idempotency, Operation, PostgresStore, RunState};
use tokio::time::sleep;

use crate::{
    doomed, medians,
    servers::Postgres,
    steps::STEPS,
    transactions::{POOL_SIZE, pool},
};

const OPERATIONS: u64 = 1000;
const LEASE: Duration = Duration::from_secs(3);

static IS_DOOMED: AtomicBool = AtomicBool::new(false);
static EFFECTS: AtomicU64 = AtomicU64::new(0);
static FIRST_EFFECT: Mutex<Option<Instant>> = Mutex::new(None);

async fn effect<E>(step: &str) -> Result<(), E> {
    if EFFECTS.fetch_add(1, Relaxed) == 0 {
        *FIRST_EFFECT.lock().unwrap() = Some(Instant::now());
    }
    if step == STEPS[1] && IS_DOOMED.load(Relaxed) {
        pending::<()>().await;
    }
    Ok(())
}

async fn job(idem: Idempotency, key: u64) {
    let work = async |op: Operation| {
        for name in STEPS {
            op.step(name, |_| effect::<Infallible>(name)).await?;
        }
        Ok::<_, Infallible>(())
    };
    idem.job("checkout").resume(&key).run(key, &key, work).await.unwrap();
}

async fn workflow(_: u64) -> dbos::Result<()> {
    for name in STEPS {
        dbos::step(name, || effect(name)).await?;
    }
    Ok(())
}

async fn ours(url: &str) -> Idempotency {
    Idempotency::builder(PostgresStore::from_pool(pool(url).await)).lock_ttl(LEASE).build()
}

fn theirs(url: &str) -> DBOS {
    let app_version = Some("1".to_owned());
    DBOS::new(Config { max_connections: POOL_SIZE, app_version, ..Config::new("shop", url) })
}

/// Each process has two effects of each operation.
async fn every_effect() {
    while EFFECTS.load(Relaxed) < 2 * OPERATIONS {
        sleep(Duration::from_millis(2)).await;
    }
}

pub async fn begin_jobs(url: &str) {
    IS_DOOMED.store(true, Relaxed);
    let idem = ours(url).await;
    (0..OPERATIONS).for_each(|key| drop(tokio::spawn(job(idem.clone(), key))));
    every_effect().await;
}

pub async fn begin_workflows(url: &str) {
    IS_DOOMED.store(true, Relaxed);
    let peer = theirs(url);
    let workflow = peer.register_workflow("checkout", workflow).unwrap();
    peer.launch().await.unwrap();
    for key in 0..OPERATIONS {
        let (workflow, id) = (workflow.clone(), key.to_string());
        tokio::spawn(async move {
            let options = RunOptions { workflow_id: Some(&id), ..Default::default() };
            workflow.run_with(key, options).await.unwrap();
        });
    }
    every_effect().await;
    // It is to be killed, not to shut down.
    std::mem::forget(peer);
}

/// Seconds from the start of `recovery` to its end, and from its first effect.
async fn time<T>(recovery: impl Future<Output = T>) -> ([f64; 2], T) {
    EFFECTS.store(0, Relaxed);
    let started = Instant::now();
    let kept = recovery.await;
    assert_eq!(EFFECTS.load(Relaxed), 2 * OPERATIONS);
    let first_effect = FIRST_EFFECT.lock().unwrap().unwrap();
    ([started, first_effect].map(|since| since.elapsed().as_secs_f64()), kept)
}

async fn recover_jobs(url: &str, concurrency: Option<usize>) -> [f64; 2] {
    doomed::run("jobs", url);
    sleep(LEASE).await;
    let (seconds, idem) = time(async {
        let idem = ours(url).await;
        let resumer = idem.resumer().job("checkout", {
            let idem = idem.clone();
            move |key| job(idem, key)
        });
        tokio::spawn(concurrency.into_iter().fold(resumer, |it, most| it.concurrency(most)).run());
        every_effect().await;
        idem.drain().await;
        idem
    })
    .await;
    let (mut listing, mut completed) = (idem.list(Filter::new().state(RunState::Completed)), 0);
    while let Some(page) = listing.next_page().await.unwrap() {
        completed += page.len() as u64;
    }
    assert_eq!(completed, OPERATIONS);
    idem.shut_down(Duration::ZERO).await;
    seconds
}

async fn recover_workflows(url: &str) -> [f64; 2] {
    doomed::run("workflows", url);
    let observer = pool(url).await;
    let (seconds, peer) = time(async {
        let peer = theirs(url);
        peer.register_workflow("checkout", workflow).unwrap();
        peer.launch().await.unwrap();
        every_effect().await;
        let sql = "SELECT count(*) FROM dbos.workflow_status WHERE status = 'SUCCESS'";
        let ended = || sqlx::query_scalar::<_, i64>(sql).fetch_one(&observer);
        while ended().await.unwrap() < OPERATIONS as i64 {
            sleep(Duration::from_millis(5)).await;
        }
        peer
    })
    .await;
    peer.shutdown().await;
    seconds
}

pub async fn after_a_kill() {
    let mut rounds = Vec::new();
    for _ in 0..3 {
        // A new server each time, so that no contender pays for another's connections.
        let server = || Postgres::start(&[]);
        rounds.push([
            recover_jobs(&server().database(), None).await,
            recover_jobs(&server().database(), Some(256)).await,
            recover_workflows(&server().database()).await,
        ]);
    }
    println!("  idem first waits for the lease, here {LEASE:?}; dbos waits for the same executor");
    for (measure, since) in ["the new instance's start", "the first step"].iter().enumerate() {
        let rounds = Vec::from_iter(rounds.iter().map(|round| round.map(|it| it[measure])));
        let [usual, wide, theirs] = medians(&rounds);
        println!(
            "  from {since}: dbos {theirs:.2} s; idem {usual:.2} s, {:.2} times its rate; with concurrency(256) {wide:.2} s, {:.2} times",
            theirs / usual,
            theirs / wide
        );
    }
}
