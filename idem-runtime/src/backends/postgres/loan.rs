//! A connection of the service's pool, in a transaction.
//!
//! A client waits without limit for a connection that it tests, rolls back or takes back, so one
//! that has gone silent would cost the pool its place for good. Here each of those waits is bounded.

use std::{io, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, timeout};

use super::{scout::Scout, tag::Tag};
use crate::{
    store::postgres_client::{Pool, Session},
    support::task,
};

/// How long a round trip may take before its connection is in doubt.
const PATIENCE: Duration = Duration::from_secs(1);
/// Also covers the service's `after_release`.
const TIME_TO_RETURN: Duration = Duration::from_secs(5);
/// After this long a wait for the pool is no longer begun anew, so the pool's own timeout ends it.
const TIME_TO_FIND_ONE: Duration = Duration::from_secs(30);
const TRIES: u32 = 3;

/// Makes the session read-only outside the transaction that follows. sqlx rolls that transaction
/// back when a nested `begin` fails or is dropped, and each later write would commit by itself.
///
/// Behind a pooler this would reach other clients. So it takes a backend whose own startup message
/// had sqlx's `extra_float_digits`, which poolers drop or replay as a `SET`. Finding that out is
/// slow, so the backend remembers the answer. It also takes a default that a reset brings back.
pub(super) const GUARD: &str = "SELECT set_config('default_transaction_read_only', 'on', false) WHERE CASE \
    WHEN current_setting('extra_float_digits') = '1' THEN false \
    WHEN coalesce(nullif(current_setting('idem.is_direct', true), ''), set_config('idem.is_direct', \
      (SELECT (source = 'client')::text FROM pg_show_all_settings() WHERE name = 'extra_float_digits'), false))::bool \
    THEN set_config('default_transaction_read_only', NULL, true) = 'off' END";

/// An expression that undoes [`GUARD`], once its transaction commits.
pub(super) const LIFT_GUARD: &str = "CASE WHEN current_setting('idem.is_direct', true) = 'true' \
    AND current_setting('default_transaction_read_only') = 'on' \
    THEN set_config('default_transaction_read_only', NULL, false) END";

/// Dropping it rolls back, in the background.
pub(super) struct Loan<P: Pool> {
    /// Empty only while the loan is dropped.
    session: Option<P::Session>,
    state: State,
    tag: Tag,
    scout: Arc<Scout>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Open,
    /// The session may still be read-only.
    RolledBack,
    Committed,
}

impl<P: Pool> Loan<P> {
    /// `statements` follow `BEGIN`, and give the transaction `tag`.
    pub(super) async fn begin(
        pool: &P,
        scout: &Arc<Scout>,
        tag: Tag,
        statements: &str,
    ) -> Result<Self, P::Error> {
        let mut tries = 0;
        loop {
            let mut session = acquire(pool, scout).await?;
            let begun = scout.watch(tag, PATIENCE * (1 << tries), session.begin(statements)).await;
            let Err(error) = begun.unwrap_or_else(went_silent::<P>) else {
                let (session, scout) = (Some(session), Arc::clone(scout));
                return Ok(Self { session, state: State::Open, tag, scout });
            };
            // What befell one connection has most likely befallen those that are idle.
            pool.close_idle();
            tries += 1;
            if tries == TRIES {
                return Err(error);
            }
        }
    }

    pub(super) fn session(&mut self) -> &mut P::Session {
        self.session.as_mut().expect("only dropping the loan empties it")
    }

    /// For statements that no store timeout covers.
    pub(super) async fn execute_watched(&mut self, statements: &str) -> Result<(), P::Error> {
        let (scout, tag) = (Arc::clone(&self.scout), self.tag);
        let executed = scout.watch(tag, PATIENCE, self.session().execute(statements)).await;
        executed.unwrap_or_else(went_silent::<P>)
    }

    /// The transaction must have run [`LIFT_GUARD`].
    pub(super) async fn commit(mut self) -> Result<(), P::Error> {
        self.session().commit().await.inspect(|()| self.state = State::Committed)
    }

    pub(super) async fn roll_back(mut self) {
        if self.session().roll_back().await.is_ok() {
            self.state = State::RolledBack;
        }
    }
}

impl<P: Pool> Drop for Loan<P> {
    fn drop(&mut self) {
        let Some(mut session) = self.session.take() else { return };
        let (state, tag, scout) = (self.state, self.tag, Arc::clone(&self.scout));
        task::spawn(async move {
            if state == State::Open {
                match scout.watch(tag, PATIENCE, session.roll_back()).await {
                    Some(Ok(())) => {}
                    Some(Err(_)) => return,
                    None => return scout.end_sessions(vec![tag]),
                }
            }
            let give_back = async {
                if state == State::Committed || lift_guard(&mut session).await {
                    session.give_back().await;
                }
            };
            timeout(TIME_TO_RETURN, give_back).await.ok();
        });
    }
}

/// In a transaction, which also ends any that an adapter has chained to its rollback.
async fn lift_guard(session: &mut impl Session) -> bool {
    session.execute(&format!("BEGIN; SELECT {LIFT_GUARD}; COMMIT")).await.is_ok()
}

fn went_silent<P: Pool>() -> Result<(), P::Error> {
    Err(P::error(io::ErrorKind::TimedOut.into()))
}

/// A wait for a full pool goes on undisturbed, so that it keeps its turn.
async fn acquire<P: Pool>(pool: &P, scout: &Scout) -> Result<P::Session, P::Error> {
    let deadline = Instant::now() + TIME_TO_FIND_ONE;
    while Instant::now() < deadline {
        let is_testing_an_idle_one = pool.has_idle();
        tokio::select! {
            biased;
            session = pool.acquire() => return session,
            () = sleep(PATIENCE), if is_testing_an_idle_one => pool.close_idle(),
            () = scout.found_silence.notified() => {}
        }
    }
    pool.acquire().await
}
