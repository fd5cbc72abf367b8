//! Who is calling: by a token while the client is there, and by an id once it has gone.

use axum::{
    BoxError,
    extract::{FromRef, FromRequestParts},
    http::{StatusCode, header::AUTHORIZATION, request::Parts},
};
use idem_runtime::Resume;

use crate::token::Signer;

pub struct User {
    pub id: u64,
    pub email: String,
}

#[derive(Clone)]
pub struct Accounts {
    pub signer: Signer,
}

impl Accounts {
    /// Stands in for a table of users.
    async fn find(&self, id: u64) -> Option<User> {
        (1..=100).contains(&id).then(|| User { id, email: format!("user{id}@example.com") })
    }
}

impl<S: Sync> FromRequestParts<S> for User
where
    Accounts: FromRef<S>,
{
    type Rejection = StatusCode;

    async fn from_request_parts(head: &mut Parts, state: &S) -> Result<Self, StatusCode> {
        let accounts = Accounts::from_ref(state);
        let header = head.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
        let token = header.and_then(|value| value.strip_prefix("Bearer "));
        let id = token.and_then(|token| accounts.signer.verify(token));
        accounts.find(id.ok_or(StatusCode::UNAUTHORIZED)?).await.ok_or(StatusCode::UNAUTHORIZED)
    }
}

/// The token is never stored, and may have expired by the time of a resume.
impl Resume for User {
    type State = Accounts;
    type Saved = u64;

    fn save(&self) -> u64 {
        self.id
    }

    async fn restore(id: u64, accounts: &Accounts) -> Result<Self, BoxError> {
        Ok(accounts.find(id).await.ok_or("the account is gone")?)
    }
}
