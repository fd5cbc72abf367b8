//! An operation of three empty steps: as a job, and as a workflow of the crate `dbos`.

use std::{
    convert::Infallible,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use dbos::{Config, DBOS, RunOptions};
use idem_runtime::{Idempotency, Operation, PostgresStore};

use crate::{
    distance::Distance,
    load::{new_keys, share_out},
    medians,
    servers::Postgres,
    transactions::{POOL_SIZE, loads, pool},
};

pub const STEPS: [&str; 3] = ["reserve", "charge", "ship"];
static EFFECTS: AtomicU64 = AtomicU64::new(0);

async fn effect<E>() -> Result<u64, E> {
    Ok(EFFECTS.fetch_add(1, Relaxed))
}

async fn operation(op: Operation) -> Result<(), Infallible> {
    for name in STEPS {
        op.step(name, |_| effect::<Infallible>()).await?;
    }
    Ok(())
}

async fn workflow(_: u64) -> dbos::Result<()> {
    for name in STEPS {
        dbos::step(name, effect).await?;
    }
    Ok(())
}

/// Operations a second.
async fn rate<F>((in_flight, count): (usize, u64), client: impl Fn(Vec<u64>) -> F) -> f64
where
    F: Future<Output = ()> + Send + 'static,
{
    let before = EFFECTS.load(Relaxed);
    let elapsed = share_out(&Vec::from_iter(new_keys(count)), in_flight, client).await;
    assert_eq!(EFFECTS.load(Relaxed) - before, count * STEPS.len() as u64);
    count as f64 / elapsed.as_secs_f64()
}

pub async fn three_empty(distance: Distance) {
    let server = Postgres::start(&[]);
    let url = distance.url(&server.database(), server.port);
    let idem = Idempotency::new(PostgresStore::from_pool(pool(&url).await));
    let app_version = Some("1".to_owned());
    let peer =
        DBOS::new(Config { max_connections: POOL_SIZE, app_version, ..Config::new("shop", url) });
    let workflow = peer.register_workflow("checkout", workflow).unwrap();
    peer.launch().await.unwrap();

    let ours = |keys: Vec<u64>| {
        let idem = idem.clone();
        async move {
            let job = idem.job("checkout");
            for key in keys {
                job.run(key, &key, operation).await.unwrap();
            }
        }
    };
    let theirs = |keys: Vec<u64>| {
        let workflow = workflow.clone();
        async move {
            for key in keys {
                let id = key.to_string();
                let options = RunOptions { workflow_id: Some(&id), ..Default::default() };
                workflow.run_with(key, options).await.unwrap();
            }
        }
    };
    for (in_flight, count) in loads(distance) {
        let (load, mut rounds) = ((in_flight, count / 2), Vec::new());
        for _ in 0..9 {
            rounds.push([rate(load, ours).await, rate(load, theirs).await]);
        }
        let [ours, theirs] = medians(&rounds);
        let ratio = ours / theirs;
        println!("  {in_flight} in flight: idem {ours:.0}/s, dbos {theirs:.0}/s; {ratio:.2} times");
    }
    peer.shutdown().await;
}
