//! A resume goes the way that the first run went, at every door. Time is paused.

use std::{
    collections::HashSet,
    sync::{Mutex, OnceLock},
};

use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, join_all},
    stream::{self, FuturesUnordered},
};
use idem_runtime::{MemoryStore, Operation, RunState, StepState};
use idem_tests::{
    logs::Logs,
    seconds,
    stores::{Call, Fate, Faulty},
};
use tokio::time::{Instant, sleep, timeout};

use crate::till::{Outcome, Till, done, has_line, tills, tills_on};

#[tokio::test(start_paused = true)]
async fn an_undo_after_an_unrecorded_failure_does_not_start_and_the_log_has_the_fix() {
    async fn buy(till: Till, op: Operation) -> Outcome {
        till.step(&op, "charge").await?;
        if till.step(&op, "ship").await.is_err() {
            till.step(&op, "refund").await?;
            return Err(502);
        }
        done()
    }
    for till in tills() {
        let logs = Logs::capture();
        till.take_down("ship");
        assert_eq!(till.send(buy).await, "interrupted");
        assert!(has_line(&logs, &["ERROR", r#""refund""#, r#""ship""#, "op.try_step"]));
        assert_eq!(till.state().await, Some(RunState::Unfinished));
        till.take_down("");
        assert_eq!(till.send(buy).await, "done");
        assert_eq!(till.effects(), "charge ship");
    }
}

#[tokio::test(start_paused = true)]
async fn an_undo_after_a_recorded_failure_stands() {
    async fn buy(till: Till, op: Operation) -> Outcome {
        till.step(&op, "charge").await?;
        if let Err(failure) = till.try_step(&op, "ship").await {
            till.step(&op, "refund").await?;
            return Err(failure.to_string().parse().unwrap());
        }
        done()
    }
    for till in tills() {
        till.take_down("ship");
        assert_eq!(till.send(buy).await, "502");
        assert_eq!(till.record().await.steps[1].state, StepState::Failed);
        till.take_down("");
        assert_eq!(till.send(buy).await, "502");
        assert_eq!(till.effects(), "charge refund");
    }
}

#[tokio::test(start_paused = true)]
async fn a_fallback_charges_one_bank_however_it_is_written() {
    async fn unrecorded(till: Till, op: Operation) -> Outcome {
        let bank = match till.step(&op, "a").await {
            Ok(bank) => bank,
            Err(_) => till.step(&op, "b").await?,
        };
        till.step(&op, "mail").await.and(Ok(bank))
    }
    async fn recorded(till: Till, op: Operation) -> Outcome {
        let bank = match till.try_step(&op, "a").await {
            Ok(bank) => bank,
            Err(_) => till.step(&op, "b").await?,
        };
        till.step(&op, "mail").await.and(Ok(bank))
    }
    for till in tills() {
        let other = till.with_key("other");
        till.take_down("a mail");
        assert_eq!(till.send(unrecorded).await, "interrupted");
        assert_eq!(other.send(recorded).await, "502");
        till.take_down("");
        assert_eq!(other.send(recorded).await, "b");
        assert_eq!(till.effects(), "b mail");
        assert_eq!(till.send(unrecorded).await, "a");
        assert_eq!(till.effects(), "b mail a mail");
    }
}

#[tokio::test(start_paused = true)]
async fn every_run_gets_the_same_text_of_a_failure_cut_at_a_character() {
    for till in tills() {
        let fail = |text: String, ending: Outcome| {
            till.send(move |_, op| {
                let (text, ending) = (text.clone(), ending.clone());
                async move {
                    let failure = op.try_step("a", async |_| Err::<(), _>(text)).await;
                    assert_eq!(failure.unwrap_err().to_string(), "€".repeat(4096 / 3));
                    ending
                }
            })
        };
        assert_eq!(fail("€".repeat(5000), Err(502)).await, "502");
        assert_eq!(fail("another".into(), done()).await, "done");
    }
}

#[tokio::test(start_paused = true)]
async fn a_recorded_failure_is_no_result_for_a_deploy_that_takes_a_plain_step() {
    for till in tills() {
        till.take_down("a");
        assert_eq!(
            till.send(async |till, op| till.try_step(&op, "a").await.or(Err(502))).await,
            "502"
        );
        till.take_down("");
        assert_eq!(till.run("a", 200).await, "interrupted");
        assert_eq!(till.effects(), "");
    }
}

#[tokio::test(start_paused = true)]
async fn of_two_quotes_the_first_runs_winner_is_booked() {
    async fn joined(till: Till, op: Operation) -> Outcome {
        let first = OnceLock::new();
        let quote = |name| {
            let (till, op, first) = (&till, &op, &first);
            async move { till.step(op, name).await.map(|quote| _ = first.set(quote)) }
        };
        tokio::try_join!(quote("a"), quote("b"))?;
        till.step(&op, &format!("book-{}", first.get().unwrap())).await?;
        till.step(&op, "mail").await
    }
    async fn streamed(till: Till, op: Operation) -> Outcome {
        let mut quotes = FuturesUnordered::from_iter([till.step(&op, "a"), till.step(&op, "b")]);
        let first = quotes.next().await.unwrap()?;
        till.step(&op, &format!("book-{first}")).await?;
        till.step(&op, "mail").await
    }
    for (is_joined, effects) in [(true, "b a book-b mail"), (false, "b book-b mail")] {
        for till in tills() {
            let buy = async || match is_joined {
                true => till.send(joined).await,
                false => till.send(streamed).await,
            };
            till.slow_down("a", 2);
            till.slow_down("b", 1);
            till.take_down("mail");
            assert_eq!(buy().await, "502");
            till.take_down("");
            assert_eq!(buy().await, "mail");
            assert_eq!(till.effects(), effects);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_race_goes_inside_one_step() {
    async fn outside(till: Till, op: Operation) -> Outcome {
        let first = tokio::select! {
            quote = till.step(&op, "a") => quote?,
            quote = till.step(&op, "b") => quote?,
        };
        till.step(&op, &format!("book-{first}")).await
    }
    async fn inside(till: Till, op: Operation) -> Outcome {
        let race = op.step("quote", async |_| {
            tokio::select! {
                quote = till.call("a", op.downstream_key("a")) => quote,
                quote = till.call("b", op.downstream_key("b")) => quote,
            }
        });
        let first = race.await?;
        till.step(&op, &format!("book-{first}")).await?;
        till.step(&op, "mail").await
    }
    for till in tills() {
        till.slow_down("a", 2);
        till.slow_down("b", 1);
        assert_eq!(till.with_key("other").send(outside).await, "interrupted");
        till.take_down("mail");
        assert_eq!(till.send(inside).await, "502");
        till.take_down("");
        till.slow_down("b", 3);
        assert_eq!(till.send(inside).await, "mail");
        assert_eq!(till.effects(), "b b book-b mail");
    }
}

#[tokio::test(start_paused = true)]
async fn a_timeout_goes_inside_one_step() {
    async fn outside(till: Till, op: Operation) -> Outcome {
        let is_late = timeout(seconds(2), till.step(&op, "score")).await.is_err();
        till.step(&op, if is_late { "review" } else { "approve" }).await
    }
    async fn inside(till: Till, op: Operation) -> Outcome {
        let score = op.step("score", async |step| {
            timeout(seconds(2), till.call("score", step.key())).await.ok().transpose()
        });
        let is_late = score.await?.is_none();
        till.step(&op, if is_late { "review" } else { "approve" }).await?;
        till.step(&op, "mail").await
    }
    for till in tills() {
        till.slow_down("score", 3);
        till.take_down("mail");
        assert_eq!(till.with_key("other").send(outside).await, "interrupted");
        assert_eq!(till.send(inside).await, "502");
        till.slow_down("score", 1);
        till.take_down("");
        assert_eq!(till.send(inside).await, "mail");
        assert_eq!(till.effects(), "review mail");
    }
}

#[tokio::test(start_paused = true)]
async fn a_step_that_is_recorded_answers_for_the_steps_within_it() {
    async fn buy(till: Till, op: Operation) -> Outcome {
        let within = op.try_step("ship", async |_| {
            till.step(&op, "label").await?;
            till.step(&op, "parcel").await
        });
        within.await.unwrap_err();
        till.step(&op, "refund").await.and(Err(409))
    }
    for till in tills() {
        let logs = Logs::capture();
        till.take_down("parcel refund");
        assert_eq!(till.send(buy).await, "502");
        till.take_down("");
        assert_eq!(till.send(buy).await, "409");
        assert_eq!(till.effects(), "label refund");
        let state = if till.is_http() { RunState::Failed } else { RunState::Unfinished };
        assert_eq!(till.state().await, Some(state));
        assert!(!has_line(&logs, &["without coming to a recorded step"]));
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_loop_keeps_one_name_and_stops_at_its_success() {
    async fn patient(till: Till, op: Operation) -> Outcome {
        while till.step(&op, "charge").await.is_err() {
            till.take_down("");
        }
        till.step(&op, "ship").await
    }
    for till in tills() {
        till.take_down("charge");
        assert_eq!(till.send(patient).await, "ship");
        assert_eq!(till.with_key("again").run("pay pay", 200).await, "not_configured");
        assert_eq!(till.effects(), "charge ship pay");

        till.take_down("first");
        let numbered = async |till: Till, op| {
            till.step(&op, "first").await.unwrap_err();
            till.step(&op, "second").await
        };
        assert_eq!(till.with_key("numbered").send(numbered).await, "interrupted");
        assert_eq!(till.effects(), "charge ship pay");
    }
}

#[tokio::test(start_paused = true)]
async fn steps_under_way_finish_before_a_run_that_strays_ends() {
    async fn buy(till: Till, op: Operation) -> Outcome {
        let fallback = async {
            if till.step(&op, "a").await.is_err() {
                // Being dropped does not make it a step that may be tried again.
                while timeout(seconds(1), till.step(&op, "b")).await.is_err() {}
            }
        };
        tokio::join!(till.step_at_most_once(&op, "fax"), fallback).0
    }
    for till in tills() {
        till.take_down("a");
        till.slow_down("fax", 10);
        assert_eq!(till.send(buy).await, "interrupted");
        assert_eq!((till.state().await, &*till.effects()), (Some(RunState::Unfinished), "fax"));
        till.take_down("");
        assert_eq!(till.send(buy).await, "fax");
        assert_eq!(till.effects(), "fax a");
    }
}

/// Books with whichever of the two came back first.
async fn book_first(till: &Till, op: &Operation, quotes: [BoxFuture<'_, Outcome>; 2]) -> Outcome {
    let came = FuturesUnordered::from_iter(quotes).collect::<Vec<_>>().await;
    till.step(op, &format!("book-{}", came[0].clone()?)).await?;
    till.step(op, "mail").await
}

#[tokio::test(start_paused = true)]
async fn a_step_that_was_dropped_in_its_write_and_overtaken_decides_nothing() {
    async fn buy(till: Till, op: Operation) -> Outcome {
        let impatient = async {
            loop {
                match timeout(seconds(1), till.step(&op, "a")).await {
                    Ok(quote) => break quote,
                    Err(_) => sleep(seconds(10)).await,
                }
            }
        };
        book_first(&till, &op, [impatient.boxed(), till.step(&op, "b").boxed()]).await
    }
    let slow_at_first = || {
        let network = Faulty::new(MemoryStore::new());
        network.next(Call::AppendStep, Fate::AnswerLate(seconds(2)));
        network
    };
    for till in tills_on(slow_at_first, |builder| builder) {
        till.slow_down("b", 3);
        till.take_down("mail");
        assert_eq!(till.send(buy).await, "interrupted");
        till.take_down("");
        assert_eq!(till.send(buy).await, "mail");
        assert_eq!(till.effects(), "a b book-a mail");
    }
}

#[tokio::test(start_paused = true)]
async fn a_settled_step_keeps_its_place_while_the_store_is_slow() {
    async fn buy(till: Till, op: Operation) -> Outcome {
        let (a, b) = (till.step_at_most_once(&op, "a"), till.step(&op, "b"));
        book_first(&till, &op, [b.boxed(), a.boxed()]).await
    }
    let slow = || {
        let network = Faulty::new(MemoryStore::new());
        let late = Fate::AnswerLate(seconds(1));
        network.decide(move |call| if call == Call::AppendStep { late } else { Fate::Pass });
        network
    };
    for till in tills_on(slow, |builder| builder) {
        till.take_down("a b mail");
        assert_eq!(till.send(buy).await, "502");
        till.idem.settle_step(&till.id(), "a", "a").await.unwrap();
        till.take_down("mail");
        assert_eq!(till.send(buy).await, "502");
        till.take_down("");
        assert_eq!(till.send(buy).await, "mail");
        assert_eq!(till.effects(), "b book-a mail");
    }
}

#[tokio::test(start_paused = true)]
async fn a_step_that_is_not_polled_holds_up_nothing() {
    async fn backwards(till: Till, op: Operation) -> Outcome {
        let (a, b) = (till.step(&op, "a"), till.step(&op, "b"));
        Ok(b.await? + &a.await?)
    }
    for till in tills() {
        till.run("a b", 502).await;
        let began = Instant::now();
        assert_eq!(till.send(backwards).await, "ba");
        assert_eq!(began.elapsed(), seconds(0));
    }
}

#[tokio::test(start_paused = true)]
async fn recorded_steps_come_back_in_the_order_in_which_they_finished() {
    async fn gather(till: Till, op: Operation) -> Outcome {
        let (order, till, op) = (&Mutex::new(Vec::new()), &till, &op);
        let step = |number: u64| async move {
            let work = |_| async move {
                sleep(seconds(number * 7 % 50)).await;
                Ok::<_, u16>(())
            };
            op.step(number, work).await.unwrap();
            order.lock().unwrap().push(number * 7 % 50);
        };
        join_all((0..50).map(step)).await;
        assert_eq!(*order.lock().unwrap(), Vec::from_iter(0..50));
        till.step(op, "mail").await
    }
    for till in tills() {
        till.take_down("mail");
        assert_eq!(till.send(gather).await, "502");
        till.take_down("");
        assert_eq!(till.send(gather).await, "mail");
    }
}

/// Each run has the set in an order of its own.
fn people(count: usize) -> HashSet<String> {
    (0..count).map(|person| format!("p{person}")).collect()
}

fn outcome_of(sent: &[Outcome]) -> Outcome {
    if sent.iter().all(Result::is_ok) { done() } else { Err(502) }
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_names_its_steps_by_item_reaches_everyone_once() {
    async fn joined(till: Till, op: Operation, count: usize) -> Outcome {
        outcome_of(&join_all(people(count).iter().map(|person| till.step(&op, person))).await)
    }
    /// No more than four at a time.
    async fn limited(till: Till, op: Operation, count: usize) -> Outcome {
        let (turns, till, op) = (&tokio::sync::Semaphore::new(4), &till, &op);
        let mail = |person: String| async move {
            op.step(&person, async |step| {
                let _turn = turns.acquire().await;
                till.call(&person, step.key()).await
            })
            .await
        };
        outcome_of(&join_all(people(count).into_iter().map(mail)).await)
    }
    for (count, is_limited) in [(20, false), (200, false), (200, true)] {
        for till in tills() {
            let batch = async || match is_limited {
                true => till.send(move |till, op| limited(till, op, count)).await,
                false => till.send(move |till, op| joined(till, op, count)).await,
            };
            till.take_down("p0 p3 p4 p11 p12 p19");
            assert_eq!(batch().await, "502");
            assert_eq!(till.effects().split(' ').count(), count - 6);
            till.take_down("");
            assert_eq!(batch().await, "done");
            assert_eq!(till.effects().split(' ').count(), count);
            assert_eq!(
                HashSet::from_iter(till.effects().split(' ').map(Into::into)),
                people(count)
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_buffered_batch_stops_at_a_failure_and_its_retry_goes_on() {
    async fn buffered(till: Till, op: Operation) -> Outcome {
        let people = people(20);
        let steps = Vec::from_iter(people.iter().map(|person| till.step(&op, person)));
        outcome_of(&stream::iter(steps).buffer_unordered(4).collect::<Vec<_>>().await)
    }
    for till in tills() {
        till.take_down(&Vec::from_iter(people(10)).join(" "));
        assert_eq!(till.send(buffered).await, "interrupted");
        till.take_down("");
        assert_eq!(till.send(buffered).await, "done");
        assert_eq!(till.effects().split(' ').count(), 20);
    }
}

#[tokio::test(start_paused = true)]
async fn a_list_that_holds_an_item_twice_is_named_by_position_as_the_error_says() {
    async fn ship(till: Till, op: Operation, is_by_position: bool) -> Outcome {
        for (line, item) in [7, 7, 8].into_iter().enumerate() {
            let (name, item) = (if is_by_position { line } else { item }, item.to_string());
            op.step(("ship", name), |step| till.call(&item, step.key())).await?;
        }
        done()
    }
    for till in tills() {
        let logs = Logs::capture();
        assert_eq!(till.send(|till, op| ship(till, op, true)).await, "done");
        assert_eq!(till.effects(), "7 7 8");
        let by_item = till.with_key("other").send(|till, op| ship(till, op, false)).await;
        assert_eq!(by_item, "not_configured");
        assert!(has_line(&logs, &["ERROR", r#"("ship", index)"#]));
    }
}

#[tokio::test(start_paused = true)]
async fn a_resume_that_ends_without_a_recorded_step_logs_its_name() {
    for till in tills() {
        let (logs, missed) = (Logs::capture(), "without coming to a recorded step");
        till.run("order charge", 502).await;
        till.run("order charge", 502).await;
        assert!(!has_line(&logs, &[missed]));
        assert_eq!(till.run("order pay", 200).await, "done");
        assert!(has_line(&logs, &["WARN", missed, r#"step="charge""#]));
        assert_eq!(logs.text().matches(missed).count(), 1);
    }
}
