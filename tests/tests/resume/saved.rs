//! What a store holds of a request.

use idem_runtime::{EncryptionKey, RunState, Scope, store::AnyStore};
use idem_tests::{process::output_of, seconds, servers::Postgres, stores::Site};
use tokio::time::sleep;

use crate::shop::{DOORS, Door, Shop, Twist, request};

const IN_HEADERS: &str = "header-marker";
const IN_BODY: &str = "body-marker";

/// `dump` gives all that the store holds.
async fn check(store: AnyStore, dump: impl AsyncFn() -> Vec<u8>) {
    let holds = async |marker: &str| {
        let text = String::from_utf8_lossy(&dump().await).to_ascii_lowercase();
        text.contains(marker) || text.contains(&hex::encode(marker))
    };
    let plain = Shop::on(store, |builder| builder);
    let encrypted = plain.clone().with(|it| it.encryption(EncryptionKey::from_bytes([1; 32]), []));
    for (shop, item) in [(encrypted, "encrypted"), (plain, "plain")] {
        shop.twist(item, "ship", Twist::Fail(502), 1);
        let instance = shop.instance();
        let sent = request(item)
            .header("authorization", format!("Bearer 7 {IN_HEADERS}"))
            .header("cookie", format!("session={IN_HEADERS}"))
            .header("x-api-key", IN_HEADERS)
            .json(format!(r#"{{"item":"{item}","note":"{IN_BODY}"}}"#));
        sent.send(&instance.router()).await.assert_ran(502);
        assert_eq!((holds(IN_HEADERS).await, holds(IN_BODY).await), (false, item == "plain"));
        let resumer = tokio::spawn(instance.resumer().run());
        shop.wait_for(Door::Handler, item, RunState::Completed).await;
        resumer.abort();
        assert!(!holds(IN_BODY).await, "the request is kept after its end");
    }
}

#[tokio::test]
async fn sqlite_holds_no_credential_and_no_request_after_its_end() {
    let site = Site::sqlite();
    let (store, copy) = (site.store().await, format!("{}.copy", &site.url["sqlite://".len()..]));
    let pool = sqlx::SqlitePool::connect(&site.url).await.unwrap();
    check(store, async || {
        sqlx::query("VACUUM INTO ?").bind(&copy).execute(&pool).await.unwrap();
        let dump = std::fs::read(&copy).unwrap();
        std::fs::remove_file(&copy).unwrap();
        dump
    })
    .await;
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn postgres_holds_no_credential_and_no_request_after_its_end() {
    let site = Site::postgres();
    let database = site.url.rsplit('/').next().unwrap();
    let dump = async || output_of(Postgres::shared().client("pg_dump").arg(database)).into_bytes();
    check(site.store().await, dump).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn redis_holds_no_credential_and_no_request_after_its_end() {
    let site = Site::in_redis([idem_tests::servers::Redis::start("rdbcompression no")]);
    let client = redis::Client::open(&*site.url).unwrap();
    check(site.store().await, async || {
        let mut redis = client.get_multiplexed_async_connection().await.unwrap();
        let keys: Vec<Vec<u8>> = redis::cmd("KEYS").arg("*").query_async(&mut redis).await.unwrap();
        let mut dump = keys.concat();
        for key in keys {
            let value =
                redis::cmd("DUMP").arg(key).query_async::<Option<Vec<u8>>>(&mut redis).await;
            dump.extend(value.unwrap().unwrap_or_default());
        }
        dump
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn an_instance_without_the_encryption_key_leaves_it_to_one_that_has_it() {
    let plain = Shop::in_memory();
    let shop = plain.clone().with(|it| it.encryption(EncryptionKey::from_bytes([1; 32]), []));
    shop.fail(Door::Handler, "book", 1).await;
    let ignorant = tokio::spawn(plain.instance().resumer().run());
    sleep(seconds(60)).await;
    ignorant.abort();
    assert_eq!(shop.record(Door::Handler, "book").await.unwrap().attempts, Some(0));
    shop.start();
    shop.assert_finished(Door::Handler, "book").await;
}

#[tokio::test(start_paused = true)]
async fn an_erased_callers_request_is_not_resumed() {
    let shop = Shop::in_memory();
    shop.fail(Door::Handler, "book", 1).await;
    shop.operator().erase(Scope::new(7_u64)).await.unwrap();
    shop.start();
    sleep(seconds(600)).await;
    assert!(shop.record(Door::Handler, "book").await.is_none());
    assert_eq!(shop.effects("book"), ["charge"]);
}

#[tokio::test(start_paused = true)]
async fn a_request_too_large_to_save_is_refused_with_the_limit_before_it_runs() {
    let (shop, item) =
        (Shop::in_memory().with(|builder| builder.response_limit(200)), "x".repeat(250));
    for door in DOORS {
        assert_eq!(shop.instance().order(door, &item).await, Err(413));
    }
    let reply = request(&item).send(&shop.instance().router()).await;
    assert!(reply.assert_error(413, "too_large_to_save").text().contains("200 bytes"), "{reply:?}");
    assert!(shop.runs(&item).is_empty());
}
