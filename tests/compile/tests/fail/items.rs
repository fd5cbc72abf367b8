use idem_runtime::idempotent;

#[idempotent]
fn not_async() {}

#[idempotent]
pub struct NotAFunction;

impl NotAFunction {
    #[idempotent]
    async fn method(&self) {}
}

fn main() {
    let _: axum::Router = axum::Router::new().route("/", axum::routing::post(not_async));
}
