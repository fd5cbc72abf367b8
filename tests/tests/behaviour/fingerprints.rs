//! The three promises of the fingerprint, and bad bodies.

use std::{
    collections::{HashMap, HashSet},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use axum::{
    Extension, Form, Json, Router,
    body::Bytes,
    extract::{DefaultBodyLimit, FromRequest, Multipart, Request, rejection::JsonRejection},
    http::StatusCode,
    routing::{MethodRouter, post as route},
};
use idem_runtime::{BodyFormat, Idempotency, TypedBody, idempotent};
use idem_tests::{
    client::Outgoing,
    post,
    rig::Order,
    stores::{Faulty, ModelStore},
};
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::{Value, value::RawValue};

use crate::{app, wired};

#[idempotent]
pub async fn typed<T: DeserializeOwned>(_: Json<T>) {}

#[idempotent]
pub async fn untyped(_: Bytes) {}

/// Under one key, each request of a group replays the others and conflicts with all other groups.
async fn assert_groups<B: AsRef<[u8]>>(
    handler: MethodRouter,
    request: impl Fn(&B) -> Outgoing,
    groups: &[&[B]],
) {
    let app = app(handler);
    let show =
        |body: &B| String::from_utf8_lossy(body.as_ref()).chars().take(200).collect::<String>();
    for (index, group) in groups.iter().enumerate() {
        let key = index.to_string();
        request(&group[0]).key(&key).send(&app).await.assert_ran(200);
        for (other_index, other) in
            groups.iter().enumerate().flat_map(|(i, group)| group.iter().map(move |body| (i, body)))
        {
            let reply = request(other).key(&key).send(&app).await;
            let expected = if other_index == index {
                (true, None)
            } else {
                (false, Some("key_reused".to_owned()))
            };
            assert_eq!(
                (reply.is_replay(), reply.code()),
                expected,
                "{} after {}: {reply:?}",
                show(other),
                show(&group[0])
            );
        }
    }
}

async fn assert_json(handler: MethodRouter, groups: &[&[&str]]) {
    assert_groups(handler, |body| post("/a").json(body), groups).await;
}

#[tokio::test]
async fn the_same_bytes_match_whatever_the_type_makes_of_them() {
    fn now() -> u64 {
        static CLOCK: AtomicU64 = AtomicU64::new(0);
        CLOCK.fetch_add(1, Relaxed)
    }
    #[derive(Deserialize)]
    #[expect(dead_code)]
    struct Before {
        tags: HashSet<String>,
        #[serde(default = "now")]
        at: u64,
    }
    #[derive(Deserialize)]
    #[expect(dead_code)]
    struct After {
        note: f32,
    }
    #[idempotent]
    async fn stricter(_: Result<Json<Order>, JsonRejection>) {}
    let idem = Idempotency::new(ModelStore::default());
    let request = post("/a").key("k").json(r#"{"tags":["a","b","c","d"],"note":1}"#);
    let first = request.send(&wired(idem.clone(), route(typed::<Before>)).0).await;
    for deployed in [route(typed::<Before>), route(typed::<After>), route(untyped), route(stricter)]
    {
        request.send(&wired(idem.clone(), deployed).0).await.assert_replays(first.assert_ran(200));
    }
}

#[tokio::test]
async fn every_value_that_a_struct_reads_counts_and_no_spelling_does() {
    #[derive(Deserialize, serde::Serialize, Default)]
    #[serde(default)]
    struct Payment {
        price: f64,
        id: u128,
        debt: i128,
        #[serde(skip_serializing)]
        secret: String,
        note: Option<String>,
        items: Vec<u8>,
        limits: HashMap<u32, Option<Box<Payment>>>,
    }
    let groups: &[&[&str]] = &[
        &["{}", " { }\r\n", r#"{"unknown":[1,{"a":2}]}"#],
        &[r#"{"price":1.5}"#, r#"{"price":1.50}"#, r#"{"pric\u0065":15e-1}"#],
        &[r#"{"price":2}"#, r#"{"price":2.0}"#],
        &[r#"{"price":0.1}"#, r#"{"price":0.1000000000000000000000000}"#],
        &[r#"{"id":9007199254740992}"#],
        &[r#"{"id":9007199254740993}"#],
        &[r#"{"id":18446744073709551616}"#],
        &[r#"{"id":18446744073709551617}"#],
        &[r#"{"debt":18446744073709551617}"#],
        &[r#"{"debt":-18446744073709551617}"#],
        &[r#"{"secret":"é/"}"#, r#"{"secret":"\u00e9\/"}"#],
        &[r#"{"secret":"b"}"#],
        &[r#"{"note":null}"#],
        &[r#"{"note":""}"#],
        &[r#"{"items":[1,2],"note":"n"}"#, r#"{"note":"n","sent_at":7,"items":[ 1, 2 ]}"#],
        &[r#"{"items":[2,1],"note":"n"}"#],
        &[r#"{"limits":{"1":null,"2":{"id":1}}}"#, r#"{"limits":{"2":{"x":0,"id":1},"1":null}}"#],
        &[r#"{"limits":{"1":null,"1":{}}}"#],
        &[r#"{"limits":{"1":{},"1":null}}"#],
    ];
    assert_json(route(typed::<Payment>), groups).await;
}

#[tokio::test]
async fn enums_and_buffered_types() {
    #[derive(Deserialize)]
    #[expect(dead_code)]
    enum Plain {
        Cash,
        Cheque,
        Card { last4: u16 },
        Split(u8, u8),
        Token(String),
    }
    #[derive(Deserialize)]
    #[serde(untagged)]
    #[expect(dead_code)]
    enum Untagged {
        Cents(u64),
        Dollars(f64),
        Text(String),
        Nested { a: u8 },
    }
    let plain: &[&[&str]] = &[
        &[r#""Cash""#, r#"{"Cash":null}"#],
        &[r#""Cheque""#],
        &[r#"{"Card":{"last4":1}}"#, r#"{"Card":{"x":0,"last4":1}}"#],
        &[r#"{"Card":{"last4":2}}"#],
        &[r#"{"Split":[1,2]}"#],
        &[r#"{"Split":[2,1]}"#],
        &[r#"{"Token":"Cash"}"#],
    ];
    assert_json(route(typed::<Plain>), plain).await;
    let untagged: &[&[&str]] = &[
        &["1"],
        &["1.0", "1.00"],
        &[r#""1""#],
        &[r#"{"a":1,"b":2}"#, r#"{"b":2,"a":1}"#],
        &[r#"{"a":1}"#],
    ];
    assert_json(route(typed::<Untagged>), untagged).await;
}

#[tokio::test]
async fn unusual_ways_to_read_a_value_count_too() {
    fn or_the_error<'de, D: Deserializer<'de>>(parser: D) -> Result<Option<String>, D::Error> {
        Ok(u8::deserialize(parser).err().map(|error| error.to_string()))
    }
    #[derive(Deserialize, Default)]
    #[serde(default)]
    struct Unusual {
        names: HashMap<String, IgnoredAny>,
        raw: Option<Box<RawValue>>,
        #[serde(deserialize_with = "or_the_error")]
        lenient: Option<String>,
    }
    let groups: &[&[&str]] = &[
        &[r#"{"names":{"a":1}}"#, r#"{"names":{"a":2}}"#],
        &[r#"{"names":{"b":1}}"#],
        &[r#"{"raw":[1]}"#],
        &[r#"{"raw":[ 1]}"#],
        &[r#"{"lenient":"a"}"#],
        &[r#"{"lenient":"b"}"#],
    ];
    assert_json(route(typed::<Unusual>), groups).await;
}

#[tokio::test]
async fn wrappers_and_custom_extractors_stay_typed() {
    struct Validated<T>(T);
    impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Validated<T> {
        type Rejection = JsonRejection;
        async fn from_request(request: Request, state: &S) -> Result<Self, JsonRejection> {
            Json::from_request(request, state).await.map(|Json(value)| Self(value))
        }
    }
    impl<T: DeserializeOwned> TypedBody for Validated<T> {
        const FORMAT: BodyFormat = BodyFormat::json::<T>();
    }
    type Alias = Option<Json<Order>>;
    #[idempotent]
    async fn optional(_: Alias) {}
    #[idempotent]
    async fn fallible(_: Result<Json<Order>, JsonRejection>) {}
    #[idempotent]
    async fn custom(_: Validated<Order>) {}

    let groups: &[&[&str]] = &[
        &[r#"{"amount":1,"currency":"a"}"#, r#"{"currency":"a","x":0,"amount":1}"#],
        &[r#"{"amount":2,"currency":"a"}"#],
    ];
    for handler in [route(optional), route(fallible), route(custom)] {
        assert_json(handler, groups).await;
    }
    assert_json(route(fallible), &[&["{"], &["["], &[r#"{"amount":"1"}"#]]).await;

    let (app, request) = (app(route(optional)), post("/a").key("k").json(groups[0][0]));
    request.send(&app).await.assert_ran(200);
    request.without("content-type").send(&app).await.assert_error(422, "key_reused");
}

#[tokio::test]
async fn the_spelling_of_the_content_type_does_not_count() {
    for handler in [route(typed::<Value>), route(untyped)] {
        let app = app(handler);
        let first = post("/a").key("k").json(r#"{"a":1,"b":2}"#).send(&app).await;
        for content_type in
            ["application/json;charset=UTF-8", "Application/JSON", "application/merge-patch+json"]
        {
            post("/a")
                .key("k")
                .body(content_type, r#"{"b":2,"a":1}"#)
                .send(&app)
                .await
                .assert_replays(&first);
        }
    }
}

#[tokio::test]
async fn json_of_no_known_type_is_compared_exactly() {
    let groups: &[&[&str]] = &[
        &["1.5", "1.50", "15e-1", "0.015E+2"],
        &["-1.5"],
        &["100", "1e2", "100.0"],
        &["0", "0.0", "0e99999999999999999999"],
        &[r#""100""#],
        &["0.1"],
        &["0.10000000000000000000001"],
        &["18446744073709551616"],
        &["18446744073709551617"],
        &["1e999", "10e998"],
        &[
            r#"{"a":[true,false,null],"b":"é\"\\"}"#,
            r#" { "b" : "\u00e9\u0022\\", "\u0061":[ true,false , null] } "#,
        ],
        &[r#"{"a":null}"#],
        &["{}"],
        &["[]"],
        &["[[],1]"],
        &["[[1]]"],
        &[r#"{"a":1,"a":2}"#],
        &[r#"{"a":2,"a":1}"#],
        // These cannot be parsed, so only their bytes match.
        &[r#""\ud800""#],
        &[r#" "\ud800""#],
        &["{not json"],
        &["\u{feff}{}"],
        &[""],
    ];
    assert_json(route(untyped), groups).await;
}

#[tokio::test]
async fn forms_and_queries() {
    #[idempotent]
    async fn form(_: Form<Order>) {}
    let typed: &[&[&str]] = &[
        &["amount=1&currency=a+b", "currency=a%20b&csrf=9&amount=01"],
        &["amount=2&currency=a+b"],
    ];
    assert_groups(route(form), |body| post("/a").form(body), typed).await;

    let groups: &[&[&str]] = &[
        &["", "&"],
        &["a=1&b=x+y", "b=x%20y&%61=1"],
        &["a=1&b=x%2By"],
        &["a=1&a=2&b=3", "a=1&b=3&a=2"],
        &["a=2&a=1&b=3"],
        &["a=1%26b%3Dx+y"],
        &["a=%ff"],
        &["a=%fe"],
    ];
    assert_groups(route(untyped), |body| post("/a").form(body), groups).await;
    assert_groups(route(untyped), |query| post(&format!("/a?{query}")), groups).await;
}

#[tokio::test]
async fn multipart_ignores_its_boundary() {
    #[idempotent]
    async fn upload(_: Multipart) {}
    fn body(boundary: &str, parts: &[(&str, &str)]) -> String {
        let part = |(head, content): &(&str, &str)| {
            format!("--{boundary}\r\nContent-Disposition: form-data; {head}\r\n\r\n{content}\r\n")
        };
        parts.iter().map(part).collect::<String>() + &format!("--{boundary}--\r\n")
    }
    let (note, file) = ("name=\"note\"", "name=\"file\"; filename=\"a.txt\"");
    let groups: &[&[String]] = &[
        &[
            body("one", &[(note, "x"), (file, "y")]),
            body("two", &[(file, "y"), ("name=note", "x")]),
        ],
        &[body("one", &[(note, "x"), (file, "z")])],
        &[body("one", &[(note, "x"), ("name=\"file\"; filename=\"b.txt\"", "y")])],
        &[body("one", &[(note, "x"), (&format!("{file}; filename*=UTF-8''c.txt"), "y")])],
        &[body("one", &[(note, "x"), (&format!("{file}\r\nContent-Type: image/png"), "y")])],
        &[body("one", &[(note, "x"), (note, "y")])],
        &[body("one", &[(note, "y"), (note, "x")])],
        &["--one\r\nbroken".to_owned()],
    ];
    let request = |body: &String| {
        post("/a").body(&format!("multipart/form-data; boundary={}", &body[2..5]), body)
    };
    assert_groups(route(upload), request, groups).await;
}

#[tokio::test]
async fn other_bodies_are_bytes() {
    let groups: &[&[&[u8]]] = &[&[b"{}"], &[b"{ }"], &[b"\xff"], &[b""]];
    assert_groups(route(untyped), |body| post("/a").body("text/plain", body), groups).await;
}

#[tokio::test]
async fn a_bad_body_gets_the_extractors_own_rejection_and_claims_nothing() {
    struct Fussy;
    impl<S: Send + Sync> FromRequest<S> for Fussy {
        type Rejection = (StatusCode, String);
        async fn from_request(request: Request, state: &S) -> Result<Self, Self::Rejection> {
            let value = Json::<Vec<Value>>::from_request(request, state).await;
            value
                .map(|_| Self)
                .map_err(|rejection| (StatusCode::IM_A_TEAPOT, rejection.status().to_string()))
        }
    }
    #[idempotent]
    async fn fussy(_: Fussy) {}

    let request = post("/a");
    let bad = [
        request.clone().json("[1,"),
        request.clone().json("[] []"),
        request.clone().json("{}"),
        request.clone().json(b"[\"\xff\"]"),
        request.clone().json("[".repeat(100_000)),
        request.clone().json(format!("[{}0]", "0,".repeat(1_100_000))),
        request.clone().body("text/plain", "[]"),
        request,
    ];
    let pairs = [
        (route(typed::<Vec<Value>>), route(async |_: Json<Vec<Value>>| ())),
        (route(fussy), route(async |_: Fussy| ())),
    ];
    for (annotated, bare) in pairs {
        let network = Faulty::new(ModelStore::default());
        let (annotated, bare) = (wired(Idempotency::new(network.clone()), annotated).0, app(bare));
        for request in bad.iter().flat_map(|unkeyed| [unkeyed.clone().key("k"), unkeyed.clone()]) {
            let (ours, theirs) = (request.send(&annotated).await, request.send(&bare).await);
            assert!(theirs.status.is_client_error());
            assert_eq!((ours.status, ours.body), (theirs.status, theirs.body));
        }
        assert_eq!(network.take_calls(), []);
    }
}

#[tokio::test]
async fn bodies_are_buffered_under_the_default_body_limit() {
    #[idempotent]
    async fn streaming(_: Request) {}
    #[idempotent]
    async fn fallible(body: Result<Json<Value>, JsonRejection>) -> (StatusCode, &'static str) {
        (body.unwrap_err().status(), "in the handler's own words")
    }
    let large = post("/a").key("k").json(vec![b'1'; 3 << 20]);
    large.send(&app(route(streaming))).await.assert_ran(413);
    assert_eq!(
        large.send(&app(route(fallible))).await.assert_ran(413).text(),
        "in the handler's own words"
    );

    let roomy = Router::new().route("/a", route(untyped)).layer(DefaultBodyLimit::max(4 << 20));
    let roomy = roomy.layer(Extension(Idempotency::new(ModelStore::default())));
    let first = large.send(&roomy).await;
    large.send(&roomy).await.assert_replays(first.assert_ran(200));
}

#[tokio::test]
async fn wide_and_deep_bodies() {
    let object = |members: &mut dyn Iterator<Item = u32>| {
        format!(
            "{{{}}}",
            members.map(|member| format!("\"k{member}\":{member}")).collect::<Vec<_>>().join(",")
        )
    };
    let wide: &[&[String]] = &[
        &[object(&mut (0..100_000)), object(&mut (0..100_000).rev())],
        &[object(&mut (1..100_001))],
    ];
    for handler in [route(typed::<Value>), route(untyped)] {
        assert_groups(handler, |body| post("/a").json(body), wide).await;
    }
    let nested = |depth, open: &str, core: &str| {
        format!("{}{core}{}", open.repeat(depth), "}".repeat(depth))
    };
    for (handler, depth) in [(route(typed::<Value>), 126), (route(untyped), 100_000)] {
        let deep: &[&[String]] = &[
            &[nested(depth, r#"{"b":0,"a":"#, "1"), nested(depth, r#"{"b":0, "a":"#, "1")],
            &[nested(depth, r#"{"b":0,"a":"#, "2")],
        ];
        assert_groups(handler, |body| post("/a").json(body), deep).await;
    }
}

#[tokio::test]
async fn an_upload_that_breaks_off_claims_nothing() {
    #[idempotent(release_on_error = false)]
    async fn handler(body: Result<Json<Value>, JsonRejection>) -> Result<(), JsonRejection> {
        body.map(drop)
    }
    let (app, request) = (app(route(handler)), post("/a").key("k").json("[1]"));
    let broken = request.request().map(|_| idem_tests::rig::streamed(Default::default(), "[!"));
    assert_eq!(tower::ServiceExt::oneshot(app.clone(), broken).await.unwrap().status(), 400);
    request.send(&app).await.assert_ran(200);
}
