use idem_runtime::idempotent;

#[idempotent(scope = |usr| usr.len(), key = |(a, b)| a)]
async fn handler(user: axum::http::Method, body: String) {}

#[idempotent(scope = |head| head.uri.path())]
async fn untyped_head() {}

fn main() {}
