//! What `INFO` tells about a server. Managed services that refuse `CONFIG` still answer it.

use redis::{InfoDict, RedisResult, Value};

use super::connection::{self, Connection};

/// A proxy may pass on the answer of a node behind it.
pub(super) async fn says_cluster(connection: &dyn Connection) -> RedisResult<bool> {
    Ok(reports(connection).await?.iter().any(|info| info.get("cluster_enabled") == Some(1)))
}

/// One for each node that answers. A user who may not run `INFO` gets none.
pub(super) async fn reports(connection: &dyn Connection) -> RedisResult<Vec<InfoDict>> {
    let reports = match connection.ask(&redis::cmd("INFO")).await {
        Ok(Value::Map(by_node)) => by_node.into_iter().map(|(_, report)| report).collect(),
        Err(error) if connection::is_broken(&error) => return Err(error),
        reply => Vec::from_iter(reply),
    };
    Ok(reports.into_iter().filter_map(|report| redis::from_redis_value(report).ok()).collect())
}
