//! Which loggers show a response. It is a program of its own, since it turns every one on.

use std::collections::BTreeSet;

use diesel::connection::{InstrumentationEvent, set_default_instrumentation};
use idem_adapter_suite::{
    Bench, INSERT, bb8, diesel as deadpool, sea_orm, sqlx_08, tokio_postgres,
};
use idem_runtime::{Idempotency, TxSettings};
use idem_tests::logs::Logs;

const SECRET: &str = "the-result-of-the-job";

/// The level and the target of each line that has the secret as text, hex or a list of bytes.
fn loggers_of_the_secret(log: &str) -> BTreeSet<&str> {
    let hex = String::from_iter(SECRET.bytes().map(|byte| format!("{byte:02x}")));
    let list = format!("{:?}", SECRET.as_bytes());
    let forms = [SECRET, &hex, list.trim_matches(['[', ']'])];
    let lines = log.lines().filter(|line| forms.iter().any(|form| line.contains(form)));
    lines.map(|line| line.split(": ").next().unwrap()).collect()
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn only_the_loggers_that_the_manual_names_show_a_response() {
    set_default_instrumentation(|| {
        Some(Box::new(|event: InstrumentationEvent<'_>| tracing::debug!("{event:?}")))
    })
    .unwrap();
    for (client, expected) in [
        (sqlx_08::client(), None),
        (sea_orm::client(), None),
        (deadpool::client(), Some("DEBUG tokio_postgres::query")),
        (bb8::client(), Some("DEBUG tokio_postgres::query")),
        (tokio_postgres::client(), None),
    ] {
        let (bench, logs) = (Bench::new(client).await, Logs::capture());
        for has_tx in [false, true] {
            let work = async |operation| {
                if has_tx {
                    let tx = (bench.client.tx_of)(&operation, TxSettings::new());
                    tx.unwrap().execute(INSERT).await?;
                }
                Ok::<_, String>(SECRET.to_owned())
            };
            let job = Idempotency::new(bench.store.clone()).job("secret");
            job.run(has_tx.to_string(), &(), work).await.unwrap();
        }
        let log = logs.text();
        assert!(log.contains("INSERT INTO ledger"), "the client's logger is off");
        assert_eq!(loggers_of_the_secret(&log), BTreeSet::from_iter(expected));
    }
}
