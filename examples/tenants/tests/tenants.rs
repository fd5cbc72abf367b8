//! The example does what it prints.

use std::process::Command;

use axum::http::Method;
use idem_tests::{post, process::Process};

#[tokio::test]
async fn tenants_are_apart_and_the_api_describes_and_measures_itself() {
    let (_process, address) =
        Process::serving(Command::new(env!("CARGO_BIN_EXE_tenants")).env("PORT", "0"));
    let order = |api_key| {
        post("/orders")
            .key("1")
            .header("x-api-key", api_key)
            .json(r#"{"item":"tea"}"#)
            .send_to(address)
    };
    let (north, south) = (order("north-key").await, order("south-key").await);
    assert_eq!(south.assert_ran(200).json()["tenant"], "south");
    order("north-key").await.assert_replays(&north);
    order("wrong").await.assert_ran(401);

    let get = |path| post(path).method(Method::GET).send_to(address);
    assert_eq!(
        get("/openapi.json").await.json()["paths"]["/orders"]["post"]["parameters"][0]["name"],
        "Idempotency-Key"
    );
    assert!(
        get("/metrics")
            .await
            .text()
            .contains(r#"idem_requests_total{route="/orders",outcome="replayed"} 1"#)
    );
}
