use idem_runtime::{Idempotency, MemoryStore as MyStore};
