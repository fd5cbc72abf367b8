//! Whether a server can be trusted with a claim.
//!
//! An unfit server still gets every other call, so that running requests store their results and an
//! operator can look at it.

use std::{
    fmt,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use redis::{ErrorKind, InfoDict, RedisResult};
use tokio::time::Instant;

use super::{
    connection::{Connection, within},
    server_info,
};
use crate::support::lock;

/// Before this, a replica ran each script again by its own clock, and could decide otherwise.
const OLDEST_MAJOR_VERSION: u32 = 5;
/// Settings change, and a client of the service's follows a failover without saying so.
const FIT_FOR: Duration = Duration::from_secs(5);
const UNFIT_FOR: Duration = Duration::from_millis(250);
const RECHECK_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Flaw {
    TooOld { version: String },
    Evicts { policy: String },
    UnknownPolicy,
}

impl Flaw {
    pub(super) fn of_version(info: &InfoDict) -> Option<Self> {
        let version: String = info.get("redis_version")?;
        let major: u32 = version.split('.').next()?.parse().ok()?;
        (major < OLDEST_MAJOR_VERSION).then_some(Self::TooOld { version })
    }

    /// Every policy but `noeviction` drops live records, the `volatile` ones too.
    pub(super) fn of_memory(info: &InfoDict) -> Option<Self> {
        match (info.get::<String>("maxmemory_policy"), info.get::<u64>("maxmemory")) {
            (Some(policy), _) if policy == "noeviction" => None,
            (Some(_), Some(0)) => None,
            (Some(policy), _) => Some(Self::Evicts { policy }),
            (None, _) => Some(Self::UnknownPolicy),
        }
    }

    fn among(reports: &[InfoDict]) -> Option<Self> {
        let too_old = reports.iter().find_map(Self::of_version);
        let of_memory = || reports.iter().find_map(Self::of_memory);
        too_old.or_else(of_memory).or(reports.is_empty().then_some(Self::UnknownPolicy))
    }
}

impl fmt::Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const ACCEPT: &str =
            "add `idem_accept_eviction=true` to the URL or call `RedisStore::accept_eviction`";
        match self {
            Self::TooOld { version } => {
                write!(f, "it is Redis {version}, and idem needs {OLDEST_MAJOR_VERSION}.0 or later")
            }
            Self::Evicts { policy } => write!(
                f,
                "its policy `{policy}` drops live records when memory is full, and their requests then run twice. Set `maxmemory-policy noeviction`. To accept that risk instead, {ACCEPT}"
            ),
            Self::UnknownPolicy => write!(
                f,
                "`INFO` does not give its eviction policy, so it may drop live records, whose requests then run twice. Allow `+info`, or make sure of `maxmemory-policy noeviction` yourself and {ACCEPT}"
            ),
        }
    }
}

/// What a store's user has accepted, for all of its servers.
#[derive(Clone, Default)]
pub(super) struct Tolerance(Arc<AtomicBool>);

impl Tolerance {
    pub(super) fn accept_eviction(&self) {
        self.0.store(true, Relaxed);
    }

    pub(super) fn accepts_eviction(&self) -> bool {
        self.0.load(Relaxed)
    }

    fn admits(&self, flaw: Option<&Flaw>) -> RedisResult<()> {
        match flaw {
            None => Ok(()),
            Some(Flaw::Evicts { .. } | Flaw::UnknownPolicy) if self.accepts_eviction() => Ok(()),
            Some(flaw) => {
                Err((ErrorKind::InvalidClientConfig, "Redis is refused", flaw.to_string()).into())
            }
        }
    }
}

/// What is known of the servers at the other end of one connection.
pub(super) struct Fitness {
    connection: Arc<dyn Connection>,
    tolerance: Tolerance,
    flaw: Arc<Mutex<Option<Flaw>>>,
    checked: Mutex<Instant>,
}

impl Fitness {
    pub(super) async fn of(
        connection: Arc<dyn Connection>,
        tolerance: Tolerance,
    ) -> RedisResult<Self> {
        let flaw = Arc::new(Flaw::among(&server_info::reports(&*connection).await?).into());
        Ok(Self { connection, tolerance, flaw, checked: Instant::now().into() })
    }

    /// Only a claim that would be refused waits for a fresh answer.
    pub(super) async fn admit(&self) -> RedisResult<()> {
        let verdict = || self.tolerance.admits(lock(&self.flaw).as_ref());
        if verdict().is_ok() {
            if !self.tolerance.accepts_eviction() && self.is_due(FIT_FOR) {
                tokio::spawn(self.recheck());
            }
            return Ok(());
        }
        if self.is_due(UNFIT_FOR) {
            Box::pin(self.recheck()).await;
        }
        verdict()
    }

    /// Says so to one caller only.
    fn is_due(&self, after: Duration) -> bool {
        let (mut checked, now) = (lock(&self.checked), Instant::now());
        let is_due = now >= *checked + after;
        if is_due {
            *checked = now;
        }
        is_due
    }

    /// A server that is too busy to answer is what it was.
    fn recheck(&self) -> impl Future<Output = ()> + use<> {
        let (connection, flaw) = (Arc::clone(&self.connection), Arc::clone(&self.flaw));
        async move {
            let reports = within(RECHECK_TIMEOUT, server_info::reports(&*connection)).await;
            if let Some(reports) = reports.ok().filter(|reports| !reports.is_empty()) {
                *lock(&flaw) = Flaw::among(&reports);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flaws() {
        let evicts = Some(Flaw::Evicts { policy: "volatile-lru".into() });
        let too_old = Some(Flaw::TooOld { version: "4.0.14".into() });
        let cases = [
            (&["maxmemory:1 maxmemory_policy:noeviction"][..], None),
            (&["maxmemory_policy:noeviction"], None),
            (&["maxmemory:0 maxmemory_policy:volatile-lru"], None),
            (&["maxmemory:1 maxmemory_policy:volatile-lru"], evicts.clone()),
            (&["maxmemory_policy:volatile-lru"], evicts.clone()),
            (&["maxmemory_policy:noeviction", "maxmemory_policy:volatile-lru"], evicts),
            (&["maxmemory:0"], Some(Flaw::UnknownPolicy)),
            (&[], Some(Flaw::UnknownPolicy)),
            (&["redis_version:5.0.0 maxmemory_policy:noeviction"], None),
            (&["redis_version:10.0.0 maxmemory_policy:noeviction"], None),
            (&["maxmemory_policy:volatile-lru", "redis_version:4.0.14"], too_old),
        ];
        for (nodes, flaw) in cases {
            let reports = nodes.iter().map(|fields| InfoDict::new(&fields.replace(' ', "\r\n")));
            assert_eq!(Flaw::among(&Vec::from_iter(reports)), flaw, "{nodes:?}");
        }
    }
}
