//! `store_events`, `store_set_cookie` and `omit_headers`, on the attribute, the layer and the
//! builder.

use std::convert::Infallible;

use axum::{
    Extension, Json,
    http::{HeaderMap, HeaderName, header::SET_COOKIE},
    response::{Response, Sse, sse::Event},
    routing::post as route,
};
use futures_util::{Stream, StreamExt, stream};
use http_body_util::BodyExt;
use idem_runtime::{Operation, idempotent};
use idem_tests::{
    Reply, millis, post,
    rig::{Door, Order, Probe, Rig, order, scripted},
    seconds,
};
use tokio::time::sleep;

use crate::{
    probed,
    request_options::{builder, layered},
    wired,
};

/// The scripted handler with these options.
macro_rules! scripted {
    ($($options:tt)*) => {{
        #[idempotent($($options)*)]
        async fn handler(probe: Extension<Probe>, run: Operation, headers: HeaderMap, order: Json<Order>) -> Response {
            scripted(probe, run, headers, order).await
        }
        route(handler)
    }};
}

#[tokio::test(start_paused = true)]
async fn stored_events_go_out_as_they_come_and_run_once() {
    let of_rig = |rig: Rig| (rig.app, rig.probe);
    let services = [
        (probed(scripted!(store_events)), "events=|b"),
        (of_rig(Rig::with(|builder| builder)), "events=|b"),
        (of_rig(Rig::new(Door::Layer, builder())), "events=|b"),
        (of_rig(Rig::with(|builder| builder.store_events(false))), "events=|b,result"),
    ];
    for ((app, probe), acts) in services {
        let mut events = order("k").acting(acts).start(&app).await.into_body();
        assert_eq!(events.frame().await.unwrap().unwrap().into_data().unwrap(), "a");
        sleep(seconds(300)).await;
        order("k").send(&app).await.assert_error(409, "in_progress");
        probe.let_go();
        assert_eq!(events.collect().await.unwrap().to_bytes(), "b");

        let replay = order("k").send(&app).await;
        assert!(replay.is_replay() && replay.text() == "ab" && probe.runs() == 1);
        assert_eq!(replay.header("content-type"), Some("text/event-stream"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_reply_in_events_is_recorded_after_its_client_has_left() {
    #[idempotent(wait = "5s")]
    async fn reply(
        Extension(probe): Extension<Probe>,
    ) -> Sse<impl Stream<Item = Result<Event, Infallible>>> {
        probe.run();
        Sse::new(stream::iter(["Hello", "world"]).then(|word| async move {
            sleep(millis(500)).await;
            Ok(Event::default().data(word))
        }))
    }
    let ((app, probe), request) = (probed(route(reply)), post("/a").key("k"));
    drop(request.start(&app).await);
    assert_eq!(request.send(&app).await.text(), "data: Hello\n\ndata: world\n\n");
    assert_eq!(probe.runs(), 1);
}

#[tokio::test]
async fn one_handler_or_layer_can_let_its_events_pass() {
    for app in
        [probed(scripted!(store_events = false)).0, layered(|layer| layer.store_events(false))]
    {
        for _ in 0..2 {
            order("k").acting("events").send(&app).await.assert_ran(200);
        }
    }
}

#[tokio::test]
async fn an_upgrade_is_never_stored() {
    let rig = Rig::with(|builder| builder.store_events(true));
    rig.send(&order("k").acting("status=101,result")).await.assert_ran(101);
    rig.send(&order("k")).await.assert_spent("live_connection", Some(101));
}

/// Which of the first response's headers its replay has.
async fn replayed_headers(app: &axum::Router) -> Vec<&'static str> {
    let present = |reply: &Reply| {
        let names = ["link", "set-cookie", "x-empty", "x-latin"].into_iter();
        names.filter(|name| reply.headers.contains_key(*name)).collect::<Vec<_>>()
    };
    let first = order("k").acting("headers").send(app).await;
    let replay = order("k").send(app).await;
    replay.assert_replays(&first);
    assert_eq!(present(&first).len(), 4);
    present(&replay)
}

#[tokio::test]
async fn one_handler_or_layer_can_store_its_cookie_or_decline_to() {
    let with =
        [probed(scripted!(store_set_cookie)).0, layered(|layer| layer.store_set_cookie(true))];
    for app in with {
        assert_eq!(replayed_headers(&app).await, ["link", "set-cookie", "x-empty", "x-latin"]);
    }
    let idem = builder().store_set_cookie(true).build();
    let (without, _) = wired(idem, scripted!(store_set_cookie = false));
    assert_eq!(replayed_headers(&without).await, ["link", "x-empty", "x-latin"]);
}

#[tokio::test]
async fn omitted_headers_reach_only_the_first_client() {
    let [link, latin] = ["link", "x-latin"].map(HeaderName::from_static);
    let both = [link.clone(), latin];
    let for_all = builder().store_set_cookie(true).omit_headers([link, SET_COOKIE]).build();
    let apps = [
        probed(scripted!(omit_headers = "Link, x-latin")).0,
        layered(|layer| layer.omit_headers(both.clone())),
        Rig::with(|builder| builder.omit_headers(both)).app,
        wired(for_all, scripted!(omit_headers = "x-latin")).0,
    ];
    for app in apps {
        assert_eq!(replayed_headers(&app).await, ["x-empty"]);
    }
}
