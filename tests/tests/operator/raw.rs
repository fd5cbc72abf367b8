//! Reads and writes a store behind idem's back.

use idem_tests::stores::Site;
use redis::Commands;
use sqlx::{AssertSqlSafe, Connection, PgConnection, SqliteConnection};

/// Runs a statement, and returns its rows of a key and data.
pub async fn sql(site: &Site, statement: &str) -> Vec<(String, Vec<u8>)> {
    let statement = AssertSqlSafe(statement.to_owned());
    if site.url.starts_with("sqlite") {
        let mut connection = SqliteConnection::connect(&site.url).await.unwrap();
        sqlx::query_as(statement).fetch_all(&mut connection).await.unwrap()
    } else {
        let mut connection = PgConnection::connect(&site.url).await.unwrap();
        sqlx::query_as(statement).fetch_all(&mut connection).await.unwrap()
    }
}

/// Every record and every step, each with its record's key.
pub async fn rows(site: &Site) -> Vec<(String, Vec<u8>)> {
    if site.nodes.is_empty() {
        let steps =
            if site.url.starts_with("sqlite") { "idem_steps" } else { "idem_records_steps" };
        let all =
            format!("SELECT key, data FROM idem_records UNION ALL SELECT key, data FROM {steps}");
        return sql(site, &all).await;
    }
    let mut rows = Vec::new();
    for node in &site.nodes {
        let mut connection = redis::Client::open(node.url()).unwrap().get_connection().unwrap();
        for key in connection.keys::<_, Vec<String>>("*").unwrap() {
            let values: Vec<Vec<u8>> =
                match &*redis::cmd("TYPE").arg(&key).query::<String>(&mut connection).unwrap() {
                    "hash" => connection.hvals(&key).unwrap(),
                    "string" => vec![connection.get(&key).unwrap()],
                    // The indexes hold only keys and owners.
                    "zset" | "none" => continue,
                    other => panic!("{key} is a {other}"),
                };
            rows.extend(values.into_iter().map(|value| (key.clone(), value)));
        }
    }
    rows
}
