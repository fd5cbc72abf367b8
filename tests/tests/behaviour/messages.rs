//! What counts in a value that stands for a request, such as a job's message.

use std::collections::{BTreeMap, BTreeSet, BinaryHeap, HashMap, HashSet, VecDeque};

use axum::{http::request::Parts, routing::post as route};
use idem_runtime::{Error, Idempotency, MemoryStore, Operation, RunError, idempotent};
use idem_tests::{post, rig::Probe};
use serde::{Serialize, Serializer};
use serde_json::json;

use crate::app;

/// Whether a job takes `second` for a redelivery of `first`.
async fn is_same(first: impl Serialize, second: impl Serialize) -> bool {
    let job = Idempotency::new(MemoryStore::new()).job("job");
    job.run("k", &first, async |_| Ok::<_, ()>(())).await.unwrap();
    match job.run("k", &second, async |_| Ok::<_, ()>(())).await {
        Ok(output) if output.replayed => true,
        Err(RunError::Idempotency(Error::KeyReused)) => false,
        other => panic!("{other:?}"),
    }
}

/// Each call gives another order.
fn tags() -> HashSet<String> {
    (0..30).map(|tag| tag.to_string()).collect()
}

#[derive(Serialize)]
struct Before {
    id: u8,
}

#[derive(Serialize)]
struct After<T> {
    id: u8,
    note: T,
}

fn after<T>(note: T) -> After<T> {
    After { id: 1, note }
}

#[tokio::test]
async fn a_sets_order_does_not_count_and_a_lists_does() {
    struct Lengths(HashSet<String>);
    impl Serialize for Lengths {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            serializer.collect_seq(self.0.iter().map(|tag| (tag.len(), tag)))
        }
    }
    let nested = || HashMap::from([(1, vec![after(tags())]), (2, vec![after(tags())])]);
    assert!(is_same(tags(), tags()).await);
    assert!(is_same(nested(), nested()).await);
    assert!(is_same(Lengths(tags()), Lengths(tags())).await);
    assert!(is_same(tags(), BTreeSet::from_iter(tags())).await);
    assert!(is_same(BinaryHeap::from([1, 2, 3]), BinaryHeap::from([3, 1, 2])).await);

    assert!(!is_same(tags(), &tags() - &HashSet::from(["7".to_owned()])).await);
    assert!(!is_same(vec![1, 2], vec![2, 1]).await);
    assert!(!is_same(VecDeque::from([1, 2]), VecDeque::from([2, 1])).await);
    assert!(!is_same(HashSet::from([vec![1, 2]]), HashSet::from([vec![2, 1]])).await);
    assert!(!is_same(vec![tags(), HashSet::new()], vec![HashSet::new(), tags()]).await);
}

#[tokio::test]
async fn a_field_that_is_none_counts_as_absent() {
    #[derive(Serialize)]
    struct Flat<T> {
        #[serde(flatten)]
        inner: T,
        more: Option<u8>,
    }
    /// The "clear it" of a patch, whose "keep it" is an absent field.
    struct Clear;
    impl Serialize for Clear {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            serializer.serialize_none()
        }
    }
    let (before, none) = (&Before { id: 1 }, None::<u8>);
    assert!(is_same(before, after(none)).await);
    assert!(is_same([after(&none)], [before]).await);
    assert!(is_same(before, Flat { inner: after(none), more: None }).await);

    assert!(!is_same(before, after(Some(0))).await);
    assert!(!is_same(before, after(Some(none))).await);
    assert!(!is_same(before, after(Clear)).await);
    assert!(!is_same(json!({}), json!({ "note": null })).await);
    assert!(!is_same((none, 1), (1, none)).await);
    let [empty, cleared] = [BTreeMap::new(), BTreeMap::from([("note", none)])];
    assert!(!is_same(&empty, &cleared).await);
    assert!(!is_same(Flat { inner: empty, more: None }, Flat { inner: cleared, more: None }).await);
}

#[tokio::test]
async fn provider_keys_survive_another_order_and_a_new_field() {
    async fn key_of(idem: &Idempotency, message: impl Serialize) -> String {
        let work = async |op: Operation| Err::<(), _>(op.downstream_key("charge"));
        match idem.job("job").run("k", &message, work).await {
            Err(RunError::Work(key)) => key,
            other => panic!("{other:?}"),
        }
    }
    let idem = Idempotency::new(MemoryStore::new());
    let first = key_of(&idem, (tags(), Before { id: 1 })).await;
    assert_eq!(key_of(&idem, (tags(), after(None::<u8>))).await, first);
}

#[tokio::test]
async fn a_half_done_job_resumes_after_a_deploy_adds_a_field() {
    let (job, charges) = (Idempotency::new(MemoryStore::new()).job("job"), Probe::default());
    let work = async |op: Operation, ending: Result<(), ()>| {
        op.step("charge", async |_| Ok::<_, ()>(charges.run())).await?;
        ending
    };
    job.run("k", &(tags(), Before { id: 1 }), |op| work(op, Err(()))).await.unwrap_err();
    job.run("k", &(tags(), after(None::<u8>)), |op| work(op, Ok(()))).await.unwrap();
    assert_eq!(charges.runs(), 1);
}

#[tokio::test]
async fn a_handlers_closures_follow_the_same_rules() {
    #[idempotent(fingerprint = || tags())]
    async fn standing_in(_: String) {}
    #[idempotent(fingerprint_also = |head: &Parts| (tags(), head.headers.contains_key("x-more")))]
    async fn with_body(_: String) {}
    #[idempotent(fingerprint_also = || tags())]
    async fn without_body() {}

    let request = post("/a").key("k").body("text/plain", "x");
    let apps = [route(with_body), route(standing_in), route(without_body)].map(app);
    for app in &apps {
        let first = request.send(app).await;
        request.send(app).await.assert_replays(first.assert_ran(200));
    }
    for other in [request.clone().header("x-more", "1"), request.body("text/plain", "y")] {
        other.send(&apps[0]).await.assert_error(422, "key_reused");
    }
}
