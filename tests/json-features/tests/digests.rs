//! The same tests pass with the feature `on` and without it.

use axum::{
    Extension, Json, Router,
    body::Body,
    http::{Request, request::Parts},
    routing::post,
};
use idem_runtime::{
    Error, Filter, Idempotency, IdempotencyLayer, MemoryStore, Principal, idempotent, store::Store,
};
use serde::Deserialize;
use serde_json::{Value, json};
use tower::ServiceExt;

const NUMBERS: &str = r#"{"rate": 1.5, "extra": {"z": [0, 7, -7, -0, 1.0, 0.1, -2.5e-7, 1e21, 100000000000000000000,
    18446744073709551615, -9223372036854775808, 5e-324], "a": {"n": 2.25}}, "more": 0.25}"#;

const RESPELLED: &str = r#"{"more": 25e-2, "extra": {"a": {"n": 2.250}, "z": [0, 7, -7, -0.0, 1.00, 1E-1, -0.00000025,
    1e+21, 1e20, 18446744073709551615, -9223372036854775808, 5e-324]}, "rate": 1.50}"#;

const DOORS: [&str; 6] = ["typed", "value", "closure", "layer", "layer-closure", "job"];

#[derive(Deserialize)]
#[expect(dead_code, reason = "only the fingerprint reads them")]
struct Order {
    rate: f64,
    extra: Value,
    #[serde(flatten)]
    rest: Value,
}

#[idempotent]
async fn typed(_: Json<Order>) {}

#[idempotent]
async fn value(_: Json<Value>) {}

#[idempotent(fingerprint = |body| body)]
async fn closure(Json(body): Json<Value>) {}

fn idem() -> Idempotency {
    Idempotency::new(MemoryStore::new())
}

/// The canonical digest in the request's record.
async fn digest(door: &str, body: &str) -> String {
    let store = MemoryStore::new();
    let idem = Idempotency::new(store.clone());
    send(idem.clone(), door, body).await;
    let listed = idem.list(Filter::new()).next_page().await.unwrap().unwrap().remove(0);
    let data = store.get(&listed.storage_key).await.unwrap().unwrap().data;
    // After the version, the state, six bytes of time and the exact digest.
    data[40..72].iter().map(|byte| format!("{byte:02x}")).collect()
}

async fn send(idem: Idempotency, door: &str, body: &str) {
    let parsed = serde_json::from_str::<Value>(body).unwrap();
    if door == "job" {
        idem.job("job").run("k", &parsed, async |_| Ok::<_, Error>(())).await.unwrap();
        return;
    }
    let plain = || post(async |_: String| ());
    let layer = || IdempotencyLayer::default_scope(idem.clone());
    let app = Router::new()
        .route("/typed", post(typed))
        .route("/value", post(value))
        .route("/closure", post(closure))
        .route("/layer", plain().layer(layer()))
        .route(
            "/layer-closure",
            plain().layer(layer().fingerprint(move |_: &Parts| parsed.clone())),
        )
        .layer(Extension(idem));
    let request = Request::post(format!("/{door}"))
        .header("idempotency-key", "k")
        .header("content-type", "application/json")
        .extension(Principal::new(1))
        .body(Body::from(body.to_owned()));
    let response = app.oneshot(request.unwrap()).await.unwrap();
    assert_eq!(response.status(), 200, "{door}");
}

/// The values come from the first release, built without the features.
#[tokio::test]
async fn every_door_gives_the_released_digest() {
    let released = [
        "10d7f63ce79276dded4f9b490f960dc6d05de0459f7a5c463c04502742d5ba09",
        "10d7f63ce79276dded4f9b490f960dc6d05de0459f7a5c463c04502742d5ba09",
        "deebcd2ce867abd373edd69ee7bf266133ee7d180a841cef9bae61f174960bd5",
        "b534a2bea534c733787d4d17c9b1888bb6cd17661960f622eba9793c86c0a5f1",
        "deebcd2ce867abd373edd69ee7bf266133ee7d180a841cef9bae61f174960bd5",
        "deebcd2ce867abd373edd69ee7bf266133ee7d180a841cef9bae61f174960bd5",
    ];
    for body in [NUMBERS, RESPELLED] {
        let mut digests = Vec::new();
        for door in DOORS {
            digests.push(digest(door, body).await);
        }
        assert_eq!(digests, released);
    }
}

#[tokio::test]
async fn numbers_differ_exactly_when_the_program_can_tell_them_apart() {
    let pairs = [
        ("1.5", "1.25"),
        ("1", "1.0"),
        ("1.5", "\"1.5\""),
        ("100000000000000000001", "100000000000000000002"),
        ("0.1", "0.10000000000000000001"),
    ];
    for (a, b) in pairs {
        let is_same = a.parse::<Value>().unwrap() == b.parse::<Value>().unwrap();
        for door in ["value", "closure", "job"] {
            assert_eq!(digest(door, a).await == digest(door, b).await, is_same, "{door}: {a}, {b}");
        }
    }
}

#[tokio::test]
async fn an_object_that_imitates_a_number_is_still_an_object() {
    let imitation = digest("value", r#"{"$serde_json::private::Number": "1.5"}"#).await;
    assert_ne!(imitation, digest("value", "1.5").await);
}

#[tokio::test]
async fn a_result_with_numbers_replays() {
    let (job, result) = (idem().job("job"), NUMBERS.parse::<Value>().unwrap());
    for replayed in [false, true] {
        let work = async |_| Ok::<_, Error>(result.clone());
        let output = job.run("k", &json!(1), work).await.unwrap();
        assert_eq!((&output.value, output.replayed), (&result, replayed));
    }
}

/// The first release took serde_json's wrapper around a number for a map.
#[cfg(feature = "on")]
#[tokio::test]
async fn a_record_that_the_first_release_stored_with_the_feature_replays() {
    let job = idem().job("job");
    let stored = json!([{ "$serde_json::private::Number": "1.5" }]);
    job.run("k", &stored, async |_| Ok::<_, Error>(1)).await.unwrap();
    let again = job.run("k", &json!([1.5]), async |_| Ok::<_, Error>(2)).await.unwrap();
    assert_eq!(again.value, 1);
}
