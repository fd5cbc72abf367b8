//! One connection to Redis, replaced whenever it may have gone bad.
//!
//! redis-rs's own manager does not reconnect after a timeout or `READONLY`, and knows no Sentinel.

use std::{
    sync::{
        Arc, Mutex, Once,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::BoxFuture;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ErrorKind, RedisResult, ServerErrorKind,
    Value, aio::ConnectionLike, cluster::ClusterClient, sentinel::SentinelClient,
};

use super::server_info;
use crate::support::{
    alarm::{Alarm, Chore, Tick},
    lock,
};

const CONNECTION_TIMEOUT: Duration = Duration::from_secs(4);
/// After a failover the old primary takes writes for some seconds, and then loses them.
const PAUSE_BETWEEN_SENTINEL_CHECKS: Duration = Duration::from_millis(500);

pub(super) trait Connection: Send + Sync + 'static {
    fn send<'a>(&self, command: &'a Cmd) -> BoxFuture<'a, RedisResult<Value>>;
}

impl<C: ConnectionLike + Clone + Send + Sync + 'static> Connection for C {
    fn send<'a>(&self, command: &'a Cmd) -> BoxFuture<'a, RedisResult<Value>> {
        let mut connection = self.clone();
        Box::pin(async move { command.query_async(&mut connection).await })
    }
}

pub(super) enum Source {
    Server(Client),
    Sentinel(tokio::sync::Mutex<SentinelClient>),
    Cluster(ClusterClient),
    /// The service's own, which reconnects or not as it was made to.
    Given(Arc<dyn Connection>),
}

pub(super) struct Link {
    source: Source,
    current: Mutex<Option<Arc<Session>>>,
    connecting: tokio::sync::Mutex<()>,
    eviction_warning: Once,
    alarm: Alarm,
}

struct Session {
    connection: Arc<dyn Connection>,
    primary: Option<ConnectionAddr>,
    is_suspect: AtomicBool,
}

/// Suspects a session whose command is dropped without a reply, which is how a timeout shows here.
struct Awaiting<'a>(Option<&'a Session>);

impl Drop for Awaiting<'_> {
    fn drop(&mut self) {
        self.0.inspect(|session| session.is_suspect.store(true, Relaxed));
    }
}

impl Link {
    pub(super) fn new(source: Source) -> Arc<Self> {
        Arc::new(Self {
            source,
            current: Mutex::default(),
            connecting: tokio::sync::Mutex::default(),
            eviction_warning: Once::new(),
            alarm: Alarm::new(),
        })
    }

    /// Whether one script may touch any keys. A connection of the service's could be to a cluster.
    pub(super) fn has_one_server(&self) -> bool {
        matches!(self.source, Source::Server(_) | Source::Sentinel(_))
    }

    /// Tries once more on a new connection, so that the first request after a restart succeeds.
    /// Every step is safe to repeat.
    pub(super) async fn send(self: &Arc<Self>, command: &Cmd) -> RedisResult<Value> {
        match self.session().await?.send(command).await {
            Err(error) if calls_for_reconnect(&error) => self.session().await?.send(command).await,
            reply => reply,
        }
    }

    pub(super) async fn connect(self: &Arc<Self>) -> RedisResult<()> {
        self.session().await.map(drop)
    }

    async fn session(self: &Arc<Self>) -> RedisResult<Arc<Session>> {
        let trusted =
            || lock(&self.current).clone().filter(|session| !session.is_suspect.load(Relaxed));
        if let Some(session) = trusted() {
            return Ok(session);
        }
        let _turn = self.connecting.lock().await;
        if let Some(session) = trusted() {
            return Ok(session);
        }
        match Box::pin(self.open()).await {
            Ok(session) => Ok(Arc::clone(lock(&self.current).insert(Arc::new(session)))),
            // The old connection knows every node, and a new one only those that were configured.
            Err(error) if matches!(self.source, Source::Cluster(_)) => lock(&self.current)
                .clone()
                .inspect(|old| old.is_suspect.store(false, Relaxed))
                .ok_or(error),
            Err(error) => Err(error),
        }
    }

    async fn open(self: &Arc<Self>) -> RedisResult<Session> {
        let (connection, primary): (Arc<dyn Connection>, _) = match &self.source {
            Source::Server(client) => (open_server(client).await?, None),
            Source::Sentinel(sentinel) => {
                let primary = sentinel.lock().await.async_get_client().await?;
                self.run_by(self.alarm.now().plus(PAUSE_BETWEEN_SENTINEL_CHECKS));
                (open_server(&primary).await?, Some(primary.get_connection_info().addr().clone()))
            }
            Source::Cluster(client) => (Arc::new(client.get_async_connection().await?), None),
            Source::Given(connection) => (Arc::clone(connection), None),
        };
        if let Some(policy) = server_info::evicting_policy(&*connection).await {
            self.eviction_warning.call_once(|| {
                tracing::warn!(
                    policy,
                    "Redis evicts live keys when its memory is full, and their requests then run twice: set `maxmemory-policy noeviction`"
                );
            });
        }
        Ok(Session { connection, primary, is_suspect: AtomicBool::new(false) })
    }
}

/// With no response timeout of its own: the service's store timeout drops a call that hangs.
pub(super) async fn open_server(client: &Client) -> RedisResult<Arc<dyn Connection>> {
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(Some(CONNECTION_TIMEOUT))
        .set_response_timeout(None);
    Ok(Arc::new(client.get_multiplexed_async_connection_with_config(&config).await?))
}

impl Session {
    async fn send(&self, command: &Cmd) -> RedisResult<Value> {
        let mut awaiting = Awaiting(Some(self));
        let reply = self.connection.send(command).await;
        awaiting.0.take_if(|_| !reply.as_ref().is_err_and(calls_for_reconnect));
        reply
    }
}

fn calls_for_reconnect(error: &redis::RedisError) -> bool {
    error.is_io_error()
        || error.is_unrecoverable_error()
        || error.kind() == ErrorKind::Server(ServerErrorKind::ReadOnly)
}

/// Asks the sentinels whether the primary has moved.
impl Chore for Link {
    fn alarm(&self) -> &Alarm {
        &self.alarm
    }

    async fn run(self: &Arc<Self>) -> Tick {
        let Source::Sentinel(sentinel) = &self.source else { return Tick::NEVER };
        let lookup = async { sentinel.lock().await.async_get_client().await };
        if let Ok(Ok(primary)) = tokio::time::timeout(CONNECTION_TIMEOUT, lookup).await
            && let Some(session) = &*lock(&self.current)
            && session.primary.as_ref() != Some(primary.get_connection_info().addr())
        {
            session.is_suspect.store(true, Relaxed);
        }
        self.alarm.now().plus(PAUSE_BETWEEN_SENTINEL_CHECKS)
    }
}
