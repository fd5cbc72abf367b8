//! Errors as RFC 9457 problem details: the default, and the IETF draft's variant of it.

use std::sync::Arc;

use axum::{
    http::{HeaderValue, StatusCode, Uri, header},
    response::{IntoResponse, Response},
};
use serde_json::json;

use super::{Failures, Style};
use crate::model::Error;

pub(super) fn render(error: &Error, status: StatusCode, documentation: Option<&str>) -> Response {
    let mut problem = json!({
        "type": documentation.unwrap_or("about:blank"),
        "title": title(status),
        "status": status.as_u16(),
        "code": error.code(),
        "detail": error.to_string(),
    });
    if let Error::NotReplayable { cause, status } = error {
        problem["cause"] = cause.code().into();
        if let Some(status) = status {
            problem["original_status"] = (*status).into();
        }
    }
    (status, [(header::CONTENT_TYPE, "application/problem+json")], problem.to_string())
        .into_response()
}

/// RFC 9110's phrase. The `http` crate has the older one for 422.
fn title(status: StatusCode) -> Option<&'static str> {
    match status {
        StatusCode::UNPROCESSABLE_ENTITY => Some("Unprocessable Content"),
        _ => status.canonical_reason(),
    }
}

/// draft-ietf-httpapi-idempotency-key-header.
#[track_caller]
pub(crate) fn ietf(documentation: &str) -> Style {
    let link = HeaderValue::try_from(format!("<{documentation}>; rel=\"describedby\""));
    let (Ok(link), Ok(_)) = (link, documentation.parse::<Uri>()) else {
        panic!(
            "{documentation:?} is not a URL: give the page that describes the service's idempotency"
        );
    };
    let documentation = documentation.to_owned();
    let render = move |error: &Error| {
        let status = if matches!(error, Error::KeyMissing) {
            StatusCode::BAD_REQUEST
        } else {
            error.status()
        };
        ([(header::LINK, link.clone())], render(error, status, Some(&documentation)))
            .into_response()
    };
    Style {
        render: Arc::new(render),
        failures: Failures::ReplayWithoutStoreStatus,
        ..Style::default()
    }
}
