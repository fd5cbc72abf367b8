//! A million records in the memory store: their size, their effect on speed, and their end.

use std::time::Duration;

use idem_runtime::{Idempotency, MemoryStore};

use crate::{
    load::{Load, latency, new_keys, request, send},
    medians,
    service::{self, small_order},
};

const RECORDS: u64 = 1_000_000;
const TTL: Duration = Duration::from_secs(20);

/// The allocator's own overhead is part of it.
pub fn resident_bytes() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kibibytes = status.lines().find_map(|line| {
        line.strip_prefix("VmRSS:")?.trim().strip_suffix(" kB")?.parse::<f64>().ok()
    });
    kibibytes.unwrap() * 1024.0
}

pub async fn million() {
    let (store, body) = (MemoryStore::with_byte_limit(usize::MAX), small_order());
    let mut full = service::idem(Idempotency::builder(store.clone()).ttl(TTL).build());
    let fill = async |app: &mut _| {
        let (before, mut responses) = (resident_bytes(), 0);
        for key in new_keys(RECORDS) {
            responses += send(app, request(Some(key), &body)).await;
        }
        [resident_bytes() - before, responses as f64].map(|bytes| bytes / RECORDS as f64)
    };
    let [record, response] = fill(&mut full).await;
    println!(
        "  {record:.0} bytes a record, of which {response:.0} are the response: {:.0} beyond it",
        record - response
    );

    let (empty, mut rounds) = (service::idem(Idempotency::new(MemoryStore::new())), Vec::new());
    for _ in 0..51 {
        let keys = new_keys(500);
        let run = async |app, load| latency(app, load, &body).await;
        rounds.push([
            run(&empty, Load::First(keys.clone())).await,
            run(&full, Load::First(keys.clone())).await,
            run(&empty, Load::Replay(keys.clone())).await,
            run(&full, Load::Replay(keys)).await,
        ]);
    }
    let [first_empty, first_full, replay_empty, replay_full] = medians(&rounds);
    println!(
        "  against a nearly empty store: first request {:.2}, replay {:.2}",
        first_full / first_empty,
        replay_full / replay_empty
    );

    tokio::time::sleep(TTL + Duration::from_secs(3)).await;
    let left = store.bytes_used();
    let [growth, _] = fill(&mut full).await;
    println!(
        "  after expiry {left} bytes are in use, and a second million grows the process by {growth:.0} bytes a record"
    );
}
