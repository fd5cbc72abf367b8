//! Asks the store for a key, and turns a claim that wins into a lease.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, sleep, sleep_until},
};

use super::{
    Engine,
    abandoned::InFlight,
    attempt::Attempt,
    decide::{End, Reading, Verdict, judge},
    lease::Lease,
    settlement::Settlement,
    telemetry,
};
use crate::{
    model::{Error, RunState, StorageKey, earlier, record::RecordData},
    store::{Claimed, Record, RecordState, Store},
};

/// How often one attempt asks a store whose record keeps changing under it.
const ROUNDS: u32 = 5;
const PAUSE_WHEN_CONTENDED: Duration = Duration::from_millis(2);
/// While the store is in trouble, live holders cannot renew and abandoned claims cannot be undone.
/// They get this long after it before an ended lease is taken for a crash.
const GRACE_AFTER_TROUBLE: Duration = Duration::from_secs(1);

pub(super) enum Admission {
    Run(Lease),
    Replay(Box<RecordData>),
    /// No run holds the record. Taking it over can be slow, so the caller must not give up on it
    /// when its client does: each retry would start again.
    Vacant(Record),
}

/// An admission or a refusal, with the record that gave it if there was one.
pub(super) struct Answer {
    pub(super) admission: Result<Admission, Error>,
    pub(super) reading: Option<Reading>,
}

impl Engine {
    /// Takes a key over only if it is given the record that was found `vacant`.
    pub(super) async fn claim(self: &Arc<Self>, asked: &Attempt, vacant: Option<Record>) -> Answer {
        let mut reading = None;
        let admission = self.claim_noting(asked, vacant, &mut reading).await;
        Answer { admission, reading }
    }

    async fn claim_noting(
        self: &Arc<Self>,
        asked: &Attempt,
        mut vacant: Option<Record>,
        decisive: &mut Option<Reading>,
    ) -> Result<Admission, Error> {
        self.abandoned.check_room().map_err(Error::StoreUnavailable)?;
        let (may_take_over, mut permit) = (vacant.is_some(), None);
        let (mut fresh, mut takeover) = (Box::new(asked.clone()), None::<Box<Attempt>>);
        let mut round = 0;
        let winner = loop {
            round += 1;
            let claimed = match vacant.take() {
                Some(record) => Claimed::Taken(record),
                None => self.send_claim(&fresh).await?,
            };
            let record = match claimed {
                Claimed::Won => break fresh,
                Claimed::Taken(record) if record.owner == fresh.owner => break fresh,
                Claimed::Taken(record) => Some(record),
                Claimed::Contended => None,
            };
            if let Some(record) = record {
                // A takeover that was sent twice wins, and then answers `false`.
                if let Some(won) = takeover.take_if(|takeover| takeover.owner == record.owner) {
                    break won;
                }
                if record.state == RecordState::LeaseEnded && !may_take_over {
                    return Ok(Admission::Vacant(record));
                }
                if round == 1 && self.needs_second_look(asked, &record).await? {
                    fresh.began = Instant::now();
                    continue;
                }
                let read = self.store.read(&asked.key, &record).await;
                let reading = decisive.insert(read.map_err(Error::StoreUnavailable)?);
                let verdict = judge(&asked.data.stamp, asked.policy.on_failure, reading);
                if reading.state() == RunState::InDoubt {
                    telemetry::step_in_doubt(&asked.key, reading.data.failed_step.as_ref());
                }
                if let Verdict::Replay = verdict? {
                    return Ok(Admission::Replay(Box::new(reading.data.clone())));
                }
                // The last round only looks, in case a takeover that seemed to fail had won.
                if let Some(found) = decisive.take().filter(|_| round < ROUNDS) {
                    permit = self.permit(permit)?;
                    let attempt = Box::new(asked.after(found.data));
                    if Box::pin(self.send_takeover(&attempt, &record)).await? {
                        break attempt;
                    }
                    takeover = Some(attempt);
                }
            }
            if round >= ROUNDS {
                return Err(Error::InProgress);
            }
            Box::pin(sleep(PAUSE_WHEN_CONTENDED * round)).await;
            fresh.began = Instant::now();
        };
        self.begin(*winner, permit).await.map(Admission::Run)
    }

