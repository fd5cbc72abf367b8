//! Waiting for the runs of an instance that stops, and cutting off those that take too long.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use tokio::time::{Instant, timeout};

use super::{Engine, decide::End};
use crate::{
    model::{Error, SpentCause, StoreError},
    support::task,
};

impl Engine {
    pub(crate) async fn drain(&self) {
        while !self.activity.is_empty() {
            self.activity.wait().await;
        }
    }

    pub(crate) async fn shut_down(&self, grace: Duration) {
        self.is_shutting_down.store(true, Relaxed);
        if timeout(grace, self.drain()).await.is_err() {
            self.cutoff.cancel();
            // One timeout for a rollback, and one for the record.
            if timeout(self.store.timeout * 2, self.drain()).await.is_err() {
                tracing::error!(
                    "the store has not taken how every run ended, so some keys stay blocked until their leases run out"
                );
            }
        }
    }

    /// Whether a run that ends so needs no pause before the next. A test's trial never does.
    pub(super) fn hands_over_at_once(&self, end: End) -> bool {
        self.saboteur.is_some()
            || (self.cutoff.is_cancelled() && end == End::CutOff(SpentCause::Crashed))
    }

    /// Polls part of a run until `max_run` is up at `deadline`, or a shutdown cuts it off.
    pub(super) async fn within<F: Future + Unpin>(
        &self,
        deadline: Instant,
        mut part: F,
    ) -> Result<F::Output, Error> {
        if let Some(output) = task::if_ready(&mut part).await {
            return Ok(output);
        }
        // Boxed, so that the timer does not enlarge every future that may need one.
        Box::pin(async {
            tokio::select! {
                biased;
                output = part => Ok(output),
                () = tokio::time::sleep_until(deadline) => Err(Error::TimedOut),
                () = self.cutoff.cancelled() => Err(Error::Interrupted(StoreError::new("the instance is shutting down"))),
            }
        })
        .await
    }
}
