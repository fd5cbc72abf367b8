use idem_runtime::idempotent;

#[idempotent(ttl = "24", lock_ttl = "0s", max_run = "99999999999999999999d", wait = "1.5s")]
async fn literals() {}

#[idempotent(ttl = 60, wait)]
async fn not_strings() {}

#[idempotent(ttl = "1m", lock_ttl = "61s")]
async fn lease_past_ttl() {}

fn main() {}
