//! Records as format version 1 wrote them. The files in `fixtures/v1` never change.

use idem_runtime::{Idempotency, store::AnyStore};
use idem_tests::{
    rig::order,
    servers::{Postgres, Redis},
    stores::SqliteFile,
};

use crate::rig;

async fn assert_replays_from(url: &str) {
    let store = AnyStore::connect(url).await.unwrap();
    let rig = rig(store.clone());
    let result = rig.send(&order("result").json(r#"{"currency":"eur","amount":100}"#)).await;
    assert!(
        result.is_replay() && result.status == 201 && result.json()["key"] == "result",
        "{result:?}"
    );
    assert_eq!(result.headers.get_all("link").iter().collect::<Vec<_>>(), ["</a>", "</b>"]);
    assert_eq!(result.headers["x-latin"].as_bytes(), b"caf\xe9");
    rig.send(&order("result").with_other_amount()).await.assert_error(422, "key_reused");
    rig.send(&order("spent")).await.assert_spent("too_large", Some(201));
    rig.send(&order("running")).await.assert_error(409, "in_progress");
    assert_eq!(rig.send(&order("crashed")).await.assert_ran(201).json()["takeover"], true);

    let job = Idempotency::new(store).job("mail").replay_scope("admin");
    assert_eq!(job.run("job", &7, async |_| Err::<String, _>(())).await.unwrap().value, "sent");
}

#[tokio::test]
async fn sqlite() {
    let file = SqliteFile::default();
    let pool = sqlx::SqlitePool::connect(&format!("{}?mode=rwc", file.url)).await.unwrap();
    sqlx::raw_sql(include_str!("../../fixtures/v1/sqlite.sql")).execute(&pool).await.unwrap();
    assert_replays_from(&file.url).await;
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn postgres() {
    let url = Postgres::shared().database();
    let pool = sqlx::PgPool::connect(&url).await.unwrap();
    sqlx::raw_sql(include_str!("../../fixtures/v1/postgres.sql")).execute(&pool).await.unwrap();
    assert_replays_from(&url).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn redis() {
    let server = Redis::start("");
    let mut connection = redis::Client::open(server.url()).unwrap().get_connection().unwrap();
    for line in
        include_str!("../../fixtures/v1/redis.txt").lines().filter(|line| !line.starts_with('#'))
    {
        let [key, lifetime, value] = line.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        redis::cmd("PSETEX")
            .arg(key)
            .arg(lifetime)
            .arg(hex::decode(value).unwrap())
            .exec(&mut connection)
            .unwrap();
    }
    assert_replays_from(&server.url()).await;
}
