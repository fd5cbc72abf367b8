//! The instances' own clocks. No lease or expiry depends on them.

use std::time::{Duration, SystemTime};

/// Milliseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct UnixTime(pub(crate) u64);

impl UnixTime {
    /// It follows tokio's clock where a test has moved that ahead.
    pub(crate) fn now() -> Self {
        let real = std::time::Instant::now();
        let ahead = tokio::time::Instant::now().into_std().saturating_duration_since(real);
        Self(millis(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() + ahead))
    }

    pub(crate) fn after(pause: Duration) -> Self {
        Self(Self::now().0.saturating_add(millis(pause)))
    }

    pub(crate) fn age(self) -> Duration {
        Duration::from_millis(Self::now().0.saturating_sub(self.0))
    }

    /// Zero once it has come.
    pub(crate) fn time_left(self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(Self::now().0))
    }
}

pub(super) fn millis(duration: Duration) -> u64 {
    duration.as_secs() * 1000 + u64::from(duration.subsec_millis())
}
