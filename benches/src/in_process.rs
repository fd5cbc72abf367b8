//! The cost of one request on the memory stores.

use idem_runtime::{Idempotency, MemoryStore};

use crate::{
    medians,
    service::{self, Load, latency, new_keys, order, small_order},
};

fn peer_store() -> peer::memory::MemoryStore {
    peer::memory::MemoryStore::builder().try_build().unwrap()
}

pub async fn small_requests() {
    const REQUESTS: u64 = 1000;
    let (body, idem) = (small_order(), Idempotency::new(MemoryStore::new()));
    let (bare, wired, ours, theirs) = (
        service::bare(),
        service::wired_only(idem.clone()),
        service::idem(idem),
        service::peer(peer_store()),
    );
    let mut rounds = Vec::new();
    for _ in 0..301 {
        let keys = new_keys(REQUESTS);
        let run = async |app, load| latency(app, load, &body).await * 1e9;
        rounds.push([
            run(&bare, Load::First(keys.clone())).await,
            run(&wired, Load::First(keys.clone())).await,
            run(&ours, Load::First(keys.clone())).await,
            run(&theirs, Load::First(keys.clone())).await,
            run(&ours, Load::Replay(keys.clone())).await,
            run(&theirs, Load::Replay(keys)).await,
            run(&ours, Load::NoKey(REQUESTS)).await,
            run(&theirs, Load::NoKey(REQUESTS)).await,
        ]);
    }
    let [bare, wired, first, peer_first, replay, peer_replay, no_key, peer_no_key] =
        medians(&rounds);
    println!("  bare {bare:.0} ns, and {wired:.0} ns behind an `Extension` layer");
    println!(
        "  first request: idem {first:.0} ns, peer {peer_first:.0} ns; idem adds {:.2} of what the peer adds",
        (first - bare) / (peer_first - bare)
    );
    println!(
        "  replay: idem {replay:.0} ns, peer {peer_replay:.0} ns; {:.2} of the peer's",
        replay / peer_replay
    );
    println!(
        "  no key: idem {no_key:.0} ns, peer {peer_no_key:.0} ns; {:.2} times bare",
        no_key / bare
    );
}

pub async fn large_bodies() {
    let (bare, ours) = (service::bare(), service::idem(Idempotency::new(MemoryStore::new())));
    for (shape, bytes_per_item) in [("many items", 50), ("one long string", usize::MAX)] {
        let [small, large] = [100_000, 1_000_000].map(|size| order(size, size / bytes_per_item));
        let mut rounds = Vec::new();
        for _ in 0..51 {
            let run = async |app, body| latency(app, Load::First(new_keys(5)), body).await * 1e6;
            rounds.push([
                run(&bare, &small).await,
                run(&ours, &small).await,
                run(&bare, &large).await,
                run(&ours, &large).await,
            ]);
        }
        let [bare_small, small, bare_large, large] = medians(&rounds);
        println!(
            "  {shape}: 100 KB bare {bare_small:.0} µs, idem {small:.0} µs; 1 MB bare {bare_large:.0} µs, idem {large:.0} µs; \
             {:.2} times bare, {:.1} times 100 KB",
            large / bare_large,
            large / small
        );
    }
}
