//! Responses that are not a simple buffer. Time is paused.

use std::convert::Infallible;

use axum::{
    body::{Body, Bytes},
    http::{HeaderMap, HeaderValue},
    response::IntoResponse,
    routing::post as route,
};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use idem_runtime::{Idempotency, MemoryStore, idempotent};
use idem_tests::{
    client::serve,
    post,
    rig::{Door, Rig, order},
    seconds,
    stores::{Call, Fate, Faulty},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::sleep,
};

use crate::app;

async fn start(rig: &Rig, acts: &str) -> Body {
    order("k").acting(acts).start(&rig.app).await.into_body()
}

/// What arrives, and whether it ends well.
async fn read(mut body: Body) -> (Vec<u8>, bool) {
    let mut bytes = Vec::new();
    loop {
        match body.frame().await {
            Some(Ok(frame)) => bytes.extend(frame.into_data().unwrap()),
            end => return (bytes, end.is_none()),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_goes_out_as_it_comes_and_is_stored_before_its_end() {
    let network = Faulty::new(MemoryStore::new());
    network.next(Call::Complete, Fate::ArriveLate(seconds(1)));
    let rig = Rig::new(Door::Attribute, Idempotency::builder(network));
    let mut body = start(&rig, "stream=a|b").await;
    assert_eq!(body.frame().await.unwrap().unwrap().into_data().unwrap(), "a");
    sleep(seconds(300)).await;
    rig.send(&order("k")).await.assert_error(409, "in_progress");
    rig.probe.let_go();
    assert_eq!(read(body).await, (b"b".to_vec(), true));
    assert_eq!(rig.send(&order("k")).await.text(), "ab");
}

#[tokio::test(start_paused = true)]
async fn a_stream_is_recorded_to_its_end_for_a_client_that_left_or_does_not_read() {
    for keeps_connection in [false, true] {
        let rig = Rig::with(|builder| builder);
        let _connection = Some(start(&rig, "stream=a|b").await).filter(|_| keeps_connection);
        rig.probe.let_go();
        rig.idem.drain().await;
        assert_eq!(rig.send(&order("k")).await.text(), "ab");
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_cannot_be_stored_is_still_delivered() {
    let cases = [
        ("a##b", 2 + (1200 << 10), true, "too_large"),
        ("ab!c", 2, false, "stream_failed"),
        ("ab^c", 2, false, "stream_failed"),
    ];
    for (steps, size, ends_well, cause) in cases {
        let rig = Rig::with(|builder| builder);
        let (bytes, ended_well) = read(start(&rig, &format!("stream={steps}")).await).await;
        assert_eq!((bytes.len(), ended_well), (size, ends_well));
        rig.idem.drain().await;
        rig.send(&order("k")).await.assert_spent(cause, Some(201));
    }
}

#[tokio::test]
async fn what_came_before_a_streams_failure_reaches_the_socket() {
    let server = serve(Rig::with(|builder| builder).app).await;
    let mut socket = tokio::net::TcpStream::connect(server).await.unwrap();
    let request = "POST /a HTTP/1.1\r\nhost: localhost\r\nidempotency-key: k\r\nx-act: stream=XY!\r\n\
                   content-type: application/json\r\ncontent-length: 26\r\n\r\n{\"amount\":1,\"currency\":\"\"}";
    socket.write_all(request.as_bytes()).await.unwrap();
    let mut response = String::new();
    socket.read_to_string(&mut response).await.unwrap();
    assert!(response.ends_with("\r\n1\r\nX\r\n1\r\nY\r\n"), "{response}");
}

#[tokio::test(start_paused = true)]
async fn a_stream_past_max_run_goes_on_unrecorded() {
    let rig = Rig::with(|builder| builder.max_run(seconds(5)));
    let body = start(&rig, "stream=a|b").await;
    sleep(seconds(6)).await;
    rig.send(&order("k")).await.assert_spent("timed_out", Some(201));
    rig.probe.let_go();
    assert_eq!(read(body).await, (b"ab".to_vec(), true));
}

#[tokio::test(start_paused = true)]
async fn events_run_once_and_replay() {
    let rig = Rig::with(|builder| builder);
    let first = rig.send(&order("k").acting("events=bc")).await;
    rig.send(&order("k")).await.assert_replays(first.assert_ran(200));
    assert_eq!((first.text(), rig.probe.runs()), ("abc", 1));
}

#[tokio::test(start_paused = true)]
async fn events_that_are_not_stored_pass_through() {
    let rig = Rig::with(|builder| builder.store_events(false));
    rig.send(&order("k").acting("events")).await.assert_ran(200);
    rig.send(&order("k")).await.assert_ran(201);

    let rig = Rig::with(|builder| builder.store_events(false).release_on_error(false));
    rig.send(&order("k").acting("events")).await.assert_ran(200);
    rig.send(&order("k")).await.assert_spent("live_connection", Some(200));
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_spends_its_key_unless_it_did_nothing() {
    let rig = Rig::with(|builder| builder);
    rig.send(&order("k").acting("status=101,not-started")).await.assert_ran(101);
    rig.send(&order("k").acting("status=101")).await.assert_ran(101);
    rig.send(&order("k")).await.assert_spent("live_connection", Some(101));
}

#[tokio::test]
async fn trailers_are_replayed() {
    #[idempotent]
    async fn handler() -> Body {
        let trailers = HeaderMap::from_iter([("checksum".parse().unwrap(), HeaderValue::from(7))]);
        let frames =
            [Frame::data(Bytes::from("a")), Frame::trailers(trailers)].map(Ok::<_, Infallible>);
        Body::new(StreamBody::new(futures_util::stream::iter(frames)))
    }
    let app = app(route(handler));
    for is_replay in [false, true] {
        let response = post("/a").key("k").start(&app).await;
        assert_eq!(response.headers().contains_key("idempotent-replay"), is_replay);
        let body = response.into_body().collect().await.unwrap();
        assert_eq!(body.trailers().unwrap()["checksum"], "7");
        assert_eq!(body.to_bytes(), "a");
    }
}

#[tokio::test]
async fn a_replay_never_has_an_encoding_that_only_the_first_request_accepted() {
    #[idempotent]
    async fn handler() -> impl IntoResponse {
        ([("content-encoding", "br")], "compressed")
    }
    let (app, request) = (app(route(handler)), post("/a").key("k"));
    let first = request.clone().header("accept-encoding", "gzip, br").send(&app).await;
    for accepted in ["BR", "gzip, br;q=0.5", "*"] {
        request.clone().header("accept-encoding", accepted).send(&app).await.assert_replays(&first);
    }
    for refused in ["", "gzip", "br;q=0, *"] {
        request
            .clone()
            .header("accept-encoding", refused)
            .send(&app)
            .await
            .assert_spent("incompatible", Some(200));
    }
    // A handler that compresses unasked would do so again.
    let first = post("/a").key("unasked").send(&app).await;
    post("/a").key("unasked").send(&app).await.assert_replays(&first);
}
