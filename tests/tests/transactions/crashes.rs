//! Clients retry transfers against two processes that are killed, frozen and cut off at random.
//!
//! `IDEM_FAULTS` sets how many faults hit each run.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicI64, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::future::join_all;
use idem_tests::{
    count_from_env, eventually, millis, node::NodeSettings, post, process::Signal, proxy::Proxy,
    seconds, servers::Postgres,
};
use tempfile::TempDir;
use tokio::time::{sleep, timeout};

use crate::ledger::Ledger;

const CLIENTS: usize = 8;
const LEASE: Duration = millis(200);

struct Target {
    ledger: Ledger,
    url: String,
    /// SQLite has no connection to cut.
    proxy: Option<Proxy>,
}

impl Target {
    async fn sqlite() -> Self {
        let ledger = Ledger::sqlite().await;
        let Ledger::Sqlite(_, file) = &ledger else { unreachable!() };
        let url = file.url.clone();
        Self { ledger, url, proxy: None }
    }

    async fn postgres() -> Self {
        let server = Postgres::shared();
        let (url, proxy) = (server.database(), Proxy::to(server.port).await);
        Self {
            ledger: Ledger::postgres_at(&url).await,
            url: server.through(proxy.address.port(), &url),
            proxy: Some(proxy),
        }
    }
}

/// Makes transfers until told to stop, each retried until it succeeds. Returns their receipts.
async fn client(
    path: &str,
    nodes: [SocketAddr; 2],
    next: Arc<AtomicI64>,
    stop: Arc<AtomicBool>,
) -> Vec<(i64, i64)> {
    let mut receipts = Vec::new();
    while !stop.load(SeqCst) {
        let operation = next.fetch_add(1, SeqCst);
        let request = post(path).key(operation.to_string()).json(operation.to_string());
        let attempt = async move || {
            let reply = timeout(LEASE, request.try_send_to(nodes[fastrand::usize(..2)]))
                .await
                .ok()?
                .ok()?;
            assert!(
                matches!(
                    reply.code().as_deref(),
                    None | Some("in_progress" | "store_unavailable" | "commit_failed")
                ),
                "{reply:?}"
            );
            reply.status.is_success().then(|| reply.json().as_i64().unwrap())
        };
        receipts.push((operation, eventually("the transfer succeeds", attempt).await));
    }
    receipts
}

/// Returns how many operations have more than one row. Every receipt must have its row.
async fn duplicates(target: Target, path: &'static str) -> usize {
    let folder = TempDir::new().unwrap();
    let settings = NodeSettings {
        program: env!("CARGO_BIN_EXE_node"),
        store: target.url,
        lease: LEASE,
        store_timeout: seconds(1),
        journal: folder.path().join("journal"),
        trusted_root: None,
    };
    let mut nodes = tokio::task::block_in_place(|| [settings.start(), settings.start()]);
    let (addresses, next, stop) = (
        nodes.each_ref().map(|node| node.address),
        Arc::default(),
        Arc::new(AtomicBool::new(false)),
    );
    let clients: Vec<_> = (0..CLIENTS)
        .map(|_| tokio::spawn(client(path, addresses, Arc::clone(&next), Arc::clone(&stop))))
        .collect();

    let mut hits = HashMap::new();
    for _ in 0..count_from_env("IDEM_FAULTS", 40) {
        // A fault that finds every client waiting for a lease would hit nothing.
        let started = next.load(SeqCst);
        eventually("transfers flow", async || {
            (next.load(SeqCst) > started + CLIENTS as i64).then_some(())
        })
        .await;
        sleep(millis(fastrand::u64(..20))).await;
        let node = &mut nodes[fastrand::usize(..2)];
        let fault = match (fastrand::u8(..3), &target.proxy) {
            (0, Some(proxy)) => {
                proxy.cut();
                "cuts"
            }
            (1, _) => {
                node.process().signal(Signal::STOP);
                sleep(LEASE.mul_f64(fastrand::f64() * 2.5)).await;
                node.process().signal(Signal::CONT);
                "freezes"
            }
            _ => {
                tokio::task::block_in_place(|| node.restart());
                "kills"
            }
        };
        *hits.entry(fault).or_insert(0) += 1;
    }
    stop.store(true, SeqCst);
    let receipts: Vec<_> = join_all(clients).await.into_iter().flat_map(Result::unwrap).collect();
    // Time for any straggler to commit what it should not.
    sleep(seconds(1)).await;

    let mut rows: HashMap<i64, Vec<i64>> = HashMap::new();
    for (operation, receipt) in target.ledger.rows().await {
        rows.entry(operation).or_default().push(receipt);
    }
    assert_eq!(rows.len(), receipts.len());
    assert!(
        receipts.iter().all(|(operation, receipt)| rows[operation].contains(receipt)),
        "a client has a receipt without a row"
    );
    let duplicates = rows.values().filter(|receipts| receipts.len() > 1).count();
    println!("{path}: {hits:?}, {} transfers, {duplicates} duplicated", receipts.len());
    duplicates
}

async fn with_tx_every_transfer_happens_once(target: Target) {
    assert_eq!(duplicates(target, "/with-tx").await, 0);
}

async fn without_tx_the_same_faults_make_duplicates(target: Target) {
    assert_ne!(duplicates(target, "/without-tx").await, 0);
}

mod sqlite {
    idem_tests::each_test!([] super::Target::sqlite().await => with_tx_every_transfer_happens_once, without_tx_the_same_faults_make_duplicates);
}

mod postgres {
    idem_tests::each_test!([ignore = "needs postgresql"] super::Target::postgres().await => with_tx_every_transfer_happens_once, without_tx_the_same_faults_make_duplicates);
}
