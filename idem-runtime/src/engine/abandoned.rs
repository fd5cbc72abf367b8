//! A claim that timed out, failed or lost its request may still have been written. This undoes it.

use std::{sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};

use super::{Engine, activity::Busy, calls::Pending, settle::Ticket};
use crate::{
    Error,
    store::Claimed,
    support::task::{self, Backoff},
};

/// During an outage every request abandons a claim. Past this many, their leases just run out.
pub(super) const MOST_AT_ONCE: usize = 4096;
/// How long a claim whose call has failed may still be on its way through the store.
const LATE_ARRIVAL: Duration = Duration::from_secs(1);

pub(super) trait Answer: Send + 'static {
    fn may_have_won(&self, ticket: &Ticket) -> bool;
}

impl Answer for Claimed {
    fn may_have_won(&self, ticket: &Ticket) -> bool {
        !matches!(self, Self::Taken(record) if record.owner != ticket.owner)
    }
}

impl Answer for bool {
    /// A takeover that was sent twice wins, and then answers `false`.
    fn may_have_won(&self, _: &Ticket) -> bool {
        true
    }
}

/// A claim or takeover on its way. Dropped without an answer, it cleans up in the background.
pub(super) struct InFlight<'a, T: Answer> {
    engine: &'a Arc<Engine>,
    /// `None` once the store has answered.
    ticket: Option<&'a Ticket>,
    /// `None` once the call has ended.
    call: Option<Pending<T>>,
}

impl<'a, T: Answer> InFlight<'a, T> {
    pub(super) fn new(engine: &'a Arc<Engine>, ticket: &'a Ticket, call: Pending<T>) -> Self {
        Self { engine, ticket: Some(ticket), call: Some(call) }
    }

    pub(super) async fn finish(mut self, name: &'static str) -> Result<T, Error> {
        let call = std::future::poll_fn(|context| {
            let Some(mut call) = self.call.take() else { return std::task::Poll::Pending };
            let poll = call.as_mut().poll(context);
            self.call = poll.is_pending().then_some(call);
            poll
        });
        let answer = self.engine.store.timed(name, call).await.map_err(Error::StoreUnavailable)?;
        self.ticket = None;
        Ok(answer)
    }
}

impl<T: Answer> Drop for InFlight<'_, T> {
    fn drop(&mut self) {
        let Some(ticket) = self.ticket.cloned() else { return };
        let Ok(permit) = Arc::clone(&self.engine.cleanup_permits).try_acquire_owned() else {
            return;
        };
        let (engine, busy, call) =
            (Arc::clone(self.engine), Busy::new(self.engine), self.call.take());
        task::spawn(async move {
            let patience = engine.store.timeout;
            let mut cleanup =
                Box::pin(timeout(ticket.policy.lease + patience * 2, undo(&engine, &ticket, call)));
            // A shutdown waits for a store that answers, not for one that is down.
            let is_done = timeout(patience, &mut cleanup).await.is_ok();
            drop(busy);
            if !is_done {
                cleanup.await.ok();
            }
            drop(permit);
        });
    }
}

async fn undo<T: Answer>(engine: &Engine, ticket: &Ticket, call: Option<Pending<T>>) {
    let answer = match call {
        // It may have been written and only its reply lost, so do not wait for it alone.
        Some(call) => tokio::select! {
            biased;
            answer = timeout(engine.store.timeout, call) => answer.ok().and_then(Result::ok),
            () = async { loop { sleep(LATE_ARRIVAL).await; free(engine, ticket).await } } => None,
        },
        None => None,
    };
    match answer {
        Some(answer) if answer.may_have_won(ticket) => free(engine, ticket).await,
        Some(_) => {}
        None => {
            free(engine, ticket).await;
            sleep(LATE_ARRIVAL).await;
            free(engine, ticket).await;
        }
    }
}

async fn free(engine: &Engine, ticket: &Ticket) {
    let mut backoff = Backoff::from_millis(100, 2000);
    while ticket.free(&engine.store).await.is_err() {
        sleep(backoff.pause()).await;
    }
}
