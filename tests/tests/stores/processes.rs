//! Two processes on one store, raced, killed and frozen, and the store taken from under them.

use futures_util::future::join_all;
use idem_tests::{
    Reply,
    client::Outgoing,
    eventually, millis,
    node::{Node, NodeSettings},
    post,
    process::Signal,
    seconds,
    servers::{Postgres, Redis},
    stores::SqliteFile,
};
use sqlx::{Connection, SqliteConnection};
use tempfile::TempDir;
use tokio::time::{Instant, sleep};

pub enum Server {
    /// Its outage is another process that holds the write lock.
    Sqlite(SqliteFile, Option<SqliteConnection>),
    Redis(Redis),
    Postgres(Postgres),
}

pub struct Fleet {
    pub settings: NodeSettings,
    server: Server,
    _folder: TempDir,
}

impl Fleet {
    pub fn on(server: Server) -> Self {
        let folder = TempDir::new().unwrap();
        let url = match &server {
            Server::Sqlite(file, _) => file.url.clone(),
            Server::Redis(server) => server.url(),
            Server::Postgres(server) => server.database(),
        };
        let settings = crate::nodes(&url, &folder);
        Self { settings, server, _folder: folder }
    }

    pub fn pair(&self) -> [Node; 2] {
        [(); 2].map(|()| self.settings.start())
    }

    async fn take_store_down(&mut self) {
        match &mut self.server {
            Server::Sqlite(_, blocker) => {
                let connection =
                    blocker.insert(SqliteConnection::connect(&self.settings.store).await.unwrap());
                sqlx::raw_sql("BEGIN IMMEDIATE").execute(connection).await.unwrap();
            }
            Server::Redis(server) => server.stop(),
            Server::Postgres(server) => server.stop(),
        }
    }

    async fn bring_store_back(&mut self) {
        match &mut self.server {
            Server::Sqlite(_, blocker) => blocker.take().unwrap().close().await.unwrap(),
            Server::Redis(server) => server.restart(),
            Server::Postgres(server) => server.restart(),
        }
    }

    pub async fn until_runs(&self, key: &str, runs: usize) {
        eventually("the handler starts", async || {
            (self.settings.runs_of(key) == runs).then_some(())
        })
        .await;
    }

    /// SQLite has no way past a process that is frozen in mid-write, so this waits for a pause.
    pub async fn freeze(&self, node: &Node) {
        node.process().signal(Signal::STOP);
        let Server::Sqlite(..) = self.server else { return };
        loop {
            sleep(millis(20)).await;
            let mut connection = SqliteConnection::connect(&self.settings.store).await.unwrap();
            if sqlx::raw_sql("PRAGMA busy_timeout = 0; BEGIN IMMEDIATE; ROLLBACK")
                .execute(&mut connection)
                .await
                .is_ok()
            {
                return;
            }
            node.process().signal(Signal::CONT);
            sleep(millis(20)).await;
            node.process().signal(Signal::STOP);
        }
    }
}

pub fn work(key: &str, sleep: u64) -> Outgoing {
    post("/work").key(key).header("x-sleep", sleep.to_string())
}

async fn until_answered(request: &Outgoing, node: &Node) -> Reply {
    eventually("the request is answered", async || {
        Some(request.send_to(node.address).await).filter(|reply| reply.code().is_none())
    })
    .await
}

pub async fn racers_run_each_key_once(mut fleet: Fleet) {
    (fleet.settings.lease, fleet.settings.store_timeout) = (seconds(60), seconds(5));
    let nodes = fleet.pair();
    for key in (0..200).map(|key| key.to_string()) {
        let replies =
            join_all((0..16).map(|racer| work(&key, 1).send_to(nodes[racer % 2].address))).await;
        let (winners, losers): (Vec<_>, Vec<_>) =
            replies.iter().partition(|reply| reply.status == 200 && !reply.is_replay());
        assert_eq!((winners.len(), fleet.settings.runs_of(&key)), (1, 1), "{replies:?}");
        for loser in losers {
            match loser.is_replay() {
                true => loser.assert_replays(winners[0]),
                false => drop(loser.assert_error(409, "in_progress")),
            }
        }
    }
}

