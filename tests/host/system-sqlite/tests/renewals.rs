//! `sqlite-base` on the system's library, which on Debian 12 is SQLite 3.40.

use std::{
    process::Command,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use idem_runtime::{Error, Idempotency, Operation, RunError, SqliteStore};
use sqlx::{Sqlite, query_scalar, raw_sql};
use tokio::time::sleep;

const LEASE: Duration = Duration::from_secs(2);

#[tokio::test]
async fn a_slow_job_keeps_its_lease_and_runs_once() {
    let folder = tempfile::tempdir().unwrap();
    let url = format!("sqlite://{}/idem.db", folder.path().display());
    let store = SqliteStore::connect(&url).await.unwrap();
    let other_store = SqliteStore::connect(&url).await.unwrap();
    let pool = store.pool().clone();
    let linked: String = query_scalar("SELECT sqlite_version()").fetch_one(&pool).await.unwrap();
    let system = Command::new("pkg-config").args(["--modversion", "sqlite3"]).output().unwrap();
    assert_eq!(linked, String::from_utf8_lossy(&system.stdout).trim());
    raw_sql("CREATE TABLE ledger (n INTEGER)").execute(&pool).await.unwrap();

    let job = |store| Idempotency::builder(store).lock_ttl(LEASE).build().job("slow");
    let (holder, other) = (job(store), job(other_store).wait(Duration::ZERO));
    let runs = AtomicU32::new(0);
    let work = async |operation: Operation| {
        runs.fetch_add(1, Relaxed);
        operation.step("wait", async |_| Ok::<_, sqlx::Error>(())).await?;
        sleep(LEASE * 3).await;
        let mut tx = operation.tx::<Sqlite>().unwrap();
        raw_sql("INSERT INTO ledger VALUES (1)").execute(tx.connection().await?).await.map(drop)
    };
    let retry = async {
        sleep(LEASE * 2).await;
        other.run("k", &(), work).await
    };
    let (first, retry) = tokio::join!(holder.run("k", &(), work), retry);
    assert_eq!(runs.load(Relaxed), 1, "on SQLite {linked}");
    assert!(matches!(retry, Err(RunError::Idempotency(Error::InProgress))));
    assert!(!first.unwrap().replayed && other.run("k", &(), work).await.unwrap().replayed);
    assert_eq!(raw_sql("SELECT n FROM ledger").fetch_all(&pool).await.unwrap().len(), 1);
}
