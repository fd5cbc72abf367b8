use std::time::Duration;

use axum::{Extension, Json};
use idem_manual::shop::Cart;
use idem_runtime::{Idempotency, idempotent, store::AnyStore};

#[derive(Clone, axum::extract::FromRequestParts)]
#[from_request(via(Extension))]
struct User { id: u64, role: String }
