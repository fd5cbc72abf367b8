//! Finishes operations whose clients have gone.
//!
//! A resume is a retry that idem sends itself. The resumer asks the store what is due, reads each
//! record, and sends a [`Ticket`] for it through the service's own router or job. The door that the
//! ticket reaches takes the record over, so nothing is written for one that gets lost on the way.

mod company;
mod miswiring;
mod ticket;

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::BoxFuture;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout, timeout_at},
};
use tracing::Instrument;

pub(crate) use self::ticket::{Courier, Fate, Summons, Ticket};
use self::{company::Company, miswiring::Miswiring};
use super::{
    Engine,
    decide::{Duty, duty},
    telemetry,
};
use crate::{
    model::{
        RunState, SpentCause, StorageKey, StoreError,
        record::RecordData,
        resumption::{Queue, Resumption},
    },
    support::task::jittered,
};

/// The shortest pause between two questions to a store that has nothing due.
const IDLE_PAUSE: Duration = Duration::from_secs(1);
/// How long a question waits for more runs to end. Runs that start together share the store's batches.
const GATHERING: Duration = Duration::from_millis(25);
/// Between two questions while clients' runs are under way, so that a backlog leaves them the store.
const PAUSE_FOR_CLIENTS: Duration = Duration::from_millis(25);
/// How long a record that was fetched stays out of every other instance's sight.
const HOLD: Duration = Duration::from_secs(8);
/// For the service's own code outside a run: the way to a door, and the hook.
const PATIENCE: Duration = Duration::from_mins(1);

/// Tells the service of an operation that waits for a person.
pub(crate) type Hook =
    Box<dyn Fn(StorageKey) -> BoxFuture<'static, Result<(), StoreError>> + Send + Sync>;

/// What a service has set.
pub(crate) struct Plan {
    pub(crate) queue: Queue,
    pub(crate) allowance: Duration,
    pub(crate) concurrency: usize,
    pub(crate) couriers: Vec<Courier>,
    pub(crate) hook: Option<Hook>,
}

pub(crate) struct Resumer {
    engine: Arc<Engine>,
    plan: Plan,
    company: Company,
    miswiring: Miswiring,
}

impl Engine {
    pub(crate) fn cannot_resume(&self) -> bool {
        self.cannot_resume.load(Relaxed)
    }
}

impl Resumer {
    pub(crate) fn new(engine: Arc<Engine>, plan: Plan) -> Arc<Self> {
        Arc::new(Self {
            engine,
            plan,
            company: Company::default(),
            miswiring: Miswiring::default(),
        })
    }

    /// Until the instance shuts down.
    pub(crate) async fn run(self: Arc<Self>) {
        let Self { engine, plan, .. } = &*self;
        engine.keep_census_going();
        // Half of `max_in_flight` stays free for requests that a client waits on.
        let most = engine.limits.max_in_flight.map_or(usize::MAX, |runs| runs.div_ceil(2));
        let (most, mut was_failing) = (plan.concurrency.min(most).max(1), false);
        let (mut tasks, mut attended) = (JoinSet::new(), HashMap::new());
        while !engine.is_shutting_down.load(Relaxed) {
            let gathered_by = Instant::now() + GATHERING;
            while let Some(task) = match tasks.len() < most {
                true => timeout_at(gathered_by, tasks.join_next_with_id()).await.unwrap_or(None),
                false => tasks.join_next_with_id().await,
            } {
                attended.remove(&task.map_or_else(|panic| panic.id(), |(id, ())| id));
            }
            if engine.activity.len() > tasks.len() {
                sleep(PAUSE_FOR_CLIENTS).await;
            }
            let permits = engine.run_permits.as_ref().map(|permits| permits.available_permits());
            let room = (most - tasks.len()).min(permits.unwrap_or(most));
            let due = match self.take_due(room).await {
                Ok(due) if std::mem::take(&mut was_failing) => {
                    // Live holders could not renew either, and get their moment to.
                    engine.store.note_trouble();
                    due
                }
                Ok(due) => due,
                Err(error) if error.is_unsupported() => {
                    engine.cannot_resume.store(true, Relaxed);
                    return telemetry::cannot_resume(&error);
                }
                Err(error) => {
                    if !std::mem::replace(&mut was_failing, true) {
                        telemetry::cannot_resume(&error);
                    }
                    Vec::new()
                }
            };
            let has_more = room > 0 && due.len() >= room;
            for key in due.into_iter().take(room) {
                if !attended.values().any(|busy| *busy == key) {
                    attended.insert(tasks.spawn(Arc::clone(&self).attend(key.clone())).id(), key);
                }
            }
            self.miswiring.publish();
            if !has_more {
                sleep(jittered(IDLE_PAUSE)).await;
            }
        }
        while tasks.join_next().await.is_some() {}
    }

    /// Attends to what is due now, one by one, and says whether there was any.
    #[cfg(feature = "testing")]
    pub(crate) async fn run_once(self: &Arc<Self>) -> Result<bool, String> {
        let due = self.take_due(self.plan.concurrency).await.map_err(|error| error.to_string())?;
        for key in &due {
            tokio::spawn(Arc::clone(self).attend(key.clone())).await.ok();
        }
        self.engine.drain().await;
        self.miswiring.any().map_or(Ok(!due.is_empty()), Err)
    }

