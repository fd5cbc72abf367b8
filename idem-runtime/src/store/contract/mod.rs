//! The trait that every store implements.

mod any;
mod calls;
mod finding;
mod listing;
mod record;

use std::time::Duration;

use bytes::Bytes;

pub(crate) use self::calls::with_store_calls;
pub use self::{
    any::AnyStore,
    finding::{Finding, Severity},
    listing::{Listed, Page, Query},
    record::{Claim, Claimed, Due, Record, RecordState, StepRange},
};
use super::{OwnerToken, StorageKey, StoreError};

macro_rules! define_store {
    ($(
        $(#[$doc:meta])*
        fn $call:ident($($subject:ident: &$of:ty)?; $($name:ident: $ty:ty),*) -> $answer:ty $(= $default:ident)?;
    )*) => {
        /// Keeps one record for each key, and that record's steps.
        ///
        /// - Each method is atomic, and uses the store's own clock.
        /// - A record past its expiry does not exist, for every method.
        /// - Whatever completes or deletes a record removes its steps in the same act.
        /// - A call may be repeated after its reply was lost, and its future may be dropped at any point.
        ///
        /// A method that a later release adds will have a default.
        pub trait Store: Send + Sync + 'static {
            $(define_store! {
                @call $(#[$doc])* $call($($subject: &$of,)? $($name: $ty,)*) -> $answer $(= $default)?
            })*

            /// Whether it has [`append_step`](Self::append_step) and [`read_steps`](Self::read_steps).
            /// Without them, a step is `not_configured` before its work starts.
            fn keeps_steps(&self) -> bool {
                false
            }

            /// The store that this one wraps, for logging or faults. Name it so that `Tx` keeps
            /// working, and so that the optional calls which this store leaves out reach it.
            ///
            /// A transaction writes its record to the innermost store directly, past every wrapper.
            /// So name it only if it gets every key and all data unchanged.
            fn wrapped(&self) -> Option<AnyStore> {
                None
            }

            /// Then no other process can have left anything unfinished in it.
            #[doc(hidden)]
            fn __is_in_this_process(&self) -> bool {
                false
            }

            /// A guess that costs no round trip. The engine then reads before it prepares a claim.
            #[doc(hidden)]
            fn __expects_result(&self, _: &StorageKey) -> bool {
                false
            }
        }
    };
    (@call $(#[$doc:meta])* $call:ident($($name:ident: $ty:ty,)*) -> $answer:ty) => {
        $(#[$doc])*
        fn $call(&self, $($name: $ty),*) -> impl Future<Output = Result<$answer, StoreError>> + Send;
    };
    (@call $(#[$doc:meta])* $call:ident($($name:ident: $ty:ty,)*) -> $answer:ty = unsupported) => {
        $(#[$doc])*
        fn $call(&self, $($name: $ty),*) -> impl Future<Output = Result<$answer, StoreError>> + Send {
            $(let _ = $name;)*
            async { Err(StoreError::unsupported(stringify!($call))) }
        }
    };
    (@call $(#[$doc:meta])* $call:ident($($name:ident: $ty:ty,)*) -> $answer:ty = $default:ident) => {
        $(#[$doc])*
        fn $call(&self, $($name: $ty),*) -> impl Future<Output = Result<$answer, StoreError>> + Send {
            $default(self, $($name),*)
        }
    };
}

with_store_calls!(define_store);

/// Cut off between two of its calls, it leaves the record as a crash would.
async fn replace_in_three_calls<S: Store + ?Sized>(
    store: &S,
    claim: &Claim,
    previous: OwnerToken,
) -> Result<bool, StoreError> {
    let Claim { key, owner, lease, ttl, .. } = claim;
    // A store may not expect to be claimed for no time at all.
    let held = Claim { lease: Duration::from_secs(1).max(*lease), ..claim.clone() };
    let has_won = store.renew(key, previous, Duration::ZERO, *ttl).await?
        && store.take_over(&held, previous).await?;
    match lease.is_zero() {
        true => store.renew(key, *owner, Duration::ZERO, *ttl).await,
        false => Ok(has_won || store.get(key).await?.is_some_and(|now| now.owner == *owner)),
    }
}
