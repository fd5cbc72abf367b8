//! One connection to Redis, replaced whenever it has gone bad.
//!
//! redis-rs's own manager does not reconnect after silence or `READONLY`, and knows no Sentinel.

use std::{
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use redis::{ConnectionAddr, Pipeline, RedisResult, Value, cluster::ClusterClient};
use tokio::{
    task::AbortHandle,
    time::{Instant, sleep_until, timeout_at},
};

use super::{
    connection::{self, CONNECTION_TIMEOUT, Connection, within},
    destination::Destination,
    fitness::{Fitness, Tolerance},
    quick_claim::QuickClaims,
    sentinel::Sentinels,
};
use crate::support::lock;

/// While an address leads to a replica, every new connection is found wanting at once.
const SHORTEST_LIFE: Duration = Duration::from_millis(50);
const PAUSE_WHILE_SILENT: Duration = Duration::from_millis(250);

pub(super) enum Source {
    Address(Box<Destination>),
    Sentinels(Arc<Sentinels>),
    /// The service's, in which redis-rs routes each call.
    Cluster(Box<ClusterClient>),
    /// The service's own, which reconnects or not as it was made to.
    Given(Arc<dyn Connection>),
}

/// Where a server's links lead.
pub(super) struct Endpoint {
    source: Source,
    tolerance: Tolerance,
    /// Grows when one link finds a replica, so that the others leave it too.
    generation: AtomicU64,
    /// Its cluster has given its slots to others, so no call should wait for it.
    pub(super) is_deposed: AtomicBool,
    pub(super) quick_claims: QuickClaims,
}

impl Endpoint {
    pub(super) fn new(source: Source, tolerance: Tolerance) -> Arc<Self> {
        Arc::new(Self {
            source,
            tolerance,
            generation: 0.into(),
            is_deposed: false.into(),
            quick_claims: QuickClaims::default(),
        })
    }

    async fn open(&self) -> RedisResult<Session> {
        let generation = self.generation.load(Relaxed);
        let (connection, primary): (Arc<dyn Connection>, _) = match &self.source {
            Source::Address(destination) => (destination.open().await?, None),
            Source::Sentinels(sentinels) => {
                let (connection, address) = sentinels.open_primary().await?;
                (connection, Some(address))
            }
            Source::Cluster(client) => (Arc::new(client.get_async_connection().await?), None),
            Source::Given(connection) => (Arc::clone(connection), None),
        };
        // This also shows that the server answers: a frozen one still accepts connections.
        let fitness = Fitness::of(Arc::clone(&connection), self.tolerance.clone()).await?;
        Ok(Session {
            connection,
            fitness,
            primary,
            generation,
            opened: Instant::now(),
            is_broken: false.into(),
            unanswered_since: Mutex::default(),
        })
    }

    fn trusts(&self, session: &Session) -> bool {
        let is_primary = match (&self.source, &session.primary) {
            (Source::Sentinels(sentinels), Some(address)) => sentinels.is_primary(address),
            _ => true,
        };
        is_primary
            && !session.is_broken.load(Relaxed)
            && session.generation == self.generation.load(Relaxed)
    }
}

pub(super) struct Session {
    pub(super) connection: Arc<dyn Connection>,
    pub(super) fitness: Fitness,
    primary: Option<ConnectionAddr>,
    generation: u64,
    opened: Instant,
    is_broken: AtomicBool,
    /// It outlasts the callers, so silence is noticed even if each of them gives up sooner.
    unanswered_since: Mutex<Option<Instant>>,
}

pub(super) struct Link {
    pub(super) endpoint: Arc<Endpoint>,
    current: Arc<Mutex<Option<Arc<Session>>>>,
    opening: Mutex<Option<Opening>>,
}

/// In a task of its own, so that callers who come and go share one attempt.
struct Opening {
    task: AbortHandle,
    outcome: Shared<BoxFuture<'static, RedisResult<()>>>,
}

pub(super) enum Exchange {
    /// A reply or an error for each command.
    Answered(Vec<RedisResult<Value>>),
    /// The connection stayed silent while a new one worked. The link has the new one now.
    Superseded,
}

impl Link {
    pub(super) fn new(endpoint: &Arc<Endpoint>) -> Arc<Self> {
        let endpoint = Arc::clone(endpoint);
        Arc::new(Self { endpoint, current: Arc::default(), opening: Mutex::default() })
    }

    pub(super) async fn session(&self) -> RedisResult<Arc<Session>> {
        if let Some(session) = self.trusted() {
            return Ok(session);
        }
        self.reopen().await?;
        lock(&self.current).clone().ok_or_else(|| io::Error::other("no connection").into())
    }

    fn trusted(&self) -> Option<Arc<Session>> {
        let session = lock(&self.current).clone();
        session.filter(|session| self.endpoint.trusts(session))
    }

    fn reopen(&self) -> Shared<BoxFuture<'static, RedisResult<()>>> {
        let mut opening = lock(&self.opening);
        if let Some(opening) = opening.as_ref().filter(|opening| !opening.task.is_finished()) {
            return opening.outcome.clone();
        }
        let (endpoint, current) = (Arc::clone(&self.endpoint), Arc::clone(&self.current));
        let task = tokio::spawn(async move {
            let last_opened = lock(&current).as_ref().map(|session| session.opened);
            if let Some(last_opened) = last_opened {
                sleep_until(last_opened + SHORTEST_LIFE).await;
            }
            let session = within(CONNECTION_TIMEOUT, Box::pin(endpoint.open())).await?;
            *lock(&current) = Some(Arc::new(session));
            Ok(())
        });
        let handle = task.abort_handle();
        let outcome = task.map(|ended| ended.unwrap_or_else(|e| Err(io::Error::other(e).into())));
        opening.insert(Opening { task: handle, outcome: outcome.boxed().shared() }).outcome.clone()
    }

    /// After `patience` it opens a new connection and goes on waiting on the old one. A server that
    /// is only slow or frozen answers there first, so it gets nothing twice or out of order.
    pub(super) async fn exchange(
        &self,
        session: &Arc<Session>,
        commands: &Pipeline,
        patience: Duration,
    ) -> Exchange {
        let since = *lock(&session.unanswered_since).get_or_insert_with(Instant::now);
        let replies = tokio::select! {
            biased;
            replies = session.connection.ask_all(commands) => replies,
            replaced = self.supersede(session, since + patience) => return match replaced {
                Ok(()) => Exchange::Superseded,
                Err(error) => Exchange::Answered(vec![Err(error); commands.len()]),
            },
        };
        *lock(&session.unanswered_since) = None;
        for error in replies.iter().filter_map(|reply| reply.as_ref().err()) {
            if connection::is_from_replica(error) {
                self.endpoint.generation.fetch_max(session.generation + 1, Relaxed);
            } else if connection::is_broken(error) {
                session.is_broken.store(true, Relaxed);
            }
        }
        Exchange::Answered(replies)
    }

    async fn supersede(&self, silent: &Arc<Session>, deadline: Instant) -> RedisResult<()> {
        if matches!(self.endpoint.source, Source::Given(_)) {
            return std::future::pending().await;
        }
        sleep_until(deadline).await;
        while self.trusted().is_none_or(|current| Arc::ptr_eq(&current, silent)) {
            let (opening, next_look) = (self.reopen(), Instant::now() + PAUSE_WHILE_SILENT);
            if self.endpoint.is_deposed.load(Relaxed) {
                let cause = "the node does not answer, and is no longer a primary";
                return Err((redis::ErrorKind::Client, cause).into());
            }
            if !matches!(timeout_at(next_look, opening).await, Ok(Ok(()))) {
                Box::pin(sleep_until(next_look)).await;
            }
        }
        Ok(())
    }
}
