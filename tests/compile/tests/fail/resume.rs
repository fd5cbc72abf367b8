use axum::{Extension, Json, extract::FromRequestParts, http::HeaderMap};
use idem_runtime::{Error, Idempotency, idempotent};

#[derive(Clone)]
struct User;

impl<S: Sync> FromRequestParts<S> for User {
    type Rejection = ();

    async fn from_request_parts(_: &mut axum::http::request::Parts, _: &S) -> Result<Self, ()> {
        Ok(Self)
    }
}

#[idempotent(resume)]
async fn own_extractor(_user: User, _cart: Json<u8>) {}

#[idempotent(resume)]
async fn extension(_user: Extension<User>, _cart: Json<u8>) {}

#[idempotent(resume)]
async fn last(_headers: HeaderMap) {}

#[idempotent(resume(extract(pol)))]
async fn misspelled(pool: Extension<u8>) {}

#[idempotent(resume = |cart| cart)]
async fn value_on_a_handler(cart: Json<u8>) {}

#[idempotent(resume, release_on_error = false)]
async fn at_most_once() {}

#[idempotent(job = "bill", idem = idem, key = |order| order, fingerprint = |order| order, resume)]
async fn no_value(idem: &Idempotency, order: u8) -> Result<(), Error> {
    Ok(())
}

fn main() {}
