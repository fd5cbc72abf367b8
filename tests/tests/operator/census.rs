//! The gauges for unfinished operations. Time is paused.

use std::time::Duration;

use idem_runtime::{Builder, Idempotency, MemoryStore, RunState};
use idem_tests::{
    logs::Logs,
    office::{Office, id},
    seconds,
    stores::{Faulty, ModelStore},
};
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::time::sleep;

#[tokio::test(start_paused = true)]
async fn the_gauges_follow_the_store() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let (page, _guard) = (recorder.handle(), metrics::set_default_local_recorder(&recorder));
    let gauges = async || {
        sleep(seconds(61)).await;
        let page = page.render();
        ["unfinished_operations", "in_doubt_steps"].map(|name| {
            let value = page.lines().find_map(|line| line.strip_prefix(&format!("idem_{name} ")));
            value.unwrap().parse::<u32>().unwrap()
        })
    };
    let office = Office::on(MemoryStore::new());
    office.send("failed", "a,fail").await;
    office.send("doubt", "a,fax-fails").await;
    let _running = office.held("running", "fax-holds").await;
    assert_eq!(gauges().await, [2, 1]);
    office.idem.settle_step(&id("doubt"), "fax", "sent").await.unwrap();
    assert_eq!(gauges().await, [2, 0]);
    for key in ["failed", "doubt"] {
        office.send(key, "a").await.assert_ran(201);
    }
    assert_eq!(gauges().await, [0, 0]);
}

/// The gauge of an instance that gets no request, a week after the one that left the operation has gone.
async fn count_of_successor(configure: fn(Builder) -> Builder) -> Option<String> {
    let store = Faulty::new(MemoryStore::new());
    let dead = Office::new(Idempotency::builder(store.clone()).count_unfinished(None));
    dead.send("k", "a,fax-fails").await;
    drop(dead);
    sleep(Duration::from_hours(7 * 24)).await;
    store.take_calls();

    let recorder = PrometheusBuilder::new().build_recorder();
    let (page, _guard) = (recorder.handle(), metrics::set_default_local_recorder(&recorder));
    let successor = Office::new(configure(Idempotency::builder(store.clone())));
    sleep(seconds(601)).await;
    assert_eq!(store.take_calls(), [], "a count must read no record whole, and no step");
    assert_eq!(successor.look("k").await.state, RunState::InDoubt);
    page.render()
        .lines()
        .find_map(|line| Some(line.strip_prefix("idem_in_doubt_steps ")?.to_owned()))
}

#[tokio::test(start_paused = true)]
async fn an_idle_instance_counts_what_another_has_left_unless_that_is_turned_off() {
    assert_eq!(count_of_successor(|builder| builder).await.unwrap(), "1");
    assert_eq!(
        count_of_successor(|builder| builder.count_unfinished(seconds(600))).await.unwrap(),
        "1"
    );
    assert_eq!(count_of_successor(|builder| builder.count_unfinished(None)).await, None);
}

#[tokio::test(start_paused = true)]
async fn a_store_that_cannot_list_says_so_once_it_has_steps() {
    let (logs, office) = (Logs::capture(), Office::on(ModelStore::default()));
    for (acts, warnings) in [("", 0), ("a", 1), ("b", 1)] {
        office.send(&format!("k{acts}"), acts).await;
        sleep(seconds(7200)).await;
        assert_eq!(logs.text().matches("cannot count unfinished").count(), warnings);
    }
}
