//! Records what an operator has found out: whether a step happened, or how a request ended.
//!
//! A record in progress is taken over as a retry would take it, so its last holder is fenced out
//! and nothing is lost if this process dies half way. A spent one is amended in one call.

use std::time::Duration;

use bytes::Bytes;

use super::remove::LEASE;
use crate::{
    engine::{Engine, Policy, attempt::Attempt, decide::is_no, steps::loading},
    model::{
        Error, OperatorError, RunState, SpentCause, StorageKey, StoreError,
        record::{Draft, RecordData, Stamp, is_forever},
        resumption::Resumption,
        steps::{EntryHead, Event, History, StepName},
    },
    store::{Query, Record},
};

/// A record that has neither a run nor a result, and the attempt that will replace it.
struct Case {
    record: Record,
    attempt: Attempt,
}

impl Engine {
    /// `result` is the step's JSON, or `None` if it did not happen.
    pub(crate) async fn settle_step(
        &self,
        key: &StorageKey,
        policy: Policy,
        step: &str,
        result: Option<Bytes>,
    ) -> Result<(), OperatorError> {
        let (store, Case { record, mut attempt }) =
            (&self.store, self.open_case(key, policy).await?);
        if !attempt.data.has_effects {
            return Err(OperatorError::NoSuchStep);
        }
        // Before the takeover too, so that a mistaken call disturbs nothing.
        let before = loading::read(store, key, record.owner, &attempt.data).await?;
        let Some(before) = before else { return self.overtaken(key, policy).await };
        unsettled_step(&before.history, step, result.is_some())?;
        let (earlier, was_told_no) =
            (attempt.data.resumption, attempt.data.status.is_some_and(is_no));
        if !was_told_no {
            // If this breaks off after the step is settled, the resumer must still come to it.
            attempt.data.resumption = earlier.map(|earlier| earlier.due_in(Duration::ZERO));
        }
        // A takeover that was sent twice wins and answers `false`, so the next call tells whether it won.
        store.take_over(&attempt.claim(&store.encryption), record.owner).await?;
        let mut steps = match loading::to_resume(store, &attempt).await {
            Ok(steps) => steps,
            Err(Error::InProgress) => return self.overtaken(key, policy).await,
            Err(Error::StoreUnavailable(error)) => return Err(error.into()),
            Err(other) => return Err(StoreError::new(other).into()),
        };

        let found = unsettled_step(&steps.history, step, result.is_some());
        if let Ok(name) = &found {
            let (event, mut events) = (result.map_or(Event::NotDone, Event::Settled), Vec::new());
            event.write(name, &mut events);
            steps.history.add(name.clone(), event);
            let leaves_doubt = steps.history.step_in_doubt().is_some();
            let head =
                EntryHead { birth: attempt.data.stamp.birth.0, place: steps.places, leaves_doubt };
            let entry = store.encryption.write_entry(key, head, &events);
            if !store.append_step(key, attempt.owner, steps.places, entry).await? {
                return self.overtaken(key, policy).await;
            }
        }
        let failed_step = steps.history.step_in_doubt().cloned();
        let resumption = earlier.map(|resumption| match failed_step {
            Some(_) => resumption,
            None if was_told_no => Resumption { next: None, ..resumption },
            None => resumption.revive(),
        });
        let left = RecordData {
            resumption,
            state: if failed_step.is_some() { RunState::InDoubt } else { RunState::Unfinished },
            cause: attempt
                .found
                .as_ref()
                .and_then(|found| found.cause)
                .or(Some(SpentCause::Crashed)),
            failed_step,
            old_journal: None,
            ..attempt.data.clone()
        };
        store.replace(&attempt.leaving(&left, &store.encryption), attempt.owner).await?;
        found.map(drop)
    }

    /// `draft` is given the record's stamp, and its status if it has had one.
    pub(crate) async fn settle_result(
        &self,
        key: &StorageKey,
        policy: Policy,
        draft: impl FnOnce(&Stamp, Option<u16>) -> Result<Draft, OperatorError>,
    ) -> Result<(), OperatorError> {
        let (store, Case { record, attempt }) = (&self.store, self.open_case(key, policy).await?);
        let RecordData { stamp, status, .. } = &attempt.data;
        let data = store.encryption.write_record(key, None, draft(stamp, *status)?.finish());
        if attempt.found.as_ref().is_some_and(|found| found.state == RunState::Spent) {
            if store.amend(key, record.owner, attempt.owner, data, stamp.ttl).await? {
                return Ok(());
            }
            return self.overtaken(key, policy).await;
        }
        store.take_over(&attempt.claim(&store.encryption), record.owner).await?;
        match store.complete(key, attempt.owner, data, stamp.ttl).await? {
            true => Ok(()),
            false => self.overtaken(key, policy).await,
        }
    }

    /// Someone else has had the record since it was read. The error tells what they made of it.
    async fn overtaken(&self, key: &StorageKey, policy: Policy) -> Result<(), OperatorError> {
        self.open_case(key, policy).await.and(Err(OperatorError::Running))
    }

    async fn open_case(&self, key: &StorageKey, policy: Policy) -> Result<Case, OperatorError> {
        let record = self.get_own(key).await?.ok_or(OperatorError::NotFound)?;
        let reading = self.store.read(key, &record).await?;
        match reading.state() {
            RunState::Running => return Err(OperatorError::Running),
            RunState::Completed => return Err(OperatorError::HasResult),
            _ => {}
        }
        // Its endpoint may have a longer `ttl` than this handle knows of.
        let left = match self.find(Query::of(key)).await {
            Err(error) if error.is_unsupported() => None,
            found => found?.map(|listed| listed.expires_in),
        };
        let found = reading.data;
        let ttl = policy.ttl.max(left.filter(|left| !is_forever(*left)).unwrap_or(found.stamp.ttl));
        // If this process dies, the record is as after a crash: its steps tell its state.
        let stamp = Stamp { ttl, ..found.stamp.clone() };
        let state =
            if found.state == RunState::InDoubt { RunState::Unfinished } else { found.state };
        let data = RecordData { state, cause: None, stamp, ..found.clone() };
        let attempt = Attempt::writing(key.clone(), data, Policy { ttl, lease: LEASE, ..policy });
        Ok(Case { record, attempt: Attempt { found: Some(found.into()), ..attempt } })
    }
}

/// Names of different kinds can read alike, such as `7` and `"7"`. The first that waits is meant.
fn unsettled_step(
    history: &History,
    text: &str,
    did_happen: bool,
) -> Result<StepName, OperatorError> {
    let mut steps = Vec::from_iter(history.in_order().filter(|(name, _)| name.text() == text));
    steps.sort_by_key(|(_, event)| (!event.leaves_doubt(), !matches!(event, Event::Settled(_))));
    match steps.first().ok_or(OperatorError::NoSuchStep)? {
        (_, Event::Unstorable(_)) if !did_happen => Err(OperatorError::Invalid {
            reason: "the step did happen, and only its result could not be stored: give it one",
        }),
        (name, Event::Begun | Event::Unstorable(_) | Event::Settled(_)) => Ok((*name).clone()),
        _ => Err(OperatorError::HasResult),
    }
}
