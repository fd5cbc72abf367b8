use idem_runtime::idempotent;

#[idempotent(ttl = "1h", ttl = "2h")]
async fn option() {}

#[idempotent(ttl = "1h")]
#[idempotent(required)]
async fn attribute() {}

fn main() {}
