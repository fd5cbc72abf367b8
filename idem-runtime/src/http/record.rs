//! Records a response on its way out.

use axum::{
    http::{HeaderMap, Method, StatusCode, header},
    response::Response,
};
use http_body::Body as _;

use super::{
    call::Call,
    response_body::{hold_back, pass_on},
    stored,
    treat::Treat,
};
use crate::{
    engine::Recording,
    model::{Error, SpentCause},
};

/// Settles the key before the response goes out, or for a stream before its end does.
pub(super) async fn record(
    call: &Call,
    response: Response,
    recording: Recording,
) -> Result<Response, Error> {
    if Treat::of(&response) == Some(Treat::AsSecret) {
        return Box::pin(recording.spend(SpentCause::Withheld)).await.map(|()| response);
    }
    if is_tunnel(&call.head().method, &response) {
        return Box::pin(recording.spend(SpentCause::LiveConnection)).await.map(|()| response);
    }
    if is_live_feed(call, &response) {
        return Box::pin(recording.pass_through()).await.map(|()| response);
    }
    let length =
        response.body().size_hint().exact().or_else(|| declared_length(response.headers()));
    let length = length.map(|length| usize::try_from(length).unwrap_or(usize::MAX));
    if let Err(too_large) = recording.limit().check(length.unwrap_or(0)) {
        return Box::pin(recording.spend(too_large)).await.map(|()| response);
    }
    let (head, body) = response.into_parts();
    let mut draft = recording.draft(128 + length.unwrap_or(0));
    stored::write_head(&mut draft, &call.head().headers, &head, call.options());
    // A client takes a declared length's last byte for the end, and must not hear of a transaction
    // before it commits. So neither can be sent as it comes.
    let body = match length.is_some() || recording.has_transaction() {
        true => hold_back(recording, draft, body).await?,
        false => pass_on(recording, draft, body),
    };
    Ok(Response::from_parts(head, body))
}

fn is_tunnel(method: &Method, response: &Response) -> bool {
    response.status() == StatusCode::SWITCHING_PROTOCOLS || method == Method::CONNECT
}

/// Server-sent events that the service has asked not to store.
fn is_live_feed(call: &Call, response: &Response) -> bool {
    const EVENT_STREAM: &[u8] = b"text/event-stream";
    let content_type = response.headers().get(header::CONTENT_TYPE);
    let start = content_type.and_then(|value| value.as_bytes().get(..EVENT_STREAM.len()));
    start.is_some_and(|start| start.eq_ignore_ascii_case(EVENT_STREAM))
        && !matches!(Treat::of(response), Some(Treat::AsResult | Treat::AsRefusal))
        && !call.options().stores_events()
}

fn declared_length(headers: &HeaderMap) -> Option<u64> {
    headers.get(header::CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}
