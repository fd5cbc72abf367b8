use axum::{Json, http::StatusCode, response::{IntoResponse, Sse, sse::Event}};
use futures_util::{Stream, stream};
use idem_manual::shop::*;
use idem_runtime::idempotent;

fn subscribe(topic: String) -> impl Stream<Item = std::io::Result<Event>> {
    stream::iter([Ok(Event::default().data(topic))])
}
