//! The store's own connections: few, bounded on the server too, and replaced when they go bad.
//!
//! A call keeps its place until the server has answered it or is known not to be at work on it,
//! even if its caller has left.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{sync::Semaphore, time::Instant};

use super::{
    connector::Connector,
    rows::Row,
    scout::Scout,
    session::{Failure, Limits, Session, Watch},
    sql::Sql,
};
use crate::{
    store::StoreError,
    support::{lock, task},
};

/// How often a call is sent before its connection's failure becomes its own.
const TRIES: u32 = 3;

/// Calls wait only for others in their lane.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Lane {
    Renewals,
    Ordinary,
    /// Large records, sweeps, and calls that have proved slow.
    Bulk,
}

impl Lane {
    fn connections(self) -> usize {
        match self {
            Self::Renewals => 1,
            Self::Ordinary => 4,
            Self::Bulk => 2,
        }
    }

    /// After this long without an answer, the scout is asked. It doubles with each try.
    fn patience(self) -> Duration {
        Duration::from_millis(if self == Self::Bulk { 2000 } else { 400 })
    }
}

pub(super) struct Connections {
    pub(super) scout: Arc<Scout>,
    pub(super) connector: Connector,
    places: [Arc<Semaphore>; 3],
    idle: Mutex<Vec<Session>>,
}

impl Connections {
    pub(super) fn new(connector: Connector) -> Arc<Self> {
        let places = [Lane::Renewals, Lane::Ordinary, Lane::Bulk]
            .map(|lane| Arc::new(Semaphore::new(lane.connections())));
        let scout = Scout::new(connector.clone());
        Arc::new(Self { scout, connector, places, idle: Mutex::default() })
    }

    /// Runs statements as one transaction, and returns the rows of them all. They are written
    /// only when a connection is ready, anew for each try.
    pub(super) async fn send<S: Into<Sql>>(
        self: &Arc<Self>,
        lane: Lane,
        limits: Limits,
        statements: impl Fn() -> S,
    ) -> Result<Vec<Row>, StoreError> {
        let place = Arc::clone(&self.places[lane as usize]).acquire_owned().await;
        let place = Arc::new(place.map_err(StoreError::new)?);
        let mut tries = 0;
        loop {
            let session = self.session(limits).await?;
            let (sql, patience) = (statements().into(), lane.patience() * (1 << tries));
            let (this, place) = (Arc::clone(self), Arc::clone(&place));
            let exchange = tokio::spawn(async move {
                let _place = place;
                this.exchange(session, sql, limits, patience).await
            });
            tries += 1;
            match exchange.await.map_err(StoreError::new)? {
                Ok(rows) => return Ok(rows),
                Err(Failure::Connection(_) | Failure::Silence) if tries < TRIES => {}
                Err(Failure::Connection(error) | Failure::Statement(error)) => return Err(error),
                Err(Failure::Silence) => return Err(StoreError::new("the connection went silent")),
            }
        }
    }

    /// One that has these limits already saves a round trip.
    async fn session(&self, limits: Limits) -> Result<Session, StoreError> {
        self.close_aged();
        let idle = {
            let mut idle = lock(&self.idle);
            let fitting = idle.iter().rposition(|session| session.has(limits));
            fitting.map(|index| idle.remove(index)).or_else(|| idle.pop())
        };
        match idle {
            Some(session) => Ok(session),
            None => self.connector.open().await.map(Session::new),
        }
    }

    /// Keeps to the limits that the service has given its pool.
    fn close_aged(&self) {
        let is_aged = |session: &mut Session| {
            self.connector.is_aged(session.opened.elapsed(), session.last_used.elapsed())
        };
        for session in lock(&self.idle).extract_if(.., is_aged) {
            let goodbye =
                tokio::time::timeout(Duration::from_secs(1), session.connection.hang_up());
            task::spawn(async { drop(goodbye.await) });
        }
    }

    async fn exchange(
        &self,
        mut session: Session,
        sql: Sql,
        limits: Limits,
        patience: Duration,
    ) -> Result<Vec<Row>, Failure> {
        let answer = session.run(sql, limits, Watch { scout: &self.scout, patience }).await;
        // What befell one connection has most likely befallen those that are idle.
        let close_idle = || std::mem::take(&mut *lock(&self.idle));
        match answer {
            Err(Failure::Silence) => {
                let silent = close_idle().into_iter().chain([session]);
                self.scout.end_sessions(silent.map(|session| session.backend()).collect());
            }
            Err(Failure::Connection(_)) => drop(close_idle()),
            Ok(_) | Err(Failure::Statement(_)) => {
                session.last_used = Instant::now();
                lock(&self.idle).push(session);
            }
        }
        answer
    }
}
