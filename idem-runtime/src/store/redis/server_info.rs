//! What `INFO` tells about a server. Managed services that refuse `CONFIG` still answer it.

use redis::Value;

use super::link::Connection;

pub(super) async fn is_cluster(connection: &dyn Connection) -> bool {
    values(connection, "cluster", "cluster_enabled").await.iter().any(|enabled| enabled == "1")
}

/// Every policy but `noeviction` drops live records, the `volatile` ones too.
pub(super) async fn evicting_policy(connection: &dyn Connection) -> Option<String> {
    values(connection, "memory", "maxmemory_policy")
        .await
        .into_iter()
        .find(|policy| policy != "noeviction")
}

/// A field's value on each node that answers. A user who may not run `INFO` gets none.
async fn values(connection: &dyn Connection, section: &str, field: &str) -> Vec<String> {
    let reports = match connection.send(redis::cmd("INFO").arg(section)).await {
        Ok(Value::Map(by_node)) => by_node.into_iter().map(|(_, report)| report).collect(),
        reply => Vec::from_iter(reply),
    };
    let value = |report| redis::from_redis_value::<redis::InfoDict>(report).ok()?.get(field);
    reports.into_iter().filter_map(value).collect()
}
