//! The attribute goes on handlers as people write them, with no other change and no warning.
#![deny(warnings)]

use std::{
    cell::Cell,
    convert::Infallible,
    fmt::Display,
    sync::{Arc, Mutex},
};

use axum::{
    Extension, Form, Json, Router,
    body::{Body, Bytes},
    extract::{
        FromRequest, FromRequestParts, Multipart, Path, Query, Request, State,
        rejection::JsonRejection,
    },
    http::{HeaderMap, Method, StatusCode, request::Parts},
    response::{IntoResponse, Response},
    routing::{self, MethodRouter},
};
use idem_runtime::{Operation, idempotent};
use idem_tests::{post, rig::Order};
use serde::{Deserialize, de::DeserializeOwned};

use crate::app;

/// Generated code that reaches for a relative `core` fails on this.
mod core {}

/// The handler answers `expected` to an order of 100, and its retry is replayed.
async fn check(handler: MethodRouter, expected: &str) {
    check_with(post("/a?page=7").json(r#"{"amount":100,"currency":"eur"}"#), handler, expected)
        .await;
}

async fn check_with(request: idem_tests::client::Outgoing, handler: MethodRouter, expected: &str) {
    let app = app(handler);
    assert_eq!(request.send(&app).await.assert_ran(200).text(), expected);
    let request = request.key("k");
    let first = request.send(&app).await;
    assert_eq!(first.assert_ran(200).text(), expected);
    request.send(&app).await.assert_replays(&first);
}

#[tokio::test]
async fn no_arguments() {
    #[idempotent]
    async fn nothing() {}
    #[idempotent(scope = shared)]
    async fn one_line() -> &'static str {
        "done"
    }

    check(routing::post(nothing), "").await;
    check(routing::post(one_line), "done").await;
}

#[tokio::test]
async fn sixteen_arguments() {
    type M = Method;
    #[idempotent]
    #[allow(clippy::too_many_arguments)]
    async fn handler(
        a: M,
        _: M,
        _: M,
        _: M,
        _: M,
        _: M,
        _: M,
        _: M,
        _: M,
        _: M,
        _: M,
        _: M,
        _: M,
        _: M,
        op: Operation,
        Json(order): Json<Order>,
    ) -> String {
        format!("{a} {} {}", op.is_takeover(), order.amount)
    }
    check(routing::post(handler), "POST false 100").await;
}

#[derive(Deserialize)]
struct Paging {
    page: u32,
}

#[tokio::test]
async fn patterns() {
    #[idempotent(scope = |page, path| (page, path), replay_scope = |currency| currency, fingerprint = |amount, whole| (amount, whole.len()))]
    #[allow(clippy::toplevel_ref_arg)]
    async fn handler(
        mut headers: HeaderMap,
        (ref method, Path(ref mut path)): (Method, Path<String>),
        Query(Paging { page }): Query<Paging>,
        _: Method,
        ref whole @ HeaderMap { .. }: HeaderMap,
        Json(Order { mut amount, ref currency }): Json<Order>,
    ) -> String {
        headers.clear();
        path.push('!');
        amount += 1;
        format!("{} {method} {path} {amount} {currency}", headers.len())
    }
    check(routing::post(handler), "0 POST a! 101 eur").await;
}

#[tokio::test]
async fn cfg_on_parameters() {
    #[idempotent]
    async fn last_is_off(Json(order): Json<Order>, #[cfg(not(test))] missing: Missing) -> String {
        order.currency
    }
    #[idempotent(scope = |method| method.as_str())]
    async fn mixed(
        #[cfg(not(test))] _: Missing,
        #[cfg(test)] method: Method,
        #[cfg(test)] body: String,
    ) -> String {
        body.len().to_string()
    }
    #[idempotent]
    async fn all_are_off(#[cfg(not(test))] _: Missing) {}

    check(routing::post(last_is_off), "eur").await;
    check(routing::post(mixed), "31").await;
    check(routing::post(all_are_off), "").await;
}

struct NotSync(Cell<u8>);

impl<S: Sync> FromRequestParts<S> for NotSync {
    type Rejection = Infallible;

    async fn from_request_parts(_: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(Self(Cell::new(3)))
    }
}

#[tokio::test]
async fn arguments_that_are_not_sync() {
    #[derive(Deserialize)]
    struct Shaky {
        amount: Cell<u64>,
    }
    #[idempotent(scope = |first| first.0.get(), replay_scope = async |method| method.as_str().len(), key = |head: &Parts| head.headers.get("idempotency-key"))]
    async fn handler(first: NotSync, method: Method, Json(body): Json<Shaky>) -> String {
        tokio::task::yield_now().await;
        format!("{} {}", first.0.get(), body.amount.get())
    }
    #[idempotent]
    async fn last(last: NotSync) -> String {
        last.0.get().to_string()
    }
    check(routing::post(handler), "3 100").await;
    check(routing::post(last), "3").await;
}

#[tokio::test]
async fn an_argument_that_the_body_never_names_lives_until_its_end() {
    #[derive(Clone, Default)]
    struct Events(Arc<Mutex<Vec<&'static str>>>);
    struct Guard(Events);
    impl Drop for Guard {
        fn drop(&mut self) {
            self.0.0.lock().unwrap().push("dropped");
        }
    }
    impl FromRequestParts<Events> for Guard {
        type Rejection = Infallible;
        async fn from_request_parts(_: &mut Parts, events: &Events) -> Result<Self, Infallible> {
            Ok(Self(events.clone()))
        }
    }
    #[idempotent]
    async fn handler(_: Guard, State(events): State<Events>, Guard(..): Guard) {
        tokio::task::yield_now().await;
        events.0.lock().unwrap().push("ran")
    }
    let events = Events::default();
    post("/a")
        .key("k")
        .send(&app(routing::post(handler).with_state(events.clone())))
        .await
        .assert_ran(200);
    assert_eq!(*events.0.lock().unwrap(), ["ran", "dropped", "dropped"]);
}

#[tokio::test]
async fn bodies() {
    type Payload = Json<Order>;
    #[derive(FromRequest)]
    struct Bundle {
        operation: Operation,
        order: Payload,
    }
    #[idempotent]
    async fn alias(order: Payload) -> String {
        order.0.currency
    }
    #[idempotent]
    async fn optional(order: Option<Payload>) -> String {
        order.unwrap().0.currency
    }
    #[idempotent]
    async fn fallible(order: Result<Payload, JsonRejection>) -> Result<String, JsonRejection> {
        Ok(order?.0.currency)
    }
    #[idempotent]
    async fn bundled(Bundle { operation, order }: Bundle) -> String {
        format!("{} {}", operation.is_takeover(), order.amount)
    }
    #[idempotent]
    async fn bytes(body: Bytes) -> Bytes {
        body.slice(..2)
    }
    #[idempotent]
    async fn request(request: Request) -> Body {
        request.into_body()
    }
    #[idempotent]
    async fn form(Form(order): Form<Order>) -> String {
        order.currency
    }
    #[idempotent]
    async fn multipart(mut parts: Multipart) -> String {
        parts.next_field().await.unwrap().unwrap().text().await.unwrap()
    }
    for handler in [routing::post(alias), routing::post(optional), routing::post(fallible)] {
        check(handler, "eur").await;
    }
    check(routing::post(bundled), "false 100").await;
    check(routing::post(bytes), "{\"").await;
    check_with(post("/a").json("[]"), routing::post(request), "[]").await;
    check_with(post("/a").form("amount=1&currency=usd"), routing::post(form), "usd").await;
    let part = "--b\r\nContent-Disposition: form-data; name=\"a\"\r\n\r\nfile\r\n--b--\r\n";
    check_with(
        post("/a").body("multipart/form-data; boundary=b", part),
        routing::post(multipart),
        "file",
    )
    .await;
}

#[tokio::test]
async fn return_types() {
    struct AppError;
    impl From<std::num::ParseIntError> for AppError {
        fn from(_: std::num::ParseIntError) -> Self {
            Self
        }
    }
    impl IntoResponse for AppError {
        fn into_response(self) -> Response {
            StatusCode::BAD_REQUEST.into_response()
        }
    }
    #[idempotent]
    async fn opaque() -> impl IntoResponse {
        (StatusCode::OK, "opaque")
    }
    #[idempotent]
    async fn nested(Json(order): Json<Order>) -> Result<(StatusCode, impl IntoResponse), AppError> {
        if order.amount == 0 {
            return Err(AppError);
        }
        Ok((StatusCode::OK, "12".parse::<u8>()?.to_string()))
    }
    #[idempotent]
    async fn coerced(method: Method) -> &'static [u8] {
        #![allow(clippy::needless_return)]
        if method == Method::GET {
            return b"get";
        }
        return b"other";
    }
    #[idempotent]
    async fn shadowing(Json(order): Json<Order>) -> String {
        struct Json(u64);
        Json(order.amount).0.to_string()
    }
    check(routing::post(opaque), "opaque").await;
    check(routing::post(nested), "12").await;
    check(routing::post(coerced), "other").await;
    check(routing::post(shadowing), "100").await;
}

#[tokio::test]
async fn generics_and_associated_functions() {
    trait Named {
        fn name(&self) -> String;
    }
    #[derive(Clone)]
    struct Shop;
    impl Named for Shop {
        fn name(&self) -> String {
            "shop".to_owned()
        }
    }
    impl Shop {
        const SIGN: &str = "open";

        #[idempotent(scope = |shop| shop.name(), replay_scope = Self::region)]
        async fn create(State(shop): State<Self>) -> String {
            format!("{} {}", Self::name(&shop), Self::SIGN)
        }

        fn region(_: &Parts) -> &'static str {
            "north"
        }
    }
    #[idempotent]
    async fn generic<N: Named, T, const TIMES: usize>(
        State(named): State<Arc<N>>,
        Json(value): Json<T>,
    ) -> String
    where
        T: DeserializeOwned + Display,
    {
        tokio::task::yield_now().await;
        format!("{}{value}", named.name()).repeat(TIMES)
    }
    #[idempotent]
    async fn anonymous(State(named): State<Arc<impl Named>>) -> String {
        tokio::task::yield_now().await;
        named.name()
    }
    fn route<T: DeserializeOwned + Display + Send + 'static>() -> MethodRouter {
        routing::post(generic::<Shop, T, 2>).with_state(Arc::new(Shop))
    }
    check(routing::post(Shop::create).with_state(Shop), "shop open").await;
    check(routing::post(anonymous).with_state(Arc::new(Shop)), "shop").await;
    check_with(post("/a").json("7"), route::<u8>(), "shop7shop7").await;
}

