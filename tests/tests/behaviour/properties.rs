//! Over seeded random bodies: respelling never changes a fingerprint, and changing a value always does.

use std::collections::BTreeMap;

use axum::routing::{MethodRouter, post as route};
use fastrand::Rng;
use idem_tests::{count_from_env, post};
use serde::Deserialize;

use crate::{
    app,
    fingerprints::{typed, untyped},
};

#[derive(Clone, Debug)]
enum Json {
    Null,
    Bool(bool),
    Integer(i64),
    /// Thousandths, always written with a fraction or an exponent.
    Decimal(i32),
    Text(String),
    List(Vec<Json>),
    Map(Vec<(String, Json)>),
    /// An object that is read by a struct, which ignores members that it does not know.
    Struct(Vec<(String, Json)>),
}

#[derive(Deserialize)]
#[expect(dead_code)]
struct Invoice {
    id: i64,
    total: f64,
    paid: bool,
    memo: String,
    parts: Vec<Invoice>,
    rates: BTreeMap<String, f64>,
    extra: serde_json::Value,
}

fn text(random: &mut Rng) -> String {
    let letters = ['a', 'b', '1', ' ', '"', '\\', '/', '\n', '\0', 'é', '語', '😀', ':', ',', '}'];
    let longest = if random.u8(..20) == 0 { 600 } else { 6 };
    (0..random.usize(..longest)).map(|_| random.choice(letters).unwrap()).collect()
}

fn decimal(random: &mut Rng) -> Json {
    Json::Decimal(random.i32(1..9_999_999))
}

fn map(random: &mut Rng, mut value: impl FnMut(&mut Rng) -> Json) -> Json {
    Json::Map(
        (0..random.usize(..5))
            .map(|index| (format!("{}{index}", text(random)), value(random)))
            .collect(),
    )
}

fn anything(random: &mut Rng, depth: u8) -> Json {
    match random.u8(..if depth == 0 { 5 } else { 9 }) {
        0 => Json::Null,
        1 => Json::Bool(random.bool()),
        2 => Json::Integer(random.i64(..) >> random.u8(1..64)),
        3 => decimal(random),
        4 => Json::Text(text(random)),
        5 | 6 => Json::List((0..random.usize(..4)).map(|_| anything(random, depth - 1)).collect()),
        _ => map(random, |random| anything(random, depth - 1)),
    }
}

fn invoice(random: &mut Rng, depth: u8) -> Json {
    let members = [
        ("id", Json::Integer(random.i64(..) >> 1)),
        ("total", decimal(random)),
        ("paid", Json::Bool(random.bool())),
        ("memo", Json::Text(text(random))),
        (
            "parts",
            Json::List((0..random.u8(..=depth)).map(|_| invoice(random, depth - 1)).collect()),
        ),
        ("rates", map(random, decimal)),
        ("extra", anything(random, 2)),
    ];
    Json::Struct(members.map(|(name, value)| (name.to_owned(), value)).into())
}

fn spell_text(text: &str, random: &mut Rng) -> String {
    let spell = |letter: char| match letter {
        _ if letter < ' ' || random.u8(..4) == 0 => {
            letter.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04X}")).collect()
        }
        '"' | '\\' => format!("\\{letter}"),
        _ => letter.to_string(),
    };
    format!("\"{}\"", text.chars().map(spell).collect::<String>())
}

fn spell(value: &Json, random: &mut Rng) -> String {
    let spelled = match value {
        Json::Null => "null".to_owned(),
        Json::Bool(value) => value.to_string(),
        Json::Integer(value) => value.to_string(),
        Json::Decimal(thousandths) if random.bool() => format!("{thousandths}00E-5"),
        Json::Decimal(thousandths) => format!(
            "{}.{:03}{}",
            thousandths / 1000,
            thousandths % 1000,
            "0".repeat(random.usize(..25))
        ),
        Json::Text(text) => spell_text(text, random),
        Json::List(items) => format!(
            "[{}]",
            items.iter().map(|item| spell(item, random)).collect::<Vec<_>>().join(",")
        ),
        Json::Map(members) | Json::Struct(members) => {
            let mut members = members.clone();
            if matches!(value, Json::Struct(_)) && random.bool() {
                members.push((format!("?{}", text(random)), anything(random, 2)));
            }
            random.shuffle(&mut members);
            let spelled = members.iter().map(|(name, value)| {
                format!("{}:{}", spell_text(name, random), spell(value, random))
            });
            format!("{{{}}}", spelled.collect::<Vec<_>>().join(","))
        }
    };
    let mut space = || random.choice(["", "", " ", "\r\n\t"]).unwrap();
    format!("{}{spelled}{}", space(), space())
}

