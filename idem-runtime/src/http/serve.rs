//! A call as a door of the engine.

use std::{marker::PhantomData, sync::Arc};

use axum::response::Response;
use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::{call::Call, record::record, stored, treat};
use crate::{
    engine::{
        self, Attempt, Context, Detach, Door, Engine, Recording, Standing, Start,
        resumer::Summons,
        telemetry::{self, Outcome},
    },
    model::{Error, SpentCause, identity::Key, name::Kind},
};

/// Boxed, so that all of this is compiled once and not for each handler. `E` is a tower service's
/// own error: it counts as a failure, and is passed on.
type Handler<E> = BoxFuture<'static, Result<Response, E>>;

impl Call {
    /// Runs the handler, replays, or refuses.
    pub(crate) fn serve<E: Send + 'static>(mut self: Box<Self>, handler: Handler<E>) -> Handler<E> {
        if self.is_keyed() {
            return match self.attempts() {
                Ok((attempt, None)) => {
                    Box::pin(engine::run(HttpDoor(self, PhantomData), attempt, handler))
                }
                Ok((attempt, Some(merged))) => {
                    Box::pin(self.serve_merged(attempt, merged, handler))
                }
                Err(error) => Box::pin(std::future::ready(Ok(*self.refuse(&error)))),
            };
        }
        match self.context.take() {
            Some(context) => {
                Box::pin(engine::run_unkeyed(HttpDoor(self, PhantomData), context, handler))
            }
            None => {
                telemetry::request(self.route.as_str(), None, Outcome::Unkeyed);
                handler
            }
        }
    }

    /// Runs the handler for the resumer, which has named its record.
    pub(super) fn resume<E: Send + 'static>(
        self: Box<Self>,
        summons: Summons,
        handler: Handler<E>,
    ) -> Handler<E> {
        let policy = self.service.policy(&self.options);
        Box::pin(engine::resume(HttpDoor(self, PhantomData), summons, policy, handler))
    }

    /// The first release took merged lines for a key of their own. What it stored there holds.
    async fn serve_merged<E: Send + 'static>(
        mut self: Box<Self>,
        attempt: Box<Attempt>,
        merged: Box<Attempt>,
        handler: Handler<E>,
    ) -> Result<Response, E> {
        let attempt = match self.service.engine.has_record(&merged).await {
            Ok(false) => attempt,
            Ok(true) => {
                self.key = self.merged_key.take();
                merged
            }
            Err(error) => return Ok(*self.refuse(&error)),
        };
        engine::run(HttpDoor(self, PhantomData), attempt, handler).await
    }
}

struct HttpDoor<E>(Box<Call>, PhantomData<fn() -> E>);

impl<E: Send + 'static> Door for HttpDoor<E> {
    type Work = Handler<E>;
    type Value = Result<Response, E>;
    type Answer = Result<Response, E>;
    const IF_LOST: SpentCause = SpentCause::StreamFailed;
    const KIND: Kind = Kind::Route;

    fn engine(&self) -> &Arc<Engine> {
        &self.0.service.engine
    }

    fn name(&self) -> &str {
        self.0.route.as_str()
    }

    fn context(&self) -> Option<(Arc<Context>, &Key)> {
        self.0.context.clone().zip(self.0.key.as_ref())
    }

    fn standing(&self, value: &Self::Value) -> (Standing, Option<u16>) {
        let Ok(response) = value else { return (Standing::Failure, None) };
        let standing = treat::standing(&self.0.service.http().wire, self.0.options(), response);
        (standing, Some(response.status().as_u16()))
    }

    async fn record(
        &self,
        value: Self::Value,
        recording: Recording,
    ) -> Result<Self::Answer, Error> {
        match value {
            Ok(response) => record(&self.0, response, recording).await.map(Ok),
            failure => Ok(failure),
        }
    }

    fn pass(&self, value: Self::Value) -> Self::Answer {
        value
    }

    fn replay(&self, status: Option<u16>, payload: &Bytes) -> Result<Self::Answer, Error> {
        let response = stored::replay(status, payload, &self.0.head().headers)?;
        Ok(Ok(self.0.service.http().wire.mark_replay(response)))
    }

    fn refuse(&self, error: Error) -> Self::Answer {
        Ok(self.0.service.http().wire.error_response(&error, self.0.head.as_deref()))
    }

    /// A handler finishes and is recorded even if its client hangs up.
    fn carry_out(self, start: Start, work: Handler<E>) -> impl Future<Output = Self::Answer> {
        Detach::new(engine::conduct(self, start, work))
    }
}
