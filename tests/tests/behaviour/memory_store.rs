//! What is particular to the memory store. Time is paused.

use idem_runtime::{Idempotency, MemoryStore};
use idem_tests::{
    rig::{Door, Rig, order},
    seconds,
};
use tokio::time::{advance, sleep};

fn rig(store: &MemoryStore) -> Rig {
    Rig::new(Door::Attribute, Idempotency::builder(store.clone()).ttl(seconds(100)))
}

#[tokio::test(start_paused = true)]
async fn a_full_store_refuses_new_keys_and_evicts_nothing() {
    let store = MemoryStore::with_byte_limit(100_000);
    let rig = rig(&store);
    let running = rig.held(&order("slow"), "size=50000").await;
    let mut stored = Vec::new();
    let refused = loop {
        let reply = rig.send(&order(&stored.len().to_string()).acting("size=10000")).await;
        if reply.status != 201 {
            break reply;
        }
        stored.push(reply);
    };
    refused.assert_error(503, "store_unavailable");
    assert_eq!(stored.len(), 10);

    rig.probe.let_go();
    let slow = running.await.unwrap();
    rig.send(&order("slow")).await.assert_replays(&slow);
    for (key, first) in stored.iter().enumerate() {
        rig.send(&order(&key.to_string())).await.assert_replays(first);
    }
    advance(seconds(100)).await;
    rig.send(&order("new")).await.assert_ran(201);
}

#[tokio::test(start_paused = true)]
async fn expired_records_are_freed_without_traffic() {
    let store = MemoryStore::new();
    let rig = rig(&store);
    for key in 0..1000 {
        rig.send(&order(&key.to_string())).await;
    }
    let full = store.bytes_used();
    sleep(seconds(50)).await;
    rig.send(&order("later")).await;
    let one = store.bytes_used() - full;
    sleep(seconds(52)).await;
    assert_eq!(store.bytes_used(), one);
    sleep(seconds(50)).await;
    assert_eq!(store.bytes_used(), 0);
}

#[tokio::test(start_paused = true)]
async fn its_tasks_end_with_it() {
    let idem = Idempotency::connect("memory:").await.unwrap();
    idem.job("a").run("k", &(), async |_| Ok::<_, ()>(1)).await.unwrap();
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    assert_eq!(tasks(), 2);
    drop(idem);
    sleep(seconds(1)).await;
    assert_eq!(tasks(), 0);
}
