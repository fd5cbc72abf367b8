//! The default scope, and that scopes never collide.

use std::{collections::HashSet, convert::Infallible, net::SocketAddr};

use axum::{
    extract::{ConnectInfo, FromRequestParts},
    http::{Method, request::Parts},
    routing::post as route,
};
use idem_runtime::{KeyPart, KeyWriter, Principal, RecordId, Scope, idempotent};
use idem_tests::{
    client::{Outgoing, serve},
    logs::Logs,
    post,
    rig::{Rig, order},
};

use crate::app;

fn anonymous() -> Outgoing {
    order("k").without("authorization")
}

fn from(address: &str) -> Outgoing {
    anonymous().extension(ConnectInfo(address.parse::<SocketAddr>().unwrap()))
}

async fn has_record(rig: &Rig, scope: Scope) -> bool {
    rig.idem.lookup(&RecordId::route(scope, Method::POST, "/orders", "k")).await.unwrap().is_some()
}

fn ip(address: &str) -> Scope {
    Scope::ip(address.parse().unwrap())
}

#[tokio::test]
async fn the_first_source_that_exists_is_the_scope() {
    let rig = Rig::with(|builder| builder);
    let with_token = from("192.0.2.1:1").header("authorization", "Bearer t");
    let sources = [
        (with_token.clone().extension(Principal::new(7)), Scope::principal(7)),
        (with_token.extension(Principal::new("")), Scope::authorization("Bearer t")),
        (from("192.0.2.1:1").header("authorization", ""), ip("192.0.2.1")),
    ];
    for (request, scope) in sources {
        assert!(!has_record(&rig, scope.clone()).await);
        rig.send(&request).await.assert_ran(201);
        assert!(has_record(&rig, scope).await);
    }
    let unknown = rig.send(&anonymous()).await;
    let detail = unknown.assert_error(500, "scope_unknown").json()["detail"].to_string();
    assert!(
        ["scope", "Principal", "Authorization", "ConnectInfo"]
            .iter()
            .all(|way| detail.contains(way))
    );
    rig.send(&anonymous().without("idempotency-key")).await.assert_ran(201);
}

#[tokio::test]
async fn a_principal_from_the_last_argument_is_seen() {
    struct User;
    impl<S: Sync> FromRequestParts<S> for User {
        type Rejection = Infallible;
        async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, Infallible> {
            head.extensions.insert(Principal::new(&head.headers["x-user"]));
            Ok(Self)
        }
    }
    #[idempotent]
    async fn last(_: User) {}
    #[idempotent]
    async fn first(_: User, _: String) {}

    for app in [app(route(last)), app(route(first))] {
        let reply = post("/a").key("k").header("x-user", "1").send(&app).await;
        post("/a")
            .key("k")
            .header("x-user", "1")
            .without("authorization")
            .send(&app)
            .await
            .assert_replays(&reply);
        post("/a").key("k").header("x-user", "2").send(&app).await.assert_ran(200);
    }
}

#[tokio::test]
async fn people_behind_one_address_are_told_apart_by_their_cookies() {
    let server = serve(Rig::with(|builder| builder).app).await;
    let first = anonymous().header("cookie", "session=a; theme=dark").send_to(server).await;
    anonymous()
        .header("cookie", "session=b; theme=dark")
        .send_to(server)
        .await
        .assert_error(409, "replay_scope");
    anonymous().send_to(server).await.assert_error(409, "replay_scope");
    anonymous()
        .header("cookie", "theme=dark")
        .also("cookie", "session=a")
        .send_to(server)
        .await
        .assert_replays(&first);
}

#[tokio::test]
async fn forwarded_addresses_count_only_from_trusted_proxies() {
    let cases: [(&str, &[&str], Option<&str>); 9] = [
        ("192.0.2.1:1", &["198.51.100.1"], Some("192.0.2.1")),
        ("[::ffff:192.0.2.1]:1", &[], Some("192.0.2.1")),
        ("127.0.0.1:1", &["198.51.100.1"], Some("198.51.100.1")),
        ("127.0.0.1:1", &["forged, 203.0.113.9, 198.51.100.1, 127.0.0.2"], Some("198.51.100.1")),
        ("127.0.0.1:1", &["203.0.113.9", "198.51.100.1:443"], Some("198.51.100.1")),
        ("127.0.0.1:1", &["[2001:db8::1]:443"], Some("2001:db8::1")),
        ("127.0.0.1:1", &["127.0.0.3, 127.0.0.2"], Some("127.0.0.3")),
        ("127.0.0.1:1", &["unknown"], None),
        ("127.0.0.1:1", &[], None),
    ];
    for (peer, lines, client) in cases {
        let rig = Rig::with(|builder| builder.trusted_proxies(|address| address.is_loopback()));
        let reply = rig
            .send(
                &lines
                    .iter()
                    .fold(from(peer), |request, line| request.also("x-forwarded-for", line)),
            )
            .await;
        match client {
            Some(client) => assert!(has_record(&rig, ip(client)).await, "{peer} {lines:?}"),
            None => drop(reply.assert_error(500, "scope_unknown")),
        }
    }
    let rig = Rig::with(|builder| builder);
    rig.send(&from("127.0.0.1:1").header("x-forwarded-for", "198.51.100.1")).await;
    assert!(has_record(&rig, ip("127.0.0.1")).await);
}

#[tokio::test]
async fn the_unstable_scopes_warn_once() {
    let (logs, rig) = (Logs::capture(), Rig::with(|builder| builder));
    rig.send(&order("k").extension(Principal::new(1))).await;
    assert!(!logs.text().contains("WARN"));
    for request in [order("a"), order("b"), from("192.0.2.1:1"), from("192.0.2.2:1")] {
        rig.send(&request).await;
    }
    assert_eq!(logs.text().matches("scoped by the Authorization header").count(), 1);
    assert_eq!(logs.text().matches("scoped by the client's address").count(), 1);
}

#[test]
fn scopes_of_different_kinds_or_splits_never_collide() {
    let uuid = uuid::Uuid::from_u128(7);
    let scopes = [
        Scope::shared(),
        Scope::new("shared"),
        Scope::new("7"),
        Scope::new(7),
        Scope::new(-7),
        Scope::new((7,)),
        Scope::new(uuid),
        Scope::new(uuid.to_string()),
        Scope::principal("7"),
        Scope::authorization("7"),
        ip("0.0.0.7"),
        Scope::new("0.0.0.7"),
        Scope::new(("ab", "c")),
        Scope::new(("a", "bc")),
        Scope::new(("abc", "")),
        Scope::new("abc"),
        Scope::new((1, 23)),
        Scope::new((12, 3)),
        Scope::new(((1, 2), 3)),
        Scope::new((1, (2, 3))),
        Scope::new((1, 2, 3)),
    ];
    assert_eq!(scopes.iter().collect::<HashSet<_>>().len(), scopes.len());
}

#[test]
fn a_scope_survives_a_change_of_width_or_wrapper() {
    struct UserId(u32);
    impl KeyPart for UserId {
        fn write_to(&self, out: &mut KeyWriter) {
            self.0.write_to(out);
        }
    }
    assert_eq!(Scope::new(UserId(7)), Scope::new(7_i128));
    assert_eq!(Scope::new("a"), Scope::new(std::sync::Arc::<str>::from("a")));
}
