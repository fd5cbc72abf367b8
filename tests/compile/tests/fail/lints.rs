// Of all these lints, the only one that fires is the one that would without the attribute.
#![forbid(unused, unreachable_code, nonstandard_style, missing_debug_implementations)]

use idem_runtime::idempotent;

#[idempotent(scope = |method| method.as_str(), store_status = "2xx")]
async fn used(method: axum::http::Method, body: String) -> String { body }

#[idempotent]
async fn unused() {}

fn main() {
    let _: axum::Router = axum::Router::new().route("/", axum::routing::post(used));
}
