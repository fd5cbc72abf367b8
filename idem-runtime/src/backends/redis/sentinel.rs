//! Which server the sentinels call the primary.
//!
//! redis-rs reads `SENTINEL MASTERS`. The sentinel that leads a failover lists the old primary there
//! for seconds after the others have changed, but gives the new one at once when asked by name.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use redis::{
    Client, ConnectionAddr, ConnectionInfo, ErrorKind, RedisResult, Role, sentinel::SentinelClient,
};

use super::{
    connection::{self, CONNECTION_TIMEOUT, Connection, is_broken, within},
    destination::client_at,
};
use crate::support::{
    alarm::{Alarm, Chore, Tick},
    lock,
};

/// After a failover the old primary takes writes for some seconds, and then loses them.
const PAUSE_BETWEEN_CHECKS: Duration = Duration::from_millis(250);
const QUESTION_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Sentinels {
    /// Held for a whole lookup, so that an older answer never replaces a newer one.
    lookup: tokio::sync::Mutex<Lookup>,
    primary: Mutex<Option<ConnectionAddr>>,
    alarm: Alarm,
}

struct Lookup {
    client: SentinelClient,
    /// The client keeps these to itself, so they are learned from its first answer.
    service: Option<Service>,
    /// Kept open to one sentinel, because each lookup of redis-rs's opens new connections.
    informant: Option<Arc<dyn Connection>>,
}

struct Service {
    name: String,
    settings: ConnectionInfo,
}

/// An entry of `SENTINEL MASTERS`.
struct Monitored {
    name: String,
    address: (String, u16),
    is_down: bool,
}

impl Sentinels {
    pub(super) fn new(client: SentinelClient) -> Arc<Self> {
        Arc::new(Self {
            lookup: Lookup { client, service: None, informant: None }.into(),
            primary: Mutex::default(),
            alarm: Alarm::new(),
        })
    }

    pub(super) async fn open_primary(&self) -> RedisResult<(Arc<dyn Connection>, ConnectionAddr)> {
        let primary = self.find_primary().await?;
        let connection = connection::open(&primary).await?;
        // A sentinel may not have heard of a failover yet.
        let role = connection.ask(&redis::cmd("ROLE")).await.map(redis::from_redis_value);
        if let Ok(Ok(Role::Replica { .. })) = role {
            return Err((ErrorKind::Client, "the sentinel names a replica as the primary").into());
        }
        Ok((connection, primary.get_connection_info().addr().clone()))
    }

    async fn find_primary(&self) -> RedisResult<Client> {
        let mut lookup = self.lookup.lock().await;
        let primary = lookup.primary().await?;
        *lock(&self.primary) = Some(primary.get_connection_info().addr().clone());
        Ok(primary)
    }

    /// Also starts the checks, or starts them again if their runtime has ended.
    pub(super) fn is_primary(self: &Arc<Self>, address: &ConnectionAddr) -> bool {
        self.run_by(self.alarm.now().plus(PAUSE_BETWEEN_CHECKS));
        lock(&self.primary).as_ref() == Some(address)
    }
}

impl Lookup {
    async fn primary(&mut self) -> RedisResult<Client> {
        if let Some(primary) = self.by_name().await? {
            return Ok(primary);
        }
        // This asks every sentinel, so one that is cut off from the rest cannot mislead.
        let listed = self.client.async_get_client().await?;
        if self.service.is_some() {
            return Ok(listed);
        }
        let settings = listed.get_connection_info().clone();
        let is_it = |it: &Monitored| match settings.addr() {
            ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => {
                (host, *port) == (&it.address.0, it.address.1)
            }
            _ => false,
        };
        let found = self.monitored().await?.into_iter().find(is_it);
        self.service = found.map(|Monitored { name, .. }| Service { name, settings });
        Ok(self.by_name().await?.unwrap_or(listed))
    }

    /// `None` unless the informant knows of a primary that is up.
    async fn by_name(&mut self) -> RedisResult<Option<Client>> {
        let Some(Service { name, settings }) = &self.service else { return Ok(None) };
        let (name, settings) = (name.clone(), settings.clone());
        let monitored = self.monitored().await?;
        let named: Option<(String, u16)> = self.ask(&["GET-MASTER-ADDR-BY-NAME", &name]).await?;
        named
            .filter(|named| !monitored.iter().any(|it| it.is_down && it.address == *named))
            .map(|(host, port)| client_at(&settings, &host, port))
            .transpose()
    }

    async fn monitored(&mut self) -> RedisResult<Vec<Monitored>> {
        let entries: Vec<HashMap<String, String>> = self.ask(&["MASTERS"]).await?;
        let read = |mut entry: HashMap<String, String>| {
            Some(Monitored {
                name: entry.remove("name")?,
                address: (entry.remove("ip")?, entry.get("port")?.parse().ok()?),
                is_down: entry.get("flags")?.contains("_down"),
            })
        };
        Ok(entries.into_iter().filter_map(read).collect())
    }

    async fn ask<T: redis::FromRedisValue>(&mut self, words: &[&str]) -> RedisResult<T> {
        let mut question = redis::cmd("SENTINEL");
        question.arg(words);
        loop {
            // Taken out, so that a connection that fails or hangs is not used again.
            let (informant, is_new) = match self.informant.take() {
                Some(informant) => (informant, false),
                None => {
                    let sentinel = self.client.async_get_sentinel_client().await?;
                    (connection::open(&sentinel).await?, true)
                }
            };
            match within(QUESTION_TIMEOUT, informant.ask(&question)).await {
                Err(error) if is_broken(&error) && is_new => return Err(error),
                Err(error) if is_broken(&error) => {}
                reply => {
                    self.informant = Some(informant);
                    return Ok(redis::from_redis_value(reply?)?);
                }
            }
        }
    }
}

impl Chore for Sentinels {
    fn alarm(&self) -> &Alarm {
        &self.alarm
    }

    async fn run(self: &Arc<Self>) -> Tick {
        within(CONNECTION_TIMEOUT, self.find_primary()).await.ok();
        self.alarm.now().plus(PAUSE_BETWEEN_CHECKS)
    }
}
