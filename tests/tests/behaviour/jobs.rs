//! `run`: the engine without HTTP. Time is paused.

use std::{
    collections::{BTreeMap, HashMap},
    future::pending,
};

use idem_runtime::{
    Error, Idempotency, Job, MemoryStore, RecordId, RunError, RunOutput, RunState, Scope,
    SpentCause,
};
use idem_tests::{
    millis, seconds,
    stores::{Call, Fate, Faulty},
};
use serde::Serialize;
use tokio::time::{sleep, timeout};

#[derive(Debug, PartialEq)]
struct Declined(u8);

type Outcome<T> = Result<RunOutput<T>, RunError<Declined>>;

fn idem() -> Idempotency {
    Idempotency::new(MemoryStore::new())
}

/// Runs work that returns `value`, and says in a word what came of it.
async fn outcome(job: &Job, request: &impl Serialize, value: u32) -> String {
    describe(job.run("k", request, async |_| Ok(value)).await)
}

fn describe<T: std::fmt::Display>(outcome: Outcome<T>) -> String {
    match outcome {
        Ok(RunOutput { value, replayed: true, .. }) => format!("replayed {value}"),
        Ok(RunOutput { value, .. }) => format!("ran {value}"),
        Err(RunError::Idempotency(Error::NotReplayable { cause, .. })) => {
            format!("spent: {}", cause.code())
        }
        Err(RunError::Idempotency(error)) => error.code().to_owned(),
        Err(RunError::Work(error)) => format!("{error:?}"),
    }
}

#[tokio::test(start_paused = true)]
async fn work_runs_once_for_each_name_scope_and_key() {
    let idem = idem();
    let mut borrowed = Vec::new();
    for expected in ["ran 1", "replayed 1"] {
        let work = async |_| {
            borrowed.push(());
            Ok(borrowed.len())
        };
        assert_eq!(describe(idem.job("run").run("k", "request", work).await), expected);
    }
    assert_eq!(outcome(&idem.job("run"), &"other", 2).await, "key_reused");
    for job in [
        idem.job("mail"),
        idem.job("mail").scope(1),
        idem.job("mail").scope(2),
        idem.job("mail").key_prefix("p"),
    ] {
        assert_eq!(outcome(&job, &(), 3).await, "ran 3");
    }
    assert_eq!(outcome(&idem.job("mail").scope(""), &(), 4).await, "scope_unknown");
    assert_eq!(describe(idem.job("run").run("", &(), async |_| Ok(1)).await), "key_invalid");

    let record = idem
        .lookup(&RecordId::job(Scope::shared(), "mail", "k").key_prefix("p"))
        .await
        .unwrap()
        .unwrap();
    assert_eq!((record.state, record.status), (RunState::Completed, None));
}

#[tokio::test(start_paused = true)]
async fn the_works_error_comes_back_and_releases_the_key_unless_told_otherwise() {
    for (job, retry) in
        [(idem().job("a"), "ran 1"), (idem().job("a").release_on_error(false), "spent: failed")]
    {
        let failed: Outcome<u32> = job.run("k", &(), async |_| Err(Declined(7))).await;
        assert!(matches!(failed, Err(RunError::Work(Declined(7)))));
        assert_eq!(outcome(&job, &(), 1).await, retry);
    }
}

#[tokio::test(start_paused = true)]
async fn replay_scope_ttl_renewal_and_wait_work_as_over_http() {
    let job = idem().job("a").replay_scope("admin").ttl(seconds(10)).lock_ttl(seconds(1));
    let slow = job.clone();
    let work = async |_| {
        sleep(seconds(100)).await;
        Ok(1)
    };
    let running = tokio::spawn(async move { describe(slow.run("k", &(), work).await) });
    sleep(seconds(50)).await;
    assert_eq!(outcome(&job, &(), 2).await, "in_progress");
    assert_eq!(outcome(&job.clone().wait(seconds(60)), &(), 2).await, "replayed 1");
    assert_eq!(running.await.unwrap(), "ran 1");
    assert_eq!(outcome(&job.clone().replay_scope("viewer"), &(), 2).await, "replay_scope");
    sleep(seconds(10)).await;
    assert_eq!(outcome(&job, &(), 2).await, "ran 2");
}

