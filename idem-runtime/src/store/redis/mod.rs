//! The store in Redis or Valkey.

mod link;
mod script;
mod server_info;
mod url;

use std::{fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use redis::{
    Client, RedisResult, aio::ConnectionLike, cluster::ClusterClient, sentinel::SentinelClient,
};

use self::{
    link::{Link, Source},
    script::{Reply, Runner, Step},
};
use super::{
    Claim, Claimed, OwnerToken, Record, StorageKey, Store, StoreError,
    batch::{Batcher, Executor},
    dial,
};

/// Keeps records in Redis or Valkey: one server, a Cluster, or a primary that Sentinel watches.
///
/// The server must have `maxmemory-policy noeviction`, and the store warns if it does not. What
/// the server loses in a crash or a failover runs again on retry. The store reconnects by itself
/// after a restart, a timeout or a failover. Cheap to clone.
#[derive(Clone)]
pub struct RedisStore(Arc<Dispatch>);

enum Dispatch {
    Batched(Batcher<Runner>),
    /// In a cluster, one script can only touch keys of one slot.
    OneByOne(Runner),
}

impl RedisStore {
    /// Connects to one of these. With `rediss` in place of `redis` it uses TLS and the system's
    /// roots, and makes `ring` rustls's default provider if the program has not chosen one.
    ///
    /// ```text
    /// redis://[user:password@]host[:port][/database]        a server, or any node of a cluster
    /// redis+cluster://[user:password@]host:port,host:port
    /// redis+sentinel://[user:password@]host:port,host:port/service[/database][?sentinel_password=…]
    /// ```
    ///
    /// # Errors
    ///
    /// If the URL is wrong or the server cannot be reached.
    pub async fn connect(url: &str) -> Result<Self, StoreError> {
        let source = url::parse(url)
            .map_err(|error| StoreError::context("the Redis URL is not valid", error))?;
        dial::first_contact("Redis", url, Self::open(source)).await
    }

    async fn open(mut source: Source) -> RedisResult<Self> {
        if let Source::Server(client) = &source {
            let server = link::open_server(client).await?;
            // A missing password shows only once a command is sent.
            server.send(&redis::cmd("PING")).await?;
            if server_info::is_cluster(&*server).await {
                source =
                    Source::Cluster(ClusterClient::new([client.get_connection_info().clone()])?);
            }
        }
        let link = Link::new(source);
        link.connect().await?;
        Ok(Self::over(link))
    }

    /// Uses the service's client for one server, with its credentials and certificates. It
    /// connects on first use.
    pub fn from_client(client: Client) -> Self {
        Self::over(Link::new(Source::Server(client)))
    }

    /// As [`from_client`](Self::from_client), for a cluster.
    pub fn from_cluster(client: ClusterClient) -> Self {
        Self::over(Link::new(Source::Cluster(client)))
    }

    /// As [`from_client`](Self::from_client), for a client that asks Sentinel for the primary.
    pub fn from_sentinel(client: SentinelClient) -> Self {
        Self::over(Link::new(Source::Sentinel(client.into())))
    }

    /// Shares a connection that the service has, such as a `ConnectionManager`.
    ///
    /// Reconnecting is then up to that connection, and calls are not batched.
    pub fn from_connection(
        connection: impl ConnectionLike + Clone + Send + Sync + 'static,
    ) -> Self {
        Self::over(Link::new(Source::Given(Arc::new(connection))))
    }

    fn over(link: Arc<Link>) -> Self {
        Self(Arc::new(match link.has_one_server() {
            true => Dispatch::Batched(Batcher::new(Runner(link))),
            false => Dispatch::OneByOne(Runner(link)),
        }))
    }

    async fn take(&self, step: Step) -> Result<Reply, StoreError> {
        match &*self.0 {
            Dispatch::Batched(batcher) => batcher.call(step).await?,
            Dispatch::OneByOne(runner) => {
                Box::pin(runner.execute(&[step])).await?.pop().ok_or_else(StoreError::unreadable)?
            }
        }
    }

    async fn does(&self, step: Step) -> Result<bool, StoreError> {
        Ok(matches!(self.take(step).await?, Reply::Done))
    }
}

impl Store for RedisStore {
    async fn claim(&self, claim: &Claim) -> Result<Claimed, StoreError> {
        Ok(match self.take(Step::claim(claim)).await? {
            Reply::Done => Claimed::Won,
            Reply::Found(record) => Claimed::Taken(record),
            Reply::NotDone => Claimed::Contended,
        })
    }

    async fn take_over(&self, claim: &Claim, previous: OwnerToken) -> Result<bool, StoreError> {
        self.does(Step::take_over(claim, previous)).await
    }

    async fn renew(
        &self,
        key: &StorageKey,
        owner: OwnerToken,
        lease: Duration,
        ttl: Duration,
    ) -> Result<bool, StoreError> {
        self.does(Step::renew(key, owner, lease, ttl)).await
    }

    async fn complete(
        &self,
        key: &StorageKey,
        owner: OwnerToken,
        data: Bytes,
        ttl: Duration,
    ) -> Result<bool, StoreError> {
        self.does(Step::complete(key, owner, &data, ttl)).await
    }

    async fn release(&self, key: &StorageKey, owner: OwnerToken) -> Result<(), StoreError> {
        self.does(Step::release(key, owner)).await.map(drop)
    }

    async fn get(&self, key: &StorageKey) -> Result<Option<Record>, StoreError> {
        Ok(match self.take(Step::get(key)).await? {
            Reply::Found(record) => Some(record),
            Reply::Done | Reply::NotDone => None,
        })
    }

    async fn forget(&self, key: &StorageKey, owner: OwnerToken) -> Result<bool, StoreError> {
        self.does(Step::forget(key, owner)).await
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore").finish_non_exhaustive()
    }
}
