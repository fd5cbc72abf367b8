//! What the resumer keeps in the head of an operation's record.

use std::time::Duration;

use super::{Prefix, time::UnixTime};
use crate::support::binary::{Hasher, Purpose, Reader, Sink};

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
pub(crate) const LONGEST_PAUSE: Duration = Duration::from_mins(10);

/// Whose resumer looks at a record: a digest of the `key_prefix` on its service's builder.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Queue(pub(crate) u32);

impl Queue {
    pub(crate) fn of(prefix: &Prefix) -> Self {
        let mut hasher = Hasher::new(Purpose::Queue);
        hasher.raw(prefix.as_str().as_bytes());
        Self(u32::from_le_bytes(hasher.finish_short()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Resumption {
    pub(crate) queue: Queue,
    /// When an operator last gave it a fresh allowance. The counts below begin there.
    pub(crate) revived: Option<UnixTime>,
    /// How often the resumer has run it.
    pub(crate) attempts: u32,
    /// How many runs before the last one crashed.
    pub(crate) crashes: u32,
    /// When the resumer is to look at it, once no run holds it. `None` if it waits for a person.
    pub(crate) next: Option<UnixTime>,
}

impl Resumption {
    pub(crate) fn new(queue: Queue) -> Self {
        Self { queue, revived: None, attempts: 0, crashes: 0, next: Some(UnixTime::now()) }
    }

    pub(crate) fn revive(self) -> Self {
        Self { revived: Some(UnixTime::now()), ..Self::new(self.queue) }
    }

    pub(crate) fn due_in(self, pause: Duration) -> Self {
        Self { next: Some(UnixTime::after(pause)), ..self }
    }

    /// After a run that failed.
    pub(crate) fn backed_off(self) -> Self {
        self.due_in(pause_after(self.attempts, rand::random()))
    }

    pub(super) fn write(&self, out: &mut impl Sink) {
        let time = |time: Option<UnixTime>| time.map_or(0, |time| time.0);
        out.raw(&self.queue.0.to_le_bytes());
        out.number(time(self.revived));
        out.number(self.attempts.into());
        out.number(self.crashes.into());
        out.number(time(self.next));
    }

    pub(super) fn read(reader: &mut Reader<'_>) -> Option<Self> {
        let time = |millis| (millis != 0).then_some(UnixTime(millis));
        Some(Self {
            queue: Queue(u32::from_le_bytes(reader.array()?)),
            revived: time(reader.number()?),
            attempts: reader.number()?.try_into().ok()?,
            crashes: reader.number()?.try_into().ok()?,
            next: time(reader.number()?),
        })
    }
}

/// `luck`, from 0 to 1, spreads out operations that failed together.
fn pause_after(attempts: u32, luck: f64) -> Duration {
    let longest = SHORTEST_PAUSE.mul_f64(1.25).saturating_mul(2_u32.saturating_pow(attempts));
    longest.min(LONGEST_PAUSE).mul_f64(1.0 - luck / 5.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_from_a_second_to_ten_minutes() {
        let range = |attempts| [1.0, 0.0].map(|luck| pause_after(attempts, luck).as_secs_f64());
        let table = [
            (0, [1.0, 1.25]),
            (1, [2.0, 2.5]),
            (8, [256.0, 320.0]),
            (9, [480.0, 600.0]),
            (u32::MAX, [480.0, 600.0]),
        ];
        for (attempts, seconds) in table {
            assert_eq!(range(attempts), seconds, "after {attempts}");
        }
    }
}
