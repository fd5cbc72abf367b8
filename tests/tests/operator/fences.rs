//! A settlement against a holder that is only late, and against a store that fails. Time is paused.

use axum::http::Response;
use idem_runtime::{Idempotency, MemoryStore};
use idem_tests::{
    Reply,
    office::{Office, SECRET, id},
    seconds,
    stores::{Call, Fate, Faulty},
};
use tokio::{task::JoinHandle, time::sleep};

use crate::refusal;

/// A holder inside its at-most-once step, whose lease has ended. Only its renewals are lost.
struct Late {
    holder: Office,
    holders_network: Faulty,
    reply: JoinHandle<Reply>,
    operator: Office,
    network: Faulty,
}

async fn late() -> Late {
    let store = MemoryStore::new();
    let (holders_network, network) = (Faulty::new(store.clone()), Faulty::new(store));
    let holder = Office::on(holders_network.clone());
    let reply = holder.held("k", "a,fax-holds,b").await;
    holders_network.decide(|call| if call == Call::Renew { Fate::Fail } else { Fate::Pass });
    sleep(seconds(61)).await;
    let operator = holder.beside(Idempotency::builder(network.clone()));
    Late { holder, holders_network, reply, operator, network }
}

#[tokio::test(start_paused = true)]
async fn a_late_holder_records_and_starts_nothing_after_a_settlement() {
    for settles_the_response in [false, true] {
        let Late { holder, holders_network, reply, operator, .. } = late().await;
        match settles_the_response {
            false => operator.idem.settle_step(&id("k"), "fax", "by post").await.unwrap(),
            true => {
                operator.idem.settle_response(&id("k"), Response::new("by post")).await.unwrap()
            }
        }
        operator.idem.drain().await;
        holders_network.all(Fate::Pass);
        holders_network.take_calls();
        holder.probe.let_go();
        reply.await.unwrap().assert_error(503, "interrupted");
        assert_eq!(holder.take_effects(), "run a fax");
        assert!(operator.send("k", "a,fax,b").await.text().contains("by post"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_result_that_arrives_before_the_takeover_is_kept() {
    let Late { holder, reply, operator, network, .. } = late().await;
    network.next(Call::TakeOver, Fate::ArriveLate(seconds(2)));
    let wake = async {
        sleep(seconds(1)).await;
        holder.probe.let_go();
        reply.await.unwrap()
    };
    let id = id("k");
    let (settled, _) = tokio::join!(operator.idem.settle_step_not_done(&id, "fax"), wake);
    assert_eq!(refusal(settled), "Running");
    assert_eq!(refusal(operator.idem.settle_step_not_done(&id, "fax").await), "HasResult");
    assert_eq!(operator.send("k", "a,fax,b").await.json()[2], format!("fax {SECRET}"));
    assert_eq!(holder.take_effects().matches("fax").count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_holder_that_renews_in_time_keeps_its_key() {
    for forgets in [false, true] {
        let Late { holders_network, operator, network, .. } = late().await;
        network.next(Call::TakeOver, Fate::ArriveLate(seconds(5)));
        holders_network.all(Fate::Pass);
        match forgets {
            false => {
                let settled = operator.idem.settle_response(&id("k"), Response::new("")).await;
                assert_eq!(refusal(settled), "Running");
            }
            true => {
                assert!(matches!(
                    operator.idem.forget(&id("k")).await,
                    Err(idem_runtime::OperatorError::Running)
                ));
            }
        }
        operator.send("k", "").await.assert_error(409, "in_progress");
        assert_eq!(operator.look("k").await.steps.len(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_settlement_that_breaks_off_at_any_call_loses_no_step() {
    let fates = [Fate::Fail, Fate::LoseReply, Fate::Repeat, Fate::FailThenArrive(seconds(1))];
    for (fate, settles_the_response) in fates.into_iter().flat_map(|f| [(f, false), (f, true)]) {
        for place in 1.. {
            let network = Faulty::new(MemoryStore::new());
            let office = Office::on(network.clone());
            office.send("k", "a,b,fax-fails").await;
            let settle = async || match settles_the_response {
                false => office.idem.settle_step(&id("k"), "fax", "by post").await,
                true => office.idem.settle_response(&id("k"), Response::new("by post")).await,
            };
            let mut calls = 0;
            network.take_calls();
            network.decide(move |_| {
                calls += 1;
                if calls == place { fate } else { Fate::Pass }
            });
            let first = settle().await;
            sleep(seconds(11)).await;
            let was_reached = network.take_calls().len() >= place;
            network.all(Fate::Pass);

            let what = format!("{fate:?} at call {place} gave {first:?}");
            if let Some(step) = office.look("k").await.steps.first() {
                assert_eq!(step.name, "a", "{what}");
            }
            let second = settle().await;
            // Only a step's settlement can be corrected.
            let may_succeed = first.is_err() || !settles_the_response;
            assert!(may_succeed && second.is_ok() || refusal(second) == "HasResult", "{what}");
            assert!(office.send("k", "a,b,fax").await.text().contains("by post"), "{what}");
            assert_eq!(office.take_effects().replace(" run", ""), "run a b fax", "{what}");
            if !was_reached {
                assert!(place > 3);
                break;
            }
        }
    }
}
