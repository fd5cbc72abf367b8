//! Records in each layout that has been written. The files in `fixtures` never change.
//!
//! Those in `named` and `encrypted` come from a separate implementation of `docs/formats.md`.

use idem_runtime::{
    Builder, EncryptionKey, Filter, Idempotency, Operation, SqliteStore, store::AnyStore,
};
use idem_tests::{
    client::Outgoing,
    rig::{self, Door, Rig},
    servers::{Postgres, Redis},
    stores::SqliteFile,
};

/// The fixtures' caller is an `Authorization` header.
fn order(key: &str) -> Outgoing {
    rig::order(key).unverified()
}

async fn assert_replays_from(url: &str) {
    assert_replays(Idempotency::builder(AnyStore::connect(url).await.unwrap())).await;
}

async fn assert_replays(builder: Builder) {
    let rig = Rig::new(Door::Attribute, builder.scope_by_authorization());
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

    let job = rig.idem.job("mail").replay_scope("admin");
    assert_eq!(job.run("job", &7, async |_| Err::<String, _>(())).await.unwrap().value, "sent");
}

#[tokio::test]
async fn sqlite() {
    let file = SqliteFile::default();
    let pool = sqlx::SqlitePool::connect(&format!("{}?mode=rwc", file.url)).await.unwrap();
    sqlx::raw_sql(include_str!("../../fixtures/v1/sqlite.sql")).execute(&pool).await.unwrap();
    assert_eq!(names(&loaded(&file, "").await).await, "- - - - -");
    assert_replays_from(&file.url).await;
}

async fn loaded(file: &SqliteFile, fixture: &'static str) -> Builder {
    let store = SqliteStore::connect(&file.url).await.unwrap();
    sqlx::raw_sql(fixture).execute(store.pool()).await.unwrap();
    Idempotency::builder(store)
}

async fn names(builder: &Builder) -> String {
    let page = builder.clone().build().list(Filter::new()).next_page().await.unwrap().unwrap();
    let names = page.into_iter().map(|record| record.route.or(record.job).unwrap_or("-".into()));
    Vec::from_iter(names).join(" ")
}

#[tokio::test]
async fn named() {
    let file = SqliteFile::default();
    let builder = loaded(&file, include_str!("../../fixtures/named/sqlite.sql")).await;
    assert_eq!(names(&builder).await, "/{*path} /{*path} /{*path} /{*path} mail");
    assert_replays(builder).await;
}

#[tokio::test]
async fn withheld() {
    let file = SqliteFile::default();
    let builder = loaded(&file, include_str!("../../fixtures/named/withheld.sql")).await;
    let rig = Rig::new(Door::Attribute, builder.scope_by_authorization());
    rig.send(&order("spent")).await.assert_spent("withheld", Some(201));
}

#[tokio::test]
async fn encrypted() {
    let file = SqliteFile::default();
    let builder = loaded(&file, include_str!("../../fixtures/encrypted/sqlite.sql")).await;
    assert_eq!(names(&builder).await, "/{*path} /{*path} /{*path} /{*path} mail -");
    let builder = builder.encryption(EncryptionKey::from_bytes([1; 32]), []);
    assert_replays(builder.clone()).await;

    let steps = async |op: Operation| {
        let again = async |_| Err::<u8, _>("it ran again");
        Ok::<_, &str>([op.step("a", again).await?, op.step(("ship", 7), again).await?])
    };
    assert_eq!(builder.build().job("buy").run("k", &1, steps).await.unwrap().value, [11, 13]);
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