pub async fn a_killed_holder_is_taken_over_once_after_its_lease(fleet: Fleet) {
    let [mut holder, other] = fleet.pair();
    let done = work("done", 0).send_to(holder.address).await;
    let sent = Instant::now();
    tokio::spawn(work("k", 60_000).try_send_to(holder.address));
    fleet.until_runs("k", 1).await;
    holder.restart();

    let race = async || {
        let replies = join_all(
            [&holder, &other].repeat(4).iter().map(|node| work("k", 0).send_to(node.address)),
        )
        .await;
        replies.into_iter().find(|reply| reply.code().as_deref() != Some("in_progress"))
    };
    let takeover = eventually("the key is taken over", race).await;
    assert!(sent.elapsed() >= fleet.settings.lease);
    assert_eq!((&takeover.json()["takeover"], fleet.settings.runs_of("k")), (&true.into(), 2));
    work("done", 0).send_to(holder.address).await.assert_replays(&done);
}

pub async fn a_frozen_holder_can_neither_overwrite_nor_release(fleet: Fleet) {
    let [holder, other] = fleet.pair();
    // One would complete and one would release. The successor of the second is still running then.
    let late = [("succeeds", "200"), ("fails", "500")].map(|(key, status)| {
        tokio::spawn(work(key, 1500).header("x-status", status).send_to(holder.address))
    });
    fleet.until_runs("succeeds", 1).await;
    fleet.until_runs("fails", 1).await;
    fleet.freeze(&holder).await;

    let completed = until_answered(&work("succeeds", 0), &other).await;
    let address = other.address;
    let running = tokio::spawn(async move {
        eventually("it is taken over", async move || {
            Some(work("fails", 3000).send_to(address).await).filter(|reply| reply.status == 200)
        })
        .await
    });
    fleet.until_runs("fails", 2).await;
    holder.process().signal(Signal::CONT);
    assert_eq!(
        join_all(late)
            .await
            .iter()
            .map(|reply| reply.as_ref().unwrap().status.as_u16())
            .collect::<Vec<_>>(),
        [200, 500]
    );

    work("succeeds", 0).send_to(holder.address).await.assert_replays(&completed);
    let retry = until_answered(&work("fails", 0), &holder).await;
    retry.assert_replays(&running.await.unwrap());
    assert_eq!((fleet.settings.runs_of("succeeds"), fleet.settings.runs_of("fails")), (2, 2));
}

async fn an_outage_refuses_requests_and_ends_without_a_restart(mut fleet: Fleet) {
    let nodes = fleet.pair();
    fleet.take_store_down().await;
    for node in &nodes {
        let refused = tokio::time::timeout(
            fleet.settings.store_timeout * 3,
            work("k", 0).send_to(node.address),
        )
        .await;
        refused.unwrap().assert_error(503, "store_unavailable");
    }
    assert_eq!(fleet.settings.runs_of("k"), 0);
    fleet.bring_store_back().await;
    let first = until_answered(&work("k", 0), &nodes[0]).await;
    until_answered(&work("k", 0), &nodes[1]).await.assert_replays(first.assert_ran(200));
}

async fn a_result_from_during_an_outage_is_written_after_it(mut fleet: Fleet) {
    fleet.settings.lease = seconds(120);
    let [holder, other] = fleet.pair();
    let running = tokio::spawn(work("k", 1500).send_to(holder.address));
    fleet.until_runs("k", 1).await;
    fleet.take_store_down().await;
    let first = running.await.unwrap();
    fleet.bring_store_back().await;
    until_answered(&work("k", 0), &other).await.assert_replays(first.assert_ran(200));
}

macro_rules! suites {
    ($($suite:ident $attributes:tt: $server:expr;)*) => {$(
        mod $suite {
            use super::*;

            idem_tests::each_test!($attributes Fleet::on($server) =>
                racers_run_each_key_once,
                a_killed_holder_is_taken_over_once_after_its_lease,
                a_frozen_holder_can_neither_overwrite_nor_release,
                an_outage_refuses_requests_and_ends_without_a_restart,
                a_result_from_during_an_outage_is_written_after_it,
            );
        }
    )*};
}

suites! {
    sqlite []: Server::Sqlite(SqliteFile::default(), None);
    redis [ignore = "needs redis-server"]: Server::Redis(Redis::start("appendonly yes"));
    postgres [ignore = "needs postgresql"]: Server::Postgres(Postgres::start(&["fsync=off"]));
}
