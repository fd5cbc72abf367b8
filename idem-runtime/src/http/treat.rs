//! What a handler's response means for its key.

use std::convert::Infallible;

use axum::{
    http::StatusCode,
    response::{IntoResponse, IntoResponseParts, Response, ResponseParts},
};

use super::wire::{Failures, NeverRan, Wire};
use crate::{engine::Standing, service::options::Effective};

/// A response part that overrules `store_status` for one response.
///
/// ```
/// # use {axum::{http::StatusCode, response::IntoResponse}, idem_runtime::Treat};
/// fn declined() -> impl IntoResponse {
///     (StatusCode::PAYMENT_REQUIRED, Treat::AsResult, "card declined")
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Treat {
    /// Store and replay it, and commit the handler's transaction.
    AsResult,
    /// Roll the transaction back and release the key, or spend it under `release_on_error = false`.
    AsFailure,
    /// A final "no": roll the transaction back, and store and replay the response.
    ///
    /// Steps that have finished stay done, and the operation is never resumed.
    AsRefusal,
    /// Nothing was done: roll the transaction back and release the key, even under
    /// `release_on_error = false`.
    ///
    /// Once a step may have had an effect, this is [`AsFailure`](Self::AsFailure).
    AsNotStarted,
    /// It is shown once: commit the transaction, and store no header or byte of the response.
    ///
    /// A retry gets `not_replayable`, with the cause `withheld`.
    AsSecret,
}

impl IntoResponseParts for Treat {
    type Error = Infallible;

    fn into_response_parts(self, mut parts: ResponseParts) -> Result<ResponseParts, Infallible> {
        parts.extensions_mut().insert(self);
        Ok(parts)
    }
}

impl IntoResponse for Treat {
    fn into_response(self) -> Response {
        (self, ()).into_response()
    }
}

impl Treat {
    pub(super) fn of(response: &Response) -> Option<Self> {
        response.extensions().get().copied()
    }
}

pub(super) fn standing(wire: &Wire, options: Effective<'_>, response: &Response) -> Standing {
    match Treat::of(response) {
        _ if response.extensions().get::<NeverRan>().is_some() => Standing::NotStarted,
        Some(Treat::AsResult | Treat::AsSecret) => result(response.status()),
        Some(Treat::AsFailure) => Standing::Failure,
        Some(Treat::AsRefusal) => Standing::Refusal,
        Some(Treat::AsNotStarted) => Standing::NotStarted,
        None => standing_of_status(wire, options, response.status()),
    }
}

/// What a status means where the handler has not overruled it.
pub(super) fn standing_of_status(
    wire: &Wire,
    options: Effective<'_>,
    status: StatusCode,
) -> Standing {
    let is_result = match options.store_status() {
        _ if status == StatusCode::SWITCHING_PROTOCOLS => true,
        Some(is_result) => is_result(status),
        None => status.is_success() || status.is_redirection(),
    };
    let by_convention = match wire.style.failures {
        Failures::RunAgain => false,
        Failures::ReplayWithoutStoreStatus => options.store_status().is_none(),
        Failures::Replay => true,
    };
    match wire.replays_failures.unwrap_or(by_convention) {
        _ if is_result => result(status),
        true => Standing::ReplayedFailure,
        false => Standing::Failure,
    }
}

fn result(status: StatusCode) -> Standing {
    if status.as_u16() >= 400 { Standing::ErrorResult } else { Standing::Result }
}