#[tokio::test]
async fn order_does_not_count_and_every_value_does() {
    #[derive(Serialize)]
    struct Reordered {
        b: u8,
        #[serde(skip)]
        _attempt: u8,
        a: i64,
    }
    #[derive(Serialize)]
    enum Request {
        Unit,
        Patch(Option<Option<u8>>),
        Rate(f64),
        Pair(u8, u8),
        Big { id: u128 },
        Grid(HashMap<(u8, u8), char>),
    }
    let job = idem().job("a");
    assert_eq!(outcome(&job, &BTreeMap::from([("a", 1), ("b", 2)]), 1).await, "ran 1");
    assert_eq!(outcome(&job, &Reordered { b: 2, _attempt: 9, a: 1 }, 2).await, "replayed 1");

    use Request::*;
    let requests = || {
        let grid = Grid((0..200).map(|n| ((n, n), 'x')).collect());
        [
            Unit,
            Patch(None),
            Patch(Some(None)),
            Patch(Some(Some(0))),
            Rate(f64::NAN),
            Rate(f64::INFINITY),
            Pair(1, 2),
            Pair(2, 1),
            Big { id: 1 << 64 },
            Big { id: 0 },
            grid,
        ]
    };
    for (first_index, first) in requests().iter().enumerate() {
        let job = idem().job("a");
        outcome(&job, first, 1).await;
        for (index, request) in requests().iter().enumerate() {
            assert_eq!(
                outcome(&job, request, 2).await,
                if index == first_index { "replayed 1" } else { "key_reused" }
            );
        }
    }
}

#[tokio::test]
async fn a_result_that_cannot_come_back_is_never_a_second_run() {
    let job = idem().job("a");
    assert_eq!(describe(job.run("k", &(), async |_| Ok("text".to_owned())).await), "ran text");
    assert_eq!(outcome(&job, &(), 1).await, "spent: incompatible");

    let job = idem().job("a");
    let unserializable: Outcome<_> =
        job.run("k", &(), async |_| Ok(HashMap::from([((1, 2), 3)]))).await;
    assert_eq!(unserializable.unwrap().value[&(1, 2)], 3);
    assert_eq!(outcome(&job, &(), 1).await, "spent: incompatible");

    let job = Idempotency::builder(MemoryStore::new()).response_limit(3).build().job("a");
    assert_eq!(outcome(&job, &(), 1234).await, "ran 1234");
    let again: Outcome<u32> = job.run("k", &(), async |_| Ok(1)).await;
    assert!(matches!(
        again,
        Err(RunError::Idempotency(Error::NotReplayable { cause: SpentCause::TooLarge, .. }))
    ));
}

#[tokio::test(start_paused = true)]
async fn dropping_the_future_counts_as_a_crash() {
    for (release, retry) in [(true, "ran true"), (false, "spent: crashed")] {
        let idem = idem();
        let job = idem.job("a").release_on_error(release);
        timeout(seconds(1), job.run("k", &(), |_| pending::<Result<bool, Declined>>()))
            .await
            .unwrap_err();
        idem.drain().await;
        assert_eq!(
            describe(job.run("k", &(), async |operation| Ok(operation.is_takeover())).await),
            retry
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_result_is_stored_even_if_the_future_is_dropped_after_the_work() {
    let network = Faulty::new(MemoryStore::new());
    network.next(Call::Complete, Fate::Hang);
    let idem = Idempotency::new(network);
    timeout(millis(10), outcome(&idem.job("a"), &(), 1)).await.unwrap_err();
    idem.drain().await;
    assert_eq!(outcome(&idem.job("a"), &(), 2).await, "replayed 1");
}
