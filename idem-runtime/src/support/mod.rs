//! Plumbing that the other modules share. It depends on none of them.

pub(crate) mod alarm;
pub(crate) mod binary;
pub(crate) mod task;

use std::sync::{Mutex, MutexGuard, PoisonError};

use rand::{Rng, rand_core::UnwrapErr, rngs::SysRng};

/// Locks past poison: no user code runs under our locks, so their data is always whole.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// From the system, since the clones of a machine's snapshot share any generator in the process.
pub(crate) fn fresh_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    UnwrapErr(SysRng).fill_bytes(&mut bytes);
    bytes
}
