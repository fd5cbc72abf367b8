//! The network between an instance and its store.

use std::time::Duration;

use fastrand::Rng;
use idem_tests::{
    millis, seconds,
    stores::{Call, Fate, Faulty},
};
use tokio::time::Instant;

pub const LEASE: Duration = seconds(2);

pub fn up_to(longest: Duration, random: &mut Rng) -> Duration {
    millis(random.u64(..longest.as_millis() as u64))
}

#[derive(Clone, Copy, PartialEq)]
pub enum Claims {
    MayEcho,
    /// Nothing can fence a copy of a claim that arrives after an operator has erased its record.
    ArriveOnce,
}

/// Each call may meet any fate, and now and then the instance stalls for more than a lease.
/// Calls of the kind `slow` always arrive late.
pub fn unreliable(network: &Faulty, slow: Option<Call>, claims: Claims, mut random: Rng) {
    let (mut stalled_until, fault_percent) = (Instant::now(), random.u8(5..50));
    network.decide(move |call| {
        if random.u8(..30) == 0 {
            stalled_until = Instant::now() + up_to(LEASE * 3, &mut random);
        }
        if stalled_until > Instant::now() {
            return Fate::ArriveLate(stalled_until - Instant::now());
        }
        let delay = up_to(LEASE * 2, &mut random);
        if slow == Some(call) {
            return Fate::ArriveLate(delay * 2);
        }
        let faults = [
            Fate::Fail,
            Fate::Hang,
            Fate::LoseReply,
            Fate::Repeat,
            Fate::ArriveLate(delay),
            Fate::FailThenArrive(delay),
            Fate::AnswerLate(delay),
            if (call, claims) == (Call::Claim, Claims::ArriveOnce) {
                Fate::Repeat
            } else {
                Fate::Echo(delay)
            },
        ];
        if random.u8(..100) < fault_percent { random.choice(faults).unwrap() } else { Fate::Pass }
    });
}
