//! Requests, sent straight to a router or over a socket.

use std::net::SocketAddr;

use axum::{
    BoxError, Router,
    body::{Body, Bytes},
    extract::Request,
    http::{HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode},
};
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use idem_runtime::Principal;
use serde_json::Value;
use tokio::net::{TcpListener, TcpStream};
use tower::{ServiceExt, util::MapRequestLayer};

#[derive(Clone)]
#[must_use]
pub struct Outgoing(Request<Bytes>);

/// A request from the caller `Bearer first`, with no key and no body.
pub fn post(path: &str) -> Outgoing {
    let request = Request::post(path).header("host", "localhost").body(Bytes::new()).unwrap();
    Outgoing(request).header("authorization", "Bearer first")
}

#[derive(Clone)]
struct Unverified;

/// Stands for a service's own middleware: whoever sends an `Authorization` header is that caller.
fn authenticate(mut request: Request) -> Request {
    let is_verified = request.extensions().get::<Unverified>().is_none();
    if let Some(token) = request.headers().get("authorization").filter(|_| is_verified) {
        let caller = Principal::new(token);
        request.extensions_mut().get_or_insert(caller);
    }
    request
}

impl Outgoing {
    pub fn method(mut self, method: Method) -> Self {
        *self.0.method_mut() = method;
        self
    }

    pub fn header(self, name: &'static str, value: impl AsRef<[u8]>) -> Self {
        self.without(name).also(name, value)
    }

    /// Adds a header line, beside any of the same name.
    pub fn also(mut self, name: &'static str, value: impl AsRef<[u8]>) -> Self {
        let value = HeaderValue::from_bytes(value.as_ref()).unwrap();
        self.0.headers_mut().append(HeaderName::from_static(name), value);
        self
    }

    pub fn without(mut self, name: &str) -> Self {
        self.0.headers_mut().remove(name);
        self
    }

    pub fn key(self, key: impl AsRef<[u8]>) -> Self {
        self.header("idempotency-key", key)
    }

    pub fn extension(mut self, value: impl Clone + Send + Sync + 'static) -> Self {
        self.0.extensions_mut().insert(value);
        self
    }

    pub fn body(mut self, content_type: &str, body: impl AsRef<[u8]>) -> Self {
        *self.0.body_mut() = Bytes::copy_from_slice(body.as_ref());
        self.header("content-type", content_type)
    }

    pub fn json(self, body: impl AsRef<[u8]>) -> Self {
        self.body("application/json", body)
    }

    pub fn form(self, body: impl AsRef<[u8]>) -> Self {
        self.body("application/x-www-form-urlencoded", body)
    }

    /// Its `Authorization` header reaches idem without a [`Principal`] beside it.
    pub fn unverified(self) -> Self {
        self.extension(Unverified)
    }

    pub fn request(&self) -> Request {
        authenticate(self.0.clone().map(Body::from))
    }

    /// The response, with its body still to be read.
    pub fn start(&self, app: &Router) -> impl Future<Output = Response<Body>> + Send + use<> {
        let response = app.clone().oneshot(self.request());
        async { response.await.unwrap() }
    }

    pub fn send(&self, app: &Router) -> impl Future<Output = Reply> + Send + use<> {
        let response = self.start(app);
        async { Reply::read(response.await).await.unwrap() }
    }

    /// Uses a connection of its own, which closes when the future is dropped.
    pub fn try_send_to(
        &self,
        server: SocketAddr,
    ) -> impl Future<Output = Result<Reply, BoxError>> + Send + use<> {
        let request = self.request();
        async move {
            let socket = TokioIo::new(TcpStream::connect(server).await?);
            let (mut sender, connection) = hyper::client::conn::http1::handshake(socket).await?;
            let mut driver = tokio::task::JoinSet::new();
            driver.spawn(connection);
            Reply::read(sender.send_request(request).await?.map(Body::new)).await
        }
    }

    pub fn send_to(&self, server: SocketAddr) -> impl Future<Output = Reply> + Send + use<> {
        let reply = self.try_send_to(server);
        async { reply.await.unwrap() }
    }
}

/// Serves, behind [`authenticate`], on a free loopback port until the test's runtime ends.
pub async fn serve(app: Router) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let app = app.layer(MapRequestLayer::new(authenticate));
    tokio::spawn(
        axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>())
            .into_future(),
    );
    address
}

#[derive(Clone, Debug)]
pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Reply {
    pub async fn read(response: Response<Body>) -> Result<Self, BoxError> {
        let (head, body) = response.into_parts();
        Ok(Self {
            status: head.status,
            headers: head.headers,
            body: body.collect().await?.to_bytes(),
        })
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    pub fn is_replay(&self) -> bool {
        self.header("idempotent-replay") == Some("true")
    }

    /// The code of an error in the default rendering.
    pub fn code(&self) -> Option<String> {
        let is_problem = self.header("content-type") == Some("application/problem+json");
        is_problem.then(|| self.json()["code"].as_str().unwrap().to_owned())
    }

    /// The handler made this response just now.
    #[track_caller]
    pub fn assert_ran(&self, status: u16) -> &Self {
        assert!(
            self.status == status && !self.is_replay() && self.code().is_none(),
            "expected a fresh {status}: {self:?}"
        );
        self
    }

    #[track_caller]
    pub fn assert_replays(&self, first: &Self) {
        assert!(self.is_replay(), "expected a replay: {self:?}");
        assert_eq!((self.status, &self.body), (first.status, &first.body));
    }

    #[track_caller]
    pub fn assert_error(&self, status: u16, code: &str) -> &Self {
        assert!(
            self.status == status && self.code().as_deref() == Some(code),
            "expected {status} {code}: {self:?}"
        );
        self
    }

    #[track_caller]
    pub fn assert_spent(&self, cause: &str, status: Option<u16>) {
        let problem = self.assert_error(409, "not_replayable").json();
        assert_eq!(
            (&problem["cause"], &problem["original_status"]),
            (&cause.into(), &status.into())
        );
    }
}
