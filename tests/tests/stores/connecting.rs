//! A URL that cannot be used gives an error that names the cause and hides the password.

use idem_runtime::Idempotency;
use idem_tests::{process::free_port, servers::Redis};
use tempfile::TempDir;
use tokio::net::TcpListener;

async fn assert_refused(url: &str, cause: &str) {
    let error = Idempotency::connect(url).await.unwrap_err();
    assert!(error.to_string().contains(cause), "{url}: {error}");
    assert!(!format!("{error} {error:?}").contains("hush"), "{url}: {error:?}");
}

#[tokio::test]
async fn a_wrong_url() {
    let missing_folder =
        format!("sqlite://{}/no/such/folder.db", TempDir::new().unwrap().path().display());
    let cases = [
        ("", "names no known store"),
        ("user:hush@localhost", "names no known store"),
        ("mysql://user:hush@localhost/shop", "`postgres://`"),
        ("memory:hush", "names no known store"),
        ("postgres://user:hush#hush@localhost/shop", "Postgres URL is not valid"),
        ("postgres://user:hush@localhost/shop?sslmode=sometimes", "sometimes"),
        ("postgres://user:hush@localhost/shop?idem_table=a;b", "is not a table name"),
        ("postgres://user:hush@localhost:1,localhost:2/shop", "several hosts"),
        ("postgres://user:hush@localhost,localhost/shop", "several hosts"),
        ("postgres:///shop?password=hush&host=localhost,localhost", "several hosts"),
        ("redis://:hush@localhost:port", "Redis URL is not valid"),
        ("redis://:hush@localhost/first", "Redis URL is not valid"),
        ("redis+sentinel://:hush@localhost", "name the monitored service"),
        ("redis+sentinel://localhost/main?password=hush", "sentinel_password"),
        ("redis://:hush@localhost?idem_accept_eviction=yes", "`true` or `false`"),
        ("redis+cluster://:hush@localhost?idem_accept_evictions=true", "`idem_accept_eviction`"),
        ("sqlite::memory:", "use `memory:`"),
        ("sqlite://a.db?mode=sideways", "SQLite URL is not valid"),
        (&missing_folder, "folder.db"),
    ];
    for (url, cause) in cases {
        assert_refused(url, cause).await;
    }
}

#[tokio::test]
async fn a_server_that_is_not_there() {
    let address = format!("127.0.0.1:{}", free_port());
    for scheme in ["postgres", "POSTGRESQL", "redis", "rediss", "redis+cluster"] {
        assert_refused(&format!(" {scheme}://user:hush@{address}/0\n"), &format!("at {address}: "))
            .await;
    }
    assert_refused(&format!("postgres://user:hush@{address}/shop"), "refused").await;
    assert_refused(
        &format!("redis+sentinel://:hush@{address}/main?sentinel_password=hush"),
        "refused",
    )
    .await;
    assert_refused(
        &format!("postgres://user:hush@{address}/hush@localhost/shop"),
        "percent-encode",
    )
    .await;
}

#[tokio::test]
async fn a_server_that_never_answers() {
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let [postgres, redis] = ["postgres", "redis"]
        .map(|scheme| format!("{scheme}://u:hush@{}", silent.local_addr().unwrap()));
    tokio::join!(
        assert_refused(&postgres, "no answer within"),
        assert_refused(&redis, "no answer within")
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_wrong_or_missing_password() {
    let server = Redis::start("requirepass right");
    assert_refused(&format!("redis://:hush@{}", server.address()), "password").await;
    assert_refused(&server.url(), "uthentication").await;
    Idempotency::connect(&format!("redis://:right@{}", server.address())).await.unwrap();
}
