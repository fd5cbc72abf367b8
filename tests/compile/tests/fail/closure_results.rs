use idem_runtime::idempotent;

#[derive(Clone)]
struct User {
    score: f64,
}

#[idempotent(scope = |user| user.0.score)]
async fn float(user: axum::Extension<User>) {}

#[idempotent(key = || Some(true))]
async fn optional_flag() {}

#[idempotent(fingerprint = |user| user.0.clone())]
async fn not_serialize(user: axum::Extension<User>) {}

fn main() {}
