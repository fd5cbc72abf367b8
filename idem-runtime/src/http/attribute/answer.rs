//! The return type that the attribute gives a handler.

use std::marker::PhantomData;

use axum::response::{IntoResponse, Response};

/// A handler's response. It remembers the written return type, for OpenAPI generators.
pub struct Answer<R>(Response, PhantomData<fn() -> R>);

impl<R> Answer<R> {
    /// The response need not have come from the handler.
    pub fn new(response: Response) -> Self {
        Self(response, PhantomData)
    }
}

impl<R> IntoResponse for Answer<R> {
    fn into_response(self) -> Response {
        self.0
    }
}
