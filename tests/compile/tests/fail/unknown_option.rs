use idem_runtime::idempotent;

#[idempotent(lock_tll = "5s")]
async fn near() {}

#[idempotent(zzz = |a, b| (a, b), ttl = "1h")]
async fn far() {}

#[idempotent("24h")]
async fn unnamed() {}

fn main() {}
