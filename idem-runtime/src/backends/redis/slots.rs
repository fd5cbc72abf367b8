//! A cluster's own account of its nodes.

use std::{
    collections::{HashMap, HashSet},
    fmt,
    ops::RangeInclusive,
};

use redis::{ErrorKind, RedisError, RedisResult, Value, cluster_routing::Slot};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Address {
    pub(super) host: String,
    pub(super) port: u16,
    /// Its `cluster-announce-hostname`, which a redirect does not give.
    pub(super) host_name: Option<String>,
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

impl Address {
    pub(super) fn new(host: &str, port: u16) -> Self {
        Self { host: host.to_owned(), port, host_name: None }
    }

    pub(super) fn is_at(&self, other: &Self) -> bool {
        (&self.host, self.port) == (&other.host, other.port)
    }

    /// A node that names no host means the one at which it was reached.
    fn named_by(&self, host: &str, port: u16) -> Self {
        let is_unnamed = matches!(host, "" | "0.0.0.0" | "::");
        Self::new(if is_unnamed { &self.host } else { host }, port)
    }

    /// Where this node's `MOVED` or `ASK` points.
    pub(super) fn redirected_to(&self, error: &RedisError) -> Option<Self> {
        let (host, port) = error.redirect_node()?.0.rsplit_once(':')?;
        Some(self.named_by(host.trim_matches(['[', ']']), port.parse().ok()?))
    }
}

#[derive(Clone, PartialEq)]
pub(super) struct Shard {
    pub(super) slots: RangeInclusive<u16>,
    pub(super) primary: Address,
    pub(super) replicas: Vec<Address>,
}

impl Shard {
    /// A key that leads a command here.
    pub(super) fn some_key(&self) -> Option<String> {
        let slots: HashSet<_> = self.slots.clone().filter_map(Slot::new).collect();
        let mut keys = (0..1 << 20).map(|number| format!("idempotency:{number}"));
        keys.find(|key| slots.contains(&Slot::for_key(key)))
    }
}

/// Reads a reply to `CLUSTER SLOTS`, in an order that does not depend on who gave it.
pub(super) fn read(reply: &Value, informant: &Address) -> RedisResult<Vec<Shard>> {
    let entries = reply.as_sequence().unwrap_or_default();
    let mut shards: Vec<_> = entries.iter().filter_map(|entry| shard(entry, informant)).collect();
    if shards.is_empty() {
        return Err((ErrorKind::Client, "the cluster has given its slots to no node").into());
    }
    shards.sort_by_key(|shard| *shard.slots.start());
    Ok(shards)
}

fn shard(entry: &Value, informant: &Address) -> Option<Shard> {
    let [first, last, primary, replicas @ ..] = entry.as_sequence()? else { return None };
    let address = |node: &Value| {
        let [host, port, rest @ ..] = node.as_sequence()? else { return None };
        let host: Option<String> = redis::from_redis_value_ref(host).ok()?;
        let (host, port) = (host.unwrap_or_default(), number(port)?);
        let host_name = rest.get(1).and_then(host_name);
        (host != "?").then(|| Address { host_name, ..informant.named_by(&host, port) })
    };
    let mut replicas: Vec<_> = replicas.iter().filter_map(address).collect();
    replicas.sort();
    Some(Shard { slots: number(first)?..=number(last)?, primary: address(primary)?, replicas })
}

fn host_name(metadata: &Value) -> Option<String> {
    let mut metadata: HashMap<String, String> = redis::from_redis_value_ref(metadata).ok()?;
    metadata.remove("hostname").filter(|name| !name.is_empty())
}

fn number(value: &Value) -> Option<u16> {
    redis::from_redis_value_ref(value).ok()
}