    /// Takes over the very record that the resumer has read. It never claims a key that is free: an
    /// operator may have deleted the record since.
    pub(super) async fn take_up(
        self: &Arc<Self>,
        mut attempt: Attempt,
        record: &Record,
    ) -> Result<Lease, Error> {
        self.abandoned.check_room().map_err(Error::StoreUnavailable)?;
        self.needs_second_look(&attempt, record).await?;
        let permit = self.permit(None)?;
        attempt.began = Instant::now();
        // One that was sent twice wins and answers `false`, so a renewal tells whether it won.
        if !self.send_takeover(&attempt, record).await? {
            match attempt.holding().renew(&self.store).await {
                Ok(true) => {}
                Ok(false) => return Err(Error::InProgress),
                Err(error) => {
                    self.undo(attempt, async { Some(true) });
                    return Err(Error::StoreUnavailable(error));
                }
            }
        }
        self.begin(attempt, permit).await
    }

    fn send_claim<'a>(
        self: &'a Arc<Self>,
        attempt: &'a Attempt,
    ) -> impl Future<Output = Result<Claimed, Error>> {
        InFlight::start(self, attempt, |store, claim| async move { store.claim(&claim).await })
            .finish("claim")
    }

    async fn send_takeover(
        self: &Arc<Self>,
        attempt: &Attempt,
        from: &Record,
    ) -> Result<bool, Error> {
        let previous = from.owner;
        InFlight::start(self, attempt, |store, claim| async move {
            store.take_over(&claim, previous).await
        })
        .finish("take_over")
        .await
    }

    /// Whether a record in progress may only be what the store's trouble left behind. If so, this
    /// undoes it or waits for its holder to.
    async fn needs_second_look(&self, attempt: &Attempt, record: &Record) -> Result<bool, Error> {
        if record.state == RecordState::Completed {
            return Ok(false);
        }
        if let Some(abandoned) = self.abandoned.find(record.owner) {
            let settlement = Settlement::restoring(&abandoned, &self.store);
            let undone = Box::pin(settlement.write(&abandoned, || false, &self.store)).await;
            return undone.map(|_| true).map_err(Error::StoreUnavailable);
        }
        let has_holder = || {
            self.store.encryption.read_head(&record.data).is_ok_and(|head| head.data.is_cut_off())
        };
        if record.state == RecordState::Leased || !has_holder() {
            return Ok(false);
        }
        if attempt.began.elapsed() > attempt.policy.lease / 2 {
            self.store.note_trouble();
        }
        let grace_ends = self.store.last_trouble().map(|trouble| trouble + GRACE_AFTER_TROUBLE);
        let Some(grace_ends) = grace_ends.filter(|end| *end > Instant::now()) else {
            return Ok(false);
        };
        Box::pin(sleep_until(grace_ends)).await;
        Ok(true)
    }

    /// Makes the lease, unless the run must not start after all.
    async fn begin(
        self: &Arc<Self>,
        attempt: Attempt,
        permit: Option<OwnedSemaphorePermit>,
    ) -> Result<Lease, Error> {
        let mut lease = Lease::new(self, attempt);
        match self.permit(permit) {
            Ok(permit) => lease.hold(permit),
            Err(overloaded) => {
                lease.give_up(End::NeverRan).await;
                return Err(overloaded);
            }
        }
        if let Err(refusal) = lease.confirm().await {
            // A store that has just failed gets no second timeout.
            self.undo(lease.into_attempt(), async { Some(true) });
            return Err(refusal);
        }
        Ok(lease)
    }

    fn permit(
        &self,
        held: Option<OwnedSemaphorePermit>,
    ) -> Result<Option<OwnedSemaphorePermit>, Error> {
        match (&self.run_permits, held) {
            _ if self.is_shutting_down.load(Relaxed) => Err(Error::Overloaded),
            (Some(permits), None) => {
                Arc::clone(permits).try_acquire_owned().map(Some).or(Err(Error::Overloaded))
            }
            (_, held) => Ok(held),
        }
    }

    /// Whether a request has a record under this key, which only earlier releases claimed.
    pub(crate) async fn has_record(&self, key: &StorageKey) -> Result<bool, Error> {
        let record = self.store.get(key).await.map_err(Error::StoreUnavailable)?;
        Ok(record.is_some_and(|record| !earlier::is_entry(&record.data)))
    }
}
