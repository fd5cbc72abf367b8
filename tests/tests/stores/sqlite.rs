//! SQLite: its file and its upkeep.

use futures_util::future::try_join_all;
use idem_runtime::SqliteStore;
use idem_tests::{eventually, rig::order, stores::SqliteFile};
use sqlx::{SqlitePool, query_scalar};

use crate::rig;

#[tokio::test(flavor = "multi_thread")]
async fn ten_instances_can_create_the_file_at_once_and_it_is_durable() {
    for _ in 0..5 {
        let file = SqliteFile::default();
        let stores = try_join_all((0..10).map(|_| SqliteStore::connect(&file.url))).await.unwrap();
        let settings = "SELECT journal_mode || ' ' || synchronous FROM pragma_journal_mode, pragma_synchronous";
        assert_eq!(
            query_scalar::<_, String>(settings).fetch_one(stores[0].pool()).await.unwrap(),
            "wal 2"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn on_the_services_pool_it_sweeps_expired_rows_unasked() {
    let file = SqliteFile::default();
    let pool = SqlitePool::connect(&format!("{}?mode=rwc", file.url)).await.unwrap();
    sqlx::raw_sql(SqliteStore::schema()).execute(&pool).await.unwrap();
    let expired = "WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 2500)
                   INSERT INTO idem_records (key, owner, expires_at, data) SELECT n, x'', 0, x'' FROM numbers";
    sqlx::raw_sql(expired).execute(&pool).await.unwrap();

    let rig = rig(SqliteStore::from_pool(pool.clone()));
    let first = rig.send(&order("k")).await;
    let rows = async || {
        query_scalar::<_, i64>("SELECT count(*) FROM idem_records").fetch_one(&pool).await.unwrap()
    };
    eventually("the rows are swept", async || (rows().await == 1).then_some(())).await;
    rig.send(&order("k")).await.assert_replays(&first);
}
