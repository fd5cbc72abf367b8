//! Golden vectors of the digests, which all format versions share. If one of these fails, every stored key would run again.
//!
//! The values come from a separate implementation of `docs/formats.md`, not from this code.

use std::{net::SocketAddr, time::Duration};

use axum::{
    extract::ConnectInfo,
    routing::{MethodRouter, post as route},
};
use idem_runtime::{Builder, Idempotency, Principal, idempotent};
use idem_tests::{
    client::Outgoing,
    post,
    rig::{Rig, order},
    stores::ModelStore,
};
use serde_json::Value;

use crate::{
    fingerprints::{typed, untyped},
    wired,
};

#[idempotent(key_prefix = "billing", across_routes, scope = || ("acme", uuid::Uuid::from_u128(7)))]
async fn billing(_: String) {}

fn vouching(builder: Builder) -> Builder {
    builder.scope_by_authorization().scope_by_address()
}

struct Stored {
    key: String,
    /// The exact digest and the canonical one.
    fingerprint: [String; 2],
    replay_scope: String,
}

impl Stored {
    fn only(store: &ModelStore) -> Self {
        let [(key, data)] = &store.contents()[..] else { panic!("one record was expected") };
        // After the version, the state and six bytes of time.
        let digests = &data[8..];
        Self {
            key: key.clone(),
            fingerprint: [hex::encode(&digests[..32]), hex::encode(&digests[32..64])],
            replay_scope: hex::encode(&digests[65..][..digests[64].into()]),
        }
    }

    async fn by(handler: MethodRouter, request: Outgoing) -> Self {
        let store = ModelStore::default();
        request
            .key("k")
            .unverified()
            .send(&wired(vouching(Idempotency::builder(store.clone())).build(), handler).0)
            .await
            .assert_ran(200);
        Self::only(&store)
    }
}

fn request() -> Outgoing {
    post("/a%20b/c")
}

fn from_an_address() -> Outgoing {
    request().without("authorization").extension(ConnectInfo(SocketAddr::from(([192, 0, 2, 1], 1))))
}

#[tokio::test]
async fn storage_keys() {
    let vectors = [
        (
            route(untyped),
            request(),
            "idempotency:0f1ef93529cc15b4:ef039131630092f080bbafb2db2b1f56f130958683c2e9b69ead0824beaf7318",
        ),
        (
            route(untyped),
            request().extension(Principal::new(42)),
            "idempotency:47d77be984c0d8aa:61ac6b49e6d7c5f13ef13ad28d266814a6cd00a27aabf5198c2924ea4dcb00f3",
        ),
        (
            route(untyped),
            from_an_address(),
            "idempotency:fd8f9a9bb2c6b205:aad7a409bf7146d6c9f5137ba7c86408a9d7d32311d57d4dcefcafff4ceffb12",
        ),
        (
            route(billing),
            request(),
            "billing:304b8717c1713e35:eb1f36d29221b4850f4c162c95e64b13ee789d2173ce9d936d6dcec6bc430c8d",
        ),
    ];
    for (handler, request, expected) in vectors {
        assert_eq!(Stored::by(handler, request).await.key, expected);
    }
}

#[tokio::test]
async fn fingerprints() {
    let json = request().json(r#"{"b":[1.50,-2,true,null],"a":"x"}"#);
    let multipart = "--b\r\nContent-Disposition: form-data; name=\"a\"\r\n\r\nx\r\n--b--\r\n";
    let vectors = [
        (
            route(typed::<Value>),
            json.clone(),
            [
                "631e7a10696e2071150ffef64033765684daca84bb41f6b60bb59177ac083f9f",
                "1c34528ab2328fbaec1809a30b3e487c90eda467116b0997b18dd6ada2d363e6",
            ],
        ),
        (
            route(untyped),
            json,
            [
                "631e7a10696e2071150ffef64033765684daca84bb41f6b60bb59177ac083f9f",
                "a39ca222d05ebbde5f646696bf157608c72217b52399fa240a578278f5e18535",
            ],
        ),
        (
            route(typed::<Value>),
            request().json(format!(r#"{{"a":"{}"}}"#, "x".repeat(600))),
            [
                "a54a1fa0abf29af023b51a12f89a4d346b36f5c18e79f6d81f964ac66e571ec7",
                "3177f234fd5da2858e52a88b2f6fd550d42bcb1e2b4fe2e1997d78224080b279",
            ],
        ),
        (
            route(untyped),
            post("/a?q=1").form("b=2&a=x+y"),
            [
                "cde5835afcc034738563d98bdac9cf917d53256e0adaab91d06feb4c3f16ea4a",
                "a6c410a12ac81fab7f9c0fe66a5fa4447580170790ac1a3fb0dccd20c2b0b27f",
            ],
        ),
        (
            route(untyped),
            request().body("multipart/form-data; boundary=b", multipart),
            [
                "a090d56c54dcd3387404f21e28dde47582ef9297603544b5305d4606ba93b55e",
                "d89e3194fe72c58a30bc263d5823233c9c271a9355c782ba5478eb2f70639da7",
            ],
        ),
        (
            route(billing),
            request().body("text/plain", "x"),
            [
                "f8bb45ca1be4520ad5850346b5726b64709715e17eed9ae83f5c96d095f4feb7",
                "f8bb45ca1be4520ad5850346b5726b64709715e17eed9ae83f5c96d095f4feb7",
            ],
        ),
    ];
    for (handler, request, expected) in vectors {
        assert_eq!(Stored::by(handler, request).await.fingerprint, expected);
    }
}

#[tokio::test]
async fn a_replay_scope() {
    #[idempotent(replay_scope = || "admin")]
    async fn handler() {}
    let stored = Stored::by(route(handler), from_an_address().header("cookie", "b=2; a=1")).await;
    assert_eq!(stored.replay_scope, "e9ebc73fb4f8034d279442b83e85b0e1");
}

#[tokio::test]
async fn a_job() {
    let store = ModelStore::default();
    let request = (1, Some(()), Ok::<_, ()>("x"));
    Idempotency::new(store.clone())
        .job("mail")
        .run("k", &request, async |_| Ok::<_, ()>(()))
        .await
        .unwrap();
    let stored = Stored::only(&store);
    assert_eq!(
        stored.key,
        "idempotency:1b9a8e366afbc156:2f015330b4051c469d17dfaf2273931b4b6d837c102d87cfe2d8e7ffb5cece0e"
    );
    assert_eq!(
        stored.fingerprint,
        ["1fd013f895ad4bc4cd205973bf51899fb2718d06383908785449d6640a9b86fc"; 2]
    );
}

#[tokio::test]
async fn a_downstream_key() {
    // With this `ttl`, the key's epoch stays the same for decades.
    let rig = Rig::with(|builder| vouching(builder).ttl(Duration::from_hours(36_500 * 24)));
    let reply = rig.send(&order("k").unverified()).await;
    assert_eq!(reply.json()["charge"], "0665557e-a0c2-4089-9ba9-167062b3b165");
}

#[tokio::test]
async fn a_fingerprint_with_a_further_value_and_without_its_query() {
    #[idempotent(fingerprint_also = || "v2", ignore_query)]
    async fn versioned(_: String) {}
    let stored = Stored::by(route(versioned), post("/a?ts=1").body("text/plain", "x")).await;
    assert_eq!(
        stored.fingerprint,
        ["559bd1829a50b18b5c1c88d40d94aa9f725faa7503d5529b27501c24403f723d"; 2]
    );
}
