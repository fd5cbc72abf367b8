//! A step's result is never changed in silence, at any door. Time is paused.

use std::{collections::HashMap, fmt::Debug};

use idem_runtime::{MemoryStore, Operation, OperatorError, RunState, SpentCause, StepState};
use idem_tests::logs::Logs;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::till::{Outcome, Till, done, has_line, tills, tills_on};

async fn the_run_gets_it_and_only_a_resume_is_in_doubt<T>(value: fn() -> T, cause: SpentCause)
where
    T: Serialize + DeserializeOwned + Debug + PartialEq + Send + 'static,
{
    let buy = move |till: Till, op: Operation| async move {
        let pay = op.step("pay", async |_| till.call_without_key("pay").await.map(|_| value()));
        assert_eq!(pay.await?, value());
        till.step(&op, "mail").await
    };
    for till in tills_on(MemoryStore::new, |builder| builder.response_limit(100)) {
        let logs = Logs::capture();
        till.take_down("mail");
        assert_eq!(till.send(buy).await, "502");
        assert!(has_line(&logs, &["ERROR", "cannot be stored", r#"step="pay""#, cause.code()]));
        assert_eq!(till.state().await, Some(RunState::InDoubt));
        assert_eq!(till.record().await.steps[0].state, StepState::Unstorable(cause));
        till.take_down("");
        assert_eq!(till.send(buy).await, "step_in_doubt");
        assert_eq!(till.effects(), "pay");
        assert_eq!(till.with_key("other").send(buy).await, "mail");
    }
}

#[tokio::test(start_paused = true)]
async fn a_value_that_json_would_change_or_cannot_hold() {
    #[derive(Serialize, Deserialize, Debug, PartialEq)]
    #[serde(untagged)]
    enum Payment {
        Charged { id: u8 },
        Refunded { id: u8 },
    }
    use {SpentCause::*, the_run_gets_it_and_only_a_resume_is_in_doubt as check};
    check(|| Some(()), Incompatible).await;
    check(|| Payment::Refunded { id: 7 }, Incompatible).await;
    check(|| HashMap::from([((1, 2), 3)]), Incompatible).await;
    check(|| f64::INFINITY, Incompatible).await;
    check(|| "x".repeat(100), TooLarge).await;
}

#[tokio::test(start_paused = true)]
async fn a_result_that_no_longer_reads_can_be_retried_until_a_deploy_reads_it() {
    #[derive(Serialize, Deserialize)]
    struct Before {
        id: u8,
    }
    #[derive(Serialize, Deserialize)]
    struct Mistaken {
        id: u8,
        fee: u8,
    }
    #[derive(Serialize, Deserialize)]
    struct Corrected {
        id: u8,
        #[serde(default)]
        fee: u8,
    }
    async fn recorded<T: Serialize + DeserializeOwned>(op: Operation) -> Outcome<T> {
        op.step("charge", async |_| Err(500)).await
    }
    for till in tills() {
        let first = async |_, op: Operation| {
            op.step("charge", async |_| Ok::<_, u16>(Before { id: 7 })).await.and(Err(502))
        };
        assert_eq!(till.send(first).await, "502");
        let mistaken = till.send(async |_, op| recorded::<Mistaken>(op).await.and(done()));
        assert_eq!(mistaken.await, "interrupted");
        assert_eq!(till.state().await, Some(RunState::Unfinished));
        let corrected = async |_, op| Ok(recorded::<Corrected>(op).await?.id.to_string());
        assert_eq!(till.send(corrected).await, "7");
    }
}

#[tokio::test(start_paused = true)]
async fn a_mistyped_settlement_can_be_corrected_until_a_run_has_used_it() {
    async fn buy(till: Till, op: Operation) -> Outcome {
        let wire = till.step_at_most_once(&op, "wire").await?;
        till.step(&op, "mail").await.and(Ok(wire))
    }
    for till in tills() {
        let (idem, id) = (&till.idem, till.id());
        till.take_down("wire mail");
        assert_eq!(till.send(buy).await, "502");
        idem.settle_step(&id, "wire", &7).await.unwrap();
        assert_eq!(till.send(buy).await, "interrupted");
        idem.settle_step(&id, "wire", "wrnog").await.unwrap();
        idem.settle_step(&id, "wire", "right").await.unwrap();
        assert_eq!(till.record().await.steps[0].state, StepState::Settled);

        assert_eq!(till.send(buy).await, "502");
        let late = idem.settle_step(&id, "wire", "late").await;
        assert!(matches!(late, Err(OperatorError::HasResult)), "{late:?}");
        let undone = idem.settle_step_not_done(&id, "wire").await;
        assert!(matches!(undone, Err(OperatorError::HasResult)), "{undone:?}");
        till.take_down("");
        assert_eq!(till.send(buy).await, "right");
        assert_eq!(till.effects(), "mail");
    }
}

#[tokio::test(start_paused = true)]
async fn a_step_that_was_cleanly_refused_is_run_by_the_retry() {
    async fn mail(till: &Till, op: &Operation) -> Outcome {
        op.step_at_most_once("mail", |step| async move {
            till.call_without_key("mail").await.inspect_err(|_| step.not_done())
        })
        .await
    }
    async fn buy(till: Till, op: Operation) -> Outcome {
        till.step(&op, "charge").await?;
        mail(&till, &op).await
    }
    async fn insist(till: Till, op: Operation) -> Outcome {
        mail(&till, &op).await.unwrap_err();
        till.take_down("");
        mail(&till, &op).await
    }
    for till in tills() {
        till.take_down("mail");
        assert_eq!(till.send(buy).await, "502");
        assert_eq!(till.state().await, Some(RunState::Unfinished));
        assert_eq!(till.with_key("other").send(insist).await, "mail");
        assert_eq!(till.send(buy).await, "mail");
        assert_eq!(till.effects(), "charge mail mail");
    }
}

#[tokio::test(start_paused = true)]
async fn not_done_means_nothing_before_an_ok() {
    async fn buy(till: Till, op: Operation) -> Outcome {
        let fax = op.step_at_most_once("fax", |step| {
            step.not_done();
            till.call_without_key("fax")
        });
        fax.await.and(Err(502))
    }
    for till in tills() {
        assert_eq!([till.send(buy).await, till.send(buy).await], ["502", "502"]);
        assert_eq!(till.effects(), "fax");
    }
}