/// Makes one small change that keeps the type.
fn change(value: &mut Json, random: &mut Rng) {
    let goes_deeper = random.u8(..4) > 0;
    match value {
        Json::Null => *value = Json::Text("null".to_owned()),
        Json::Bool(value) => *value ^= true,
        Json::Integer(value) => *value += 1,
        Json::Decimal(value) => *value += 1,
        Json::Text(text) => text.push(' '),
        Json::List(items) if items.is_empty() => items.push(invoice(random, 0)),
        Json::List(items) if goes_deeper => change(random.choice(items).unwrap(), random),
        Json::List(items) => drop(items.remove(0)),
        Json::Map(members) if members.is_empty() => members.push((String::new(), decimal(random))),
        Json::Map(members) if !goes_deeper => members[0].0.push('x'),
        Json::Map(members) | Json::Struct(members) => {
            change(&mut random.choice(members).unwrap().1, random)
        }
    }
}

async fn check(handler: MethodRouter, generate: fn(&mut Rng) -> Json) {
    let app = app(handler);
    for seed in 0..count_from_env("IDEM_SEEDS", 300) {
        let mut random = Rng::with_seed(seed);
        let original = generate(&mut random);
        let send = |value: &Json, random: &mut Rng| {
            post("/a").key(seed.to_string()).json(spell(value, random)).send(&app)
        };
        assert_eq!(send(&original, &mut random).await.status, 200, "seed {seed}");
        for _ in 0..4 {
            assert!(
                send(&original, &mut random).await.is_replay(),
                "seed {seed}: a respelling did not match"
            );
            let mut changed = original.clone();
            change(&mut changed, &mut random);
            let code = send(&changed, &mut random).await.code();
            assert_eq!(
                code.as_deref(),
                Some("key_reused"),
                "seed {seed}: {changed:?} matched {original:?}"
            );
        }
    }
}

/// For a reader that ignores nothing, and so must get no extra members.
fn plain(random: &mut Rng) -> Json {
    anything(random, 4)
}

#[tokio::test]
async fn a_struct() {
    check(route(typed::<Invoice>), |random| invoice(random, 2)).await;
}

#[tokio::test]
async fn a_json_value() {
    check(route(typed::<serde_json::Value>), plain).await;
}

#[tokio::test]
async fn json_of_no_known_type() {
    check(route(untyped), plain).await;
}

#[tokio::test]
async fn no_damaged_body_panics_or_is_refused_for_its_fingerprint() {
    let app = app(route(untyped));
    let multipart =
        "--b\r\nContent-Disposition: form-data; name=\"a\"; filename=\"f\"\r\n\r\nx\r\n--b--\r\n";
    for seed in 0..count_from_env("IDEM_SEEDS", 300) {
        let mut random = Rng::with_seed(seed);
        let samples = [
            ("application/json", spell(&plain(&mut random), &mut random)),
            ("application/x-www-form-urlencoded", "a=%41&b=+&c".to_owned()),
            ("multipart/form-data; boundary=b", multipart.to_owned()),
        ];
        for (index, (content_type, sample)) in samples.into_iter().enumerate() {
            let mut body = sample.into_bytes();
            let at = random.usize(..body.len());
            body[at] = random.choice(*b"\"\\{}[]:,e-.0%;\r\n\xff").unwrap();
            let request = post("/a").key(format!("{seed}/{index}")).body(content_type, body);
            assert_eq!(request.send(&app).await.status, 200, "seed {seed}");
            assert!(request.send(&app).await.is_replay(), "seed {seed}");
        }
    }
}
