//! The example does what it prints, on the store that its environment names.

use std::process::Command;

use idem_tests::{post, process::Process, stores::SqliteFile};

#[tokio::test]
async fn a_charge_is_replayed_across_a_restart_only_from_a_durable_store() {
    let file = SqliteFile::default();
    for (store, survives) in [("memory:", false), (file.url.as_str(), true)] {
        let start = || {
            Process::serving(
                Command::new(env!("CARGO_BIN_EXE_payments"))
                    .env("PORT", "0")
                    .env("IDEM_STORE", store),
            )
        };
        let charge = post("/charges").key("order-1").json(r#"{"amount":500,"currency":"eur"}"#);
        let (process, address) = start();
        let first = charge.send_to(address).await;
        charge.send_to(address).await.assert_replays(first.assert_ran(201));
        charge.with_other_amount().send_to(address).await.assert_error(422, "key_reused");
        drop(process);

        let (_process, address) = start();
        assert_eq!(charge.send_to(address).await.is_replay(), survives);
    }
}
