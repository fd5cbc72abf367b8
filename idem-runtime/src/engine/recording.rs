//! A door's handle for storing a result. A stream keeps it until its end.

use super::{
    decide::{Commitment, End},
    lease::{Concluded, Lease},
};
use crate::model::{
    Error, SpentCause,
    record::{Draft, ResultLimit},
};

/// The lease of work whose value is to be stored.
pub(crate) struct Recording {
    lease: Lease,
    commitment: Commitment,
    status: Option<u16>,
}

impl Recording {
    pub(super) fn new(
        Concluded(mut lease, commitment): Concluded,
        status: Option<u16>,
        if_lost: SpentCause,
    ) -> Self {
        lease.if_dropped(End::ResultLost(if_lost, status));
        Self { lease, commitment, status }
    }

    /// `None` once `max_run` is up, or a shutdown cuts the run off.
    pub(crate) async fn in_time<F: Future + Unpin>(&self, part: F) -> Option<F::Output> {
        self.lease.engine().within(self.lease.deadline(), part).await.ok()
    }

    pub(crate) fn is_overdue(&self) -> bool {
        tokio::time::Instant::now() > self.lease.deadline()
    }

    pub(crate) fn limit(&self) -> ResultLimit {
        self.lease.engine().limits.result
    }

    /// Whether the result commits with a transaction. Nobody may hear of it before that.
    pub(crate) fn has_transaction(&self) -> bool {
        self.lease.has_transaction()
    }

    /// Somewhere to write the result, with room for about `size` bytes.
    pub(crate) fn draft(&self, size: usize) -> Draft {
        self.lease.attempt().data.stamp.result(self.status, size)
    }

    /// It fails as [`Lease::complete`] does.
    pub(crate) async fn store(self, draft: Draft) -> Result<(), Error> {
        self.lease.complete(draft.finish(), self.commitment).await
    }

    /// There is nothing to replay. It fails as [`Lease::complete`] does.
    pub(crate) async fn spend(self, cause: SpentCause) -> Result<(), Error> {
        if cause == SpentCause::TimedOut && self.has_transaction() {
            self.lease.give_up(End::ResultLost(cause, None)).await;
            return Err(Error::TimedOut);
        }
        let attempt = self.lease.attempt();
        if cause != SpentCause::Withheld {
            tracing::warn!(record = %attempt.key.logged(), cause = cause.code(), "the result is not stored, so the key is spent");
        }
        let spent = attempt.data.stamp.spent(cause, self.status);
        Box::pin(self.lease.complete(spent, self.commitment)).await
    }

    /// The result is a live feed, which the service has asked not to store.
    pub(crate) async fn pass_through(self) -> Result<(), Error> {
        let end = End::PassedThrough(self.status);
        match self.lease.end(end).await? {
            Some(Concluded(lease, _)) => Self { lease, ..self }.spend(end.cause()).await,
            None => Ok(()),
        }
    }
}
