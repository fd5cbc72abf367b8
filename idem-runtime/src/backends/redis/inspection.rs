//! Finds on connecting what would otherwise fail requests later.

use futures_util::future::join_all;
use redis::{ErrorKind, RedisError, RedisResult};

use super::{
    connection::within,
    destination::is_about_certificate,
    router::{GREETING_TIMEOUT, Router},
    slots::{Address, Shard},
};

/// A node that is only down passes, so that a service can start during a failover.
pub(super) async fn inspect(router: &Router, shards: &[Shard]) -> RedisResult<()> {
    if !router.is_cluster() {
        router.entrance().admit().await?;
        // Otherwise it is one server or a proxy, and nothing behind it need be reached.
        if !redirects(router, shards).await {
            return Ok(());
        }
    }
    // Any replica may be the next primary.
    let primaries = shards.iter().map(|shard| &shard.primary);
    let nodes: Vec<_> = primaries.chain(shards.iter().flat_map(|shard| &shard.replicas)).collect();
    let outcomes = join_all(nodes.iter().map(|address| admit(router, address))).await;
    let is_any_up = outcomes.iter().take(shards.len()).any(Result::is_ok);
    let mut failures = nodes.iter().zip(outcomes).filter_map(|(at, it)| Some((at, it.err()?)));
    match failures.find(|(_, error)| !is_any_up || is_lasting(error)) {
        None => Ok(()),
        Some((address, error)) => {
            let problem = "a node of the cluster cannot be used";
            Err((ErrorKind::Client, problem, format!("{address}: {error}{}", fix(&error))).into())
        }
    }
}

async fn admit(router: &Router, address: &Address) -> RedisResult<()> {
    let node = router.node_at(address)?;
    let greeting = async {
        node.server.ask(redis::cmd("PING")).await?;
        node.server.admit().await
    };
    within(GREETING_TIMEOUT, greeting).await
}

async fn redirects(router: &Router, shards: &[Shard]) -> bool {
    let keys = shards.iter().filter_map(Shard::some_key);
    let reads = keys.map(|key| router.entrance().ask(redis::cmd("PTTL").arg(key).clone()));
    join_all(reads).await.iter().any(|it| it.as_ref().is_err_and(|it| it.redirect_node().is_some()))
}

fn is_lasting(error: &RedisError) -> bool {
    matches!(error.kind(), ErrorKind::InvalidClientConfig | ErrorKind::AuthenticationFailed)
        || error.code() == Some("NOAUTH")
        || is_about_certificate(error)
}

fn fix(error: &RedisError) -> &'static str {
    if is_about_certificate(error) {
        ". Its certificate must have that address, its `cluster-announce-hostname`, or the URL's first host"
    } else if is_lasting(error) {
        ""
    } else {
        ". The nodes must be reachable at the addresses that they announce"
    }
}
