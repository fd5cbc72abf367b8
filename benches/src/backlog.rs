//! 100,000 operations are due at once, and a resumer ends them beside live requests.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use idem_runtime::{Idempotency, Operation, RunError};
use tempfile::TempDir;
use tokio::{task::JoinSet, time::sleep};

use crate::{
    doomed,
    load::{Load, new_keys, throughput},
    median,
    records::resident_bytes,
    servers::{Postgres, Redis},
    service::{self, small_order},
};

const OPERATIONS: u64 = 100_000;
const LIVE_CLIENTS: usize = 32;

static RESUMED: AtomicU64 = AtomicU64::new(0);
/// The most places by which an operation's turn has differed from its age.
static DISORDER: AtomicU64 = AtomicU64::new(0);

/// Keys count up with time. The step fails in the first run, as if its provider were down.
async fn job(idem: Idempotency, key: u64) -> Result<(), RunError<()>> {
    let work = async |op: Operation| {
        let is_unattended = op.is_unattended();
        let charge = async |_| {
            is_unattended.then_some(()).ok_or(())?;
            DISORDER.fetch_max(RESUMED.fetch_add(1, Relaxed).abs_diff(key), Relaxed);
            Ok(())
        };
        op.step("charge", charge).await
    };
    idem.job("bill").resume(&key).run(key, &key, work).await.map(drop)
}

pub async fn pile_up(url: &str) {
    let (idem, next) = (Idempotency::connect(url).await.unwrap(), Arc::new(AtomicU64::new(0)));
    let client = |_| {
        let (idem, next) = (idem.clone(), Arc::clone(&next));
        async move {
            while let key @ ..OPERATIONS = next.fetch_add(1, Relaxed) {
                assert!(matches!(job(idem.clone(), key).await, Err(RunError::Work(()))));
            }
        }
    };
    JoinSet::from_iter((0..256).map(client)).join_all().await;
    idem.drain().await;
}

pub async fn on_postgres() {
    drain(&Postgres::start(&[]).database()).await;
}

pub async fn on_redis() {
    drain(&Redis::start("").url()).await;
}

pub async fn on_sqlite() {
    let folder = TempDir::new().unwrap();
    drain(&format!("sqlite://{}/records.db", folder.path().display())).await;
}

async fn drain(url: &str) {
    doomed::run("backlog", url);
    let idem = Idempotency::connect(url).await.unwrap();
    let (app, body) = (service::idem(idem.clone()), small_order());
    let live = async || throughput(&app, Load::First(new_keys(3200)), &body, LIVE_CLIENTS).await;
    let mut alone = Vec::new();
    for _ in 0..9 {
        alone.push(live().await);
    }

    RESUMED.store(0, Relaxed);
    DISORDER.store(0, Relaxed);
    let (memory, started) = (resident_bytes(), Instant::now());
    let resumer = idem.resumer().job("bill", {
        let idem = idem.clone();
        move |key| job(idem, key)
    });
    tokio::spawn(resumer.run());
    // Live requests run beside the first quarter, and the rest shows the resumer's own rate.
    let (mut beside, mut peak) = (Vec::new(), memory);
    while RESUMED.load(Relaxed) < OPERATIONS / 4 {
        beside.push(live().await);
        peak = peak.max(resident_bytes());
    }
    let (shared, shared_seconds) = (RESUMED.load(Relaxed), started.elapsed().as_secs_f64());
    while RESUMED.load(Relaxed) < OPERATIONS {
        sleep(Duration::from_millis(50)).await;
        peak = peak.max(resident_bytes());
    }
    idem.shut_down(Duration::from_secs(10)).await;
    assert_eq!(RESUMED.load(Relaxed), OPERATIONS);

    let (seconds, alone, beside) = (started.elapsed().as_secs_f64(), median(alone), median(beside));
    println!(
        "  drained in {seconds:.0} s: {:.0}/s beside live requests, {:.0}/s without",
        shared as f64 / shared_seconds,
        (OPERATIONS - shared) as f64 / (seconds - shared_seconds)
    );
    println!(
        "  live requests: {alone:.0}/s before, {beside:.0}/s meanwhile; {:.2}",
        beside / alone
    );
    println!("  the process grew by {:.1} MB at most", (peak - memory) / 1e6);
    println!("  none ran more than {} places from oldest first", DISORDER.load(Relaxed));
}
