//! The example does what it prints.

use std::process::Command;

use idem_tests::{post, process::Process};

#[tokio::test]
async fn two_deliveries_make_one_shipment() {
    let (_process, address) =
        Process::serving(Command::new(env!("CARGO_BIN_EXE_webhooks")).env("PORT", "0"));
    let delivery = |attempt: u8| {
        post("/events")
            .header("x-webhook-token", "demo")
            .json(format!(r#"{{"id":"evt_1","order":42,"attempt":{attempt}}}"#))
    };
    let first = delivery(1).send_to(address).await;
    delivery(2).send_to(address).await.assert_replays(first.assert_ran(200));
    delivery(3).without("x-webhook-token").send_to(address).await.assert_ran(401);
}
