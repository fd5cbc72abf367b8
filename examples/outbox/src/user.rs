//! Who is calling.

use axum::{
    extract::FromRequestParts,
    http::{StatusCode, header::AUTHORIZATION, request::Parts},
};

/// Stands in for real authentication: the bearer token is taken for the user's name.
pub struct User {
    pub name: String,
}

impl<S: Sync> FromRequestParts<S> for User {
    type Rejection = StatusCode;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, StatusCode> {
        let header = head.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
        let name = header.and_then(|value| value.strip_prefix("Bearer "));
        Ok(Self { name: name.ok_or(StatusCode::UNAUTHORIZED)?.to_owned() })
    }
}
