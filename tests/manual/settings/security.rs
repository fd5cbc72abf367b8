use idem_runtime::{EncryptionKey, Idempotency, MemoryStore, PlainRecords};

let store = MemoryStore::new();
let builder = || Idempotency::builder(MemoryStore::new());
let [key, old, new] = [1, 2, 3].map(|byte| EncryptionKey::from_bytes([byte; 32]));