#[tokio::test]
async fn made_by_macro_rules() {
    macro_rules! handler {
        ($(#[$meta:meta])* $visibility:vis $name:ident($pattern:pat, $ty:ty) -> $output:ty, $ttl:literal, $scope:expr, $body:block) => {
            #[idempotent(ttl = $ttl, scope = $scope, replay_scope = |method| method.as_str())]
            $(#[$meta])*
            $visibility async fn $name(method: Method, $pattern: $ty) -> $output $body
        };
    }
    handler!(#[doc = "Made."] pub made(Json(order), Json<Order>) -> String, "1h", |order| order.currency, { order.amount.to_string() });
    check(routing::post(made), "100").await;
}

#[tokio::test]
async fn beside_other_attributes() {
    #[idempotent(scope = |order| order.currency)]
    #[tracing::instrument(skip(order), fields(amount = order.amount), err(Debug))]
    #[axum::debug_handler]
    async fn above(
        method: Method,
        Json(order): Json<Order>,
    ) -> Result<impl IntoResponse, StatusCode> {
        Ok(method.to_string())
    }
    #[axum::debug_handler]
    #[tracing::instrument(skip_all)]
    #[idempotent]
    async fn below(
        Extension(_): Extension<idem_runtime::Idempotency>,
        Json(order): Json<Order>,
    ) -> String {
        order.currency
    }
    #[idempotent]
    #[axum::debug_handler]
    #[tracing::instrument]
    async fn above_without_arguments() {}
    #[tracing::instrument]
    #[idempotent]
    async fn below_without_arguments() {}

    check(routing::post(above), "POST").await;
    check(routing::post(below), "eur").await;
    check(routing::post(above_without_arguments), "").await;
    check(routing::post(below_without_arguments), "").await;
}

#[tokio::test]
async fn through_a_reexport() {
    mod platform {
        pub use idem_runtime as retries;
    }
    #[platform::retries::idempotent(crate = platform::retries)]
    #[inline]
    async fn handler() {}
    check(routing::post(handler), "").await;
}

#[tokio::test]
async fn a_handler_keeps_its_task_locals() {
    tokio::task_local!(static TENANT: u8);
    #[idempotent]
    async fn handler() -> String {
        tokio::task::yield_now().await;
        TENANT.get().to_string()
    }
    let app: Router = app(routing::post(handler));
    assert_eq!(TENANT.scope(9, post("/a").key("k").send(&app)).await.text(), "9");
}
