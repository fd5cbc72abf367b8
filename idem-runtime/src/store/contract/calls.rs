//! The one list of a store's calls. The trait, its erased form and the engine's timed calls are
//! all made from it.

/// Hands `$consumer` each call: its borrowed argument, its other arguments, its answer, and the
/// function that stands in where a store leaves it out.
macro_rules! with_store_calls {
    ($consumer:ident) => {
        $consumer! {
            /// Writes a record in progress if the key has none, and otherwise returns the record
            /// unchanged.
            ///
            /// The lease ends `claim.lease` from now, and the record expires `claim.ttl` after that.
            fn claim(claim: &Claim;) -> Claimed;

            /// Replaces the record with `claim`, as [`claim`](Self::claim) writes it. Says whether it
            /// did. The steps stay, unless `claim.state` is [`Free`](crate::RunState::Free).
            ///
            /// Only if the record belongs to `previous`, is in progress, and its lease has ended.
            fn take_over(claim: &Claim; previous: OwnerToken) -> bool;

            /// Makes the lease end `lease` from now, and the record expire `ttl` after that. Says
            /// whether it did.
            ///
            /// Only if the record belongs to `owner` and is in progress. A lease that has ended can
            /// still be renewed, and a `lease` of zero ends it. The record need not expire sooner than
            /// its claim said.
            fn renew(key: &StorageKey; owner: OwnerToken, lease: Duration, ttl: Duration) -> bool;

            /// Marks the record completed, with `data` in place of the claim's, to expire `ttl` from
            /// now. Says whether the record belongs to `owner`; if not, it changes nothing.
            ///
            /// A record that `owner` has already completed keeps its data, and the answer is `true`.
            fn complete(key: &StorageKey; owner: OwnerToken, data: Bytes, ttl: Duration) -> bool;

            /// Deletes the record, only if it belongs to `owner` and is in progress.
            fn release(key: &StorageKey; owner: OwnerToken) -> ();

            /// Reads the record.
            fn get(key: &StorageKey;) -> Option<Record>;

            /// Deletes the record in any state, only if it belongs to `owner`. Says whether it did.
            fn forget(key: &StorageKey; owner: OwnerToken) -> bool;

            /// As [`take_over`](Self::take_over), whether or not the lease has ended. Says whether the
            /// record is now `claim.owner`'s, so a repeated call answers `true` and changes nothing.
            ///
            /// A run that does not finish leaves its record with this, and a `claim.lease` of zero.
            /// The default does the same with three of the required calls.
            fn replace(claim: &Claim; previous: OwnerToken) -> bool = replace_in_three_calls;

            /// Stores `data` as the record's step at `place`, over any that is there. Says whether it
            /// did: only if the record belongs to `owner` and is in progress.
            ///
            /// Places count up from zero. A step is as large as a result at most. Once a takeover has
            /// returned, no step of the owner before may still arrive.
            fn append_step(key: &StorageKey; owner: OwnerToken, place: u32, data: Bytes) -> bool
                = unsupported;

            /// Reads steps of the record. `None` unless it belongs to `owner` and is in progress.
            fn read_steps(key: &StorageKey; owner: OwnerToken, range: StepRange) -> Option<Vec<Bytes>>
                = unsupported;

            /// Names up to `limit` records of `queue` that are [due](Claim::due), those that have
            /// been due longest first. Each is next due `hold` from now, unless it is claimed anew.
            ///
            /// A resumer asks about once a second, so this must not search. It may name a record
            /// that is no longer due. The default is an error, so that nothing is resumed.
            /// A store that has this must allow a takeover with a lease of zero.
            fn take_due(; queue: u32, limit: usize, hold: Duration) -> Vec<StorageKey> = unsupported;

            /// Reads one page of records, without holding up any other call.
            ///
            /// The pages together have every record that the query [wants](Query::wants) and that
            /// exists from the first to the last. A record may appear twice. The default is an error,
            /// so that an operator can neither list nor erase.
            fn list(query: &Query;) -> Page = unsupported;

            /// Puts a completed record of `owner`'s in place of a completed one of `previous`'s, to
            /// expire `ttl` from now. Says whether the record is now `owner`'s; if not, it changes
            /// nothing.
            ///
            /// An operator settles a spent key with this. The default is an error.
            fn amend(key: &StorageKey; previous: OwnerToken, owner: OwnerToken, data: Bytes, ttl: Duration) -> bool
                = unsupported;

            /// Checks the server's settings, for [`Idempotency::doctor`](crate::Idempotency::doctor).
            /// The default is an error, on which idem reports only its own checks.
            fn diagnose(;) -> Vec<Finding> = unsupported;
        }
    };
}

pub(crate) use with_store_calls;