    /// The hold varies, or the instance that cannot run an operation might always be first to it.
    async fn take_due(&self, limit: usize) -> Result<Vec<StorageKey>, StoreError> {
        match limit {
            0 => Ok(Vec::new()),
            _ => self.engine.store.take_due(self.plan.queue.0, limit, jittered(HOLD)).await,
        }
    }

    async fn attend(self: Arc<Self>, key: StorageKey) {
        let span = telemetry::resume_span(&key);
        let attended = async {
            if let Err(error) = self.do_duty(key).await {
                tracing::warn!(%error, "cannot attend to an operation that is due; trying again later");
            }
        };
        attended.instrument(span).await;
    }

    async fn do_duty(&self, key: StorageKey) -> Result<(), StoreError> {
        let store = &self.engine.store;
        let Some(record) = self.engine.get_own(&key).await? else { return Ok(()) };
        if let Err(error) = store.encryption.read_record(&key, &record) {
            self.miswiring.note(&key, format!("this instance cannot read its record: {error}"));
            return Ok(());
        }
        let reading = store.read(&key, &record).await?;
        let Some(resumption) = reading.data.resumption else { return Ok(()) };
        let spent = resumption.revived.unwrap_or(reading.data.stamp.birth).age();
        let Some(duty) = duty(&reading, spent, self.plan.allowance) else { return Ok(()) };
        let summons = Summons { key, record, data: reading.data };
        match duty {
            Duty::Resume => self.company.among_others(self.send(summons, resumption)).await,
            Duty::ResumeAlone => {
                self.company.alone(self.send(summons, resumption)).await.unwrap_or(Ok(()))
            }
            Duty::Park => self.park(summons, resumption).await,
            Duty::Report => self.report(summons, resumption).await,
        }
    }

    async fn send(&self, summons: Summons, resumption: Resumption) -> Result<(), StoreError> {
        let (key, name) = (summons.key.clone(), summons.data.stamp.name.clone());
        let ticket = Ticket::new(summons);
        let mut problem = format!("the resumer has no way to {name}: give it `routes` or `job`");
        for courier in &self.plan.couriers {
            let Some(delivery) = courier(ticket.clone()) else { continue };
            let is_stuck = async {
                sleep(PATIENCE).await;
                if ticket.is_used() {
                    std::future::pending::<()>().await;
                }
            };
            let fate = tokio::select! {
                fate = delivery => fate,
                () = is_stuck => Fate::Ended("nothing answered within a minute".into()),
            };
            match fate {
                Fate::Unreadable(reason) => {
                    tracing::error!(reason, "a saved request no longer reads");
                    let Some(summons) = ticket.take_if(|_| true) else { return Ok(()) };
                    return self.count_failure(summons, resumption).await;
                }
                Fate::Ended(_) if ticket.is_used() => {
                    self.miswiring.clear(&key);
                    return Ok(());
                }
                Fate::Ended(how) => problem = format!("its resume did not reach {name}: {how}"),
            }
        }
        ticket.take_if(|_| true);
        self.miswiring.note(&key, problem);
        Ok(())
    }

    /// For an attempt that failed before any door could take the record.
    async fn count_failure(&self, summons: Summons, earlier: Resumption) -> Result<(), StoreError> {
        let Summons { key, record, data } = summons;
        let (attempts, crashes) = (earlier.attempts.saturating_add(1), data.crashes());
        let resumption = Some(Resumption { attempts, crashes, ..earlier }.backed_off());
        let data = RecordData { resumption, cause: Some(SpentCause::Incompatible), ..data };
        self.engine.rewrite(&key, &record, &data).await.map(drop)
    }

    /// It stays due until it has been reported.
    async fn park(&self, summons: Summons, earlier: Resumption) -> Result<(), StoreError> {
        let Summons { key, record, data } = summons;
        let (crashes, resumption) = (data.crashes(), Some(earlier.due_in(Duration::ZERO)));
        let data = RecordData { state: RunState::Parked, resumption, ..data };
        if self.engine.rewrite(&key, &record, &data).await?.is_some() {
            self.miswiring.clear(&key);
            telemetry::parked(&key, earlier.attempts, crashes);
        }
        Ok(())
    }

    async fn report(&self, summons: Summons, earlier: Resumption) -> Result<(), StoreError> {
        let Summons { key, mut record, mut data } = summons;
        if data.state == RunState::InDoubt && data.is_cut_off() {
            // A holder that is only late could still record the step, so it is fenced out first.
            (data.state, data.resumption) = (RunState::Unfinished, Some(earlier.due_in(HOLD)));
            let Some(fenced) = self.engine.rewrite(&key, &record, &data).await? else {
                return Ok(());
            };
            record = fenced;
            self.engine.store.look_for_doubt(&key, &record, &mut data).await?;
            if data.state != RunState::InDoubt {
                return Ok(());
            }
            telemetry::step_in_doubt(&key, data.failed_step.as_ref());
        }
        if let Some(hook) = &self.plan.hook {
            let too_slow = |_| StoreError::new("`on_parked` has not returned within a minute");
            timeout(PATIENCE, hook(key.clone())).await.map_err(too_slow)??;
        }
        let data = RecordData { resumption: Some(Resumption { next: None, ..earlier }), ..data };
        self.engine.rewrite(&key, &record, &data).await.map(drop)
    }
}
