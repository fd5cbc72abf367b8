//! Answers a call: runs its handler, replays, or refuses.

use axum::response::Response;

use super::{
    Call,
    record::{self, Standing},
    stored,
};
use crate::{
    Error,
    engine::{Admission, Detach, Lease},
    telemetry::{self, Outcome},
};

impl Call {
    /// `E` is a tower service's own error. It counts as a failure, and is passed on.
    pub(crate) async fn serve<F, E>(mut self, handler: F) -> Result<Response, E>
    where
        F: Future<Output = Result<Response, E>> + Send + 'static,
        E: Send + 'static,
    {
        let Some(key) = self.key.take() else {
            self.head = None;
            self.context.iter().for_each(|context| context.start_unkeyed());
            let outcome = handler.await;
            return self.finish_unkeyed(outcome).await;
        };
        let attempt = match self.attempt(&key) {
            Ok(attempt) => attempt,
            Err(error) => return Ok(*self.refuse(&error)),
        };
        let error = match self.service.engine.admit(&attempt).await {
            Ok(Admission::Run(mut lease)) => {
                if let Some(context) = self.context.take() {
                    lease.attach(context, key);
                }
                return Detach::new(self.run(lease, handler)).await;
            }
            Ok(Admission::Replay { status, payload }) => {
                match stored::replay(status, &payload, &self.head().headers) {
                    Ok(response) => {
                        telemetry::request(
                            self.route.as_str(),
                            Some(&attempt.key),
                            Outcome::Replayed,
                        );
                        return Ok(self.service.wire.mark_replay(response));
                    }
                    Err(error) => error,
                }
            }
            Err(error) => error,
        };
        Ok(self.service.wire.refuse(&self.route, Some(&attempt.key), &error))
    }

    async fn run<E>(
        self,
        lease: Lease,
        handler: impl Future<Output = Result<Response, E>>,
    ) -> Result<Response, E> {
        let (key, route) = (lease.key().clone(), self.route.as_str());
        let recorded = match lease.run(route, handler).await {
            Ok((lease, Ok(response))) => record::record(&self, lease, response).await,
            Ok((lease, Err(error))) => {
                lease.fail(crate::SpentCause::Failed, None).await;
                telemetry::request(route, Some(&key), Outcome::Failed);
                return Err(error);
            }
            Err(timed_out) => Err(timed_out),
        };
        Ok(match recorded {
            Ok((outcome, response)) => {
                telemetry::request(route, Some(&key), outcome);
                response
            }
            Err(error) => self.service.wire.refuse(&self.route, Some(&key), &error),
        })
    }

    /// Without a key there is no record, but a transaction ends by the same rule.
    async fn finish_unkeyed<E>(self, outcome: Result<Response, E>) -> Result<Response, E> {
        if let Some(context) = &self.context {
            let store = &self.service.engine.store;
            if !outcome
                .as_ref()
                .is_ok_and(|response| Standing::of(&self, response) == Standing::Result)
            {
                Box::pin(context.roll_back(store)).await;
            } else if let Err(error) = Box::pin(context.commit(store, None)).await {
                return Ok(*self.refuse(&Error::CommitFailed(error)));
            }
        }
        telemetry::request(self.route.as_str(), None, Outcome::Unkeyed);
        outcome
    }
}
