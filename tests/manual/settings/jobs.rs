use idem_runtime::{Idempotency, MemoryStore, RunError, idempotent};
use sqlx::Postgres;

async fn mail_invoice(_: u64, _: String) -> std::io::Result<u64> { Ok(1) }

let idem = Idempotency::new(MemoryStore::new());
let (tenant, message_id, invoice) = (1, "m1", 7);
