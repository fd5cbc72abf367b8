//! The example does what it prints.

use std::process::Command;

use axum::http::Method;
use idem_tests::{post, process::Process, stores::SqliteFile};

#[tokio::test]
async fn money_moves_once_and_a_refusal_moves_none() {
    let file = SqliteFile::default();
    let start = || {
        Process::serving(
            Command::new(env!("CARGO_BIN_EXE_ledger"))
                .env("PORT", "0")
                .env("IDEM_STORE", &file.url),
        )
    };
    let transfer = |key, body| post("/accounts/checking/transfers").key(key).json(body);
    let rent = transfer("rent", r#"{"to":"savings","amount":300}"#);
    let (process, address) = start();
    let first = rent.send_to(address).await;
    drop(process);

    let (_process, address) = start();
    rent.send_to(address).await.assert_replays(first.assert_ran(200));
    let others = transfer("rent", r#"{"to":"savings","amount":0}"#);
    others.header("authorization", "Bearer second").send_to(address).await.assert_ran(200);
    transfer("much", r#"{"to":"savings","amount":701}"#).send_to(address).await.assert_ran(402);
    transfer("lost", r#"{"to":"nowhere","amount":1}"#).send_to(address).await.assert_ran(404);
    assert_eq!(post("/accounts/checking").method(Method::GET).send_to(address).await.text(), "700");
}
