//! One task that renews every lease of an engine.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use slab::Slab;
use tokio::time::Instant;

use super::{Calls, settle::Ticket};
use crate::{
    store::{OwnerToken, StorageKey},
    support::{
        alarm::{Alarm, Chore, Tick},
        lock, task,
    },
};

pub(super) struct Renewer {
    store: Calls,
    leases: Mutex<Slab<Entry>>,
    alarm: Alarm,
}

#[derive(Clone)]
struct Entry {
    key: StorageKey,
    owner: OwnerToken,
    lease: Duration,
    ttl: Duration,
    /// Never, once the store has said that the key is in other hands.
    due: Tick,
}

impl Entry {
    /// Leaves time for two more tries before the lease ends.
    fn period(&self) -> Duration {
        self.lease / 4
    }
}

/// A place in the renewer, to be given back with [`Renewer::stop`].
pub(super) struct Renewal(usize);

impl Renewer {
    pub(super) fn new(store: Calls) -> Arc<Self> {
        Arc::new(Self { store, leases: Mutex::default(), alarm: Alarm::new() })
    }

    pub(super) fn start(self: &Arc<Self>, ticket: &Ticket, began: Instant) -> Renewal {
        let Ticket { key, owner, policy, .. } = ticket;
        let mut entry = Entry {
            key: key.clone(),
            owner: *owner,
            lease: policy.lease,
            ttl: policy.ttl,
            due: Tick::NEVER,
        };
        let due = self.alarm.tick(began + entry.period());
        entry.due = due;
        let renewal = Renewal(lock(&self.leases).insert(entry));
        self.run_by(due);
        renewal
    }

    /// Says whether the lease had been lost.
    pub(super) fn stop(&self, renewal: Renewal) -> bool {
        lock(&self.leases).remove(renewal.0).due == Tick::NEVER
    }

    async fn renew(self: Arc<Self>, place: usize, entry: Entry) {
        let Entry { key, owner, lease, ttl, .. } = entry;
        match self.store.renew(&key, owner, lease, ttl).await {
            Ok(true) => {}
            Ok(false) => {
                if let Some(entry) = lock(&self.leases).get_mut(place).filter(|e| e.owner == owner)
                {
                    entry.due = Tick::NEVER;
                }
            }
            Err(error) => tracing::warn!(record = %key.logged(), %error, "cannot renew a lease"),
        }
    }
}

impl Chore for Renewer {
    fn alarm(&self) -> &Alarm {
        &self.alarm
    }

    async fn run(self: &Arc<Self>) -> Tick {
        let now = self.alarm.now();
        let (mut next, mut renewals) = (Tick::NEVER, Vec::new());
        for (place, entry) in lock(&self.leases).iter_mut() {
            // Those that are nearly due come along, so that many leases need few passes.
            if entry.due <= now.plus(entry.period() / 4) {
                entry.due = now.plus(entry.period());
                renewals.push((place, entry.clone()));
            }
            next = next.min(entry.due);
        }
        // Each in a task of its own: a call that hangs must not hold up the next one.
        for (place, entry) in renewals {
            task::spawn(Arc::clone(self).renew(place, entry));
        }
        next
    }
}
