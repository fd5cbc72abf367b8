//! Errors and replays as Stripe's client libraries expect them.

use std::sync::Arc;

use axum::{
    Json,
    http::{HeaderName, HeaderValue, StatusCode},
    response::{IntoResponse, Response},
};
use serde_json::json;

use super::{Failures, Style};
use crate::model::Error;

const SHOULD_RETRY: &str = "stripe-should-retry";

pub(crate) fn style() -> Style {
    Style {
        render: Arc::new(render),
        replay_header: HeaderName::from_static("idempotent-replayed"),
        failures: Failures::Replay,
        final_failure_header: Some((
            HeaderName::from_static(SHOULD_RETRY),
            HeaderValue::from_static("false"),
        )),
    }
}

fn render(error: &Error) -> Response {
    // The clients raise their idempotency error only for a 400 of this type.
    let (status, kind, code) = match error {
        Error::InProgress => (StatusCode::CONFLICT, "idempotency_error", "idempotency_key_in_use"),
        _ if error.status().is_client_error() => {
            (StatusCode::BAD_REQUEST, "idempotency_error", error.code())
        }
        _ => (error.status(), "api_error", error.code()),
    };
    let should_retry = error.retry_after().is_some() || matches!(error, Error::TimedOut);
    let mut body = json!({ "error": { "type": kind, "code": code, "message": error.to_string() } });
    if let Error::NotReplayable { cause, .. } = error {
        body["error"]["cause"] = cause.code().into();
    }
    (status, [(SHOULD_RETRY, should_retry.to_string())], Json(body)).into_response()
}
