//! Tells a connection that has gone silent from one whose server is still at work.
//!
//! To the client both look the same, and they need opposite treatment. A silent connection must be
//! replaced. A commit that waits for a standby must be waited for: closing its socket would not end
//! it, and each replacement would be one more backend, until nobody could connect. So the scout
//! asks the server, over a new connection.

use std::{collections::HashSet, sync::Arc, time::Duration};

use tokio::{
    sync::{Mutex, Notify},
    time::{Instant, sleep, timeout},
};

use super::{
    connector::{CONNECT_TIMEOUT, Connector},
    rows::{self, Row},
    sql::{SQL, list},
    tag::{Backend, Tag},
};
use crate::support::task;

const PAUSE_BETWEEN_SURVEYS: Duration = Duration::from_millis(500);
/// Calls that are overdue together share a survey of up to this age.
const FRESH_FOR: Duration = Duration::from_millis(250);
/// For a reply that the server had just sent when it was asked.
const TIME_FOR_THE_REPLY: Duration = Duration::from_millis(100);

pub(super) struct Scout {
    connector: Connector,
    /// Whoever holds it may open the scout's one connection.
    last_survey: Mutex<Option<Survey>>,
    pub(super) found_silence: Notify,
}

struct Survey {
    began: Instant,
    /// `None` if the server could not be reached.
    at_work: Option<HashSet<String>>,
}

impl Scout {
    pub(super) fn new(connector: Connector) -> Arc<Self> {
        Arc::new(Self { connector, last_survey: Mutex::default(), found_silence: Notify::new() })
    }

    /// Waits for `call` as long as its server is at work on it or cannot be asked. `None` if its
    /// connection has gone silent. `patience` is the time that a healthy call may spend on the way.
    pub(super) async fn watch<T>(
        &self,
        tag: Tag,
        patience: Duration,
        call: impl Future<Output = T>,
    ) -> Option<T> {
        let is_silent = async {
            sleep(patience).await;
            while Box::pin(self.is_at_work(tag)).await != Some(false) {
                sleep(PAUSE_BETWEEN_SURVEYS).await;
            }
            sleep(TIME_FOR_THE_REPLY).await;
            self.found_silence.notify_waiters();
        };
        tokio::select! {
            biased;
            output = call => Some(output),
            () = is_silent => None,
        }
    }

    async fn is_at_work(&self, tag: Tag) -> Option<bool> {
        let asked = Instant::now();
        let mut last = self.last_survey.lock().await;
        if last.as_ref().is_none_or(|survey| survey.began + FRESH_FOR < asked) {
            let began = Instant::now();
            let tags = |rows: Vec<Row>| {
                rows.iter().flat_map(|row| rows::text(row, "tag")).map(str::to_owned).collect()
            };
            *last = Some(Survey { began, at_work: self.ask(SQL.at_work.text()).await.map(tags) });
        }
        Some(last.as_ref()?.at_work.as_ref()?.contains(&tag.to_string()))
    }

    /// Ends the backends behind silent connections, which would never learn that their client left.
    pub(super) fn end_sessions(self: &Arc<Self>, silent: Vec<Backend>) {
        let scout = Arc::clone(self);
        task::spawn(async move {
            let direct = list(silent.iter().filter(|one| one.is_direct).map(|one| one.tag));
            let all = list(silent.iter().map(|one| one.tag));
            let sql = SQL.end_sessions.fill(&[("direct", &direct), ("all", &all)]);
            let _turn = scout.last_survey.lock().await;
            scout.ask(&sql).await;
        });
    }

    /// A server that refuses the question has answered all the same, with no rows.
    async fn ask(&self, sql: &str) -> Option<Vec<Row>> {
        let mut connection = self.connector.open().await.ok()?;
        let exchange = async {
            let answer = connection.send(sql.to_owned()).await;
            connection.hang_up().await;
            answer
        };
        match timeout(CONNECT_TIMEOUT, exchange).await.ok()? {
            Ok(rows) => Some(rows),
            Err(error) => error.sqlstate().map(|_| Vec::new()),
        }
    }
}
