use idem_runtime::idempotent;

#[idempotent]
async fn wrong_type(body: String) -> String {
    body.len()
}

fn main() {}
