//! Listing records.

use std::{fmt, time::Duration};

use super::info::RecordInfo;
use crate::{
    engine::{Inspection, Pages},
    model::{OperatorError, Prefix, RunState, identity::ScopeId},
    service::Idempotency,
    store::{Listed, Query, RecordState},
};

/// Which records [`Idempotency::list`] gives. The default is all of them, under every prefix.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Filter {
    state: Option<RunState>,
    scope: Option<ScopeId>,
    older_than: Duration,
    prefix: Option<Prefix>,
}

impl Filter {
    /// Every record.
    pub fn new() -> Self {
        Self::default()
    }

    /// Only records in this state. `Unfinished` includes those that are in doubt or parked, and a
    /// record that cannot be read is listed under any state that it may be in.
    pub fn state(self, state: RunState) -> Self {
        Self { state: Some(state), ..self }
    }

    /// Only one caller's records.
    pub fn scope(self, scope: impl Into<ScopeId>) -> Self {
        Self { scope: Some(scope.into()), ..self }
    }

    /// Only records whose request first claimed its key at least this long ago.
    pub fn older_than(self, age: Duration) -> Self {
        Self { older_than: age, ..self }
    }

    /// Only records under this `key_prefix`.
    ///
    /// # Panics
    ///
    /// Unless it is 1 to 128 ASCII letters, digits and `-_.:/`.
    #[track_caller]
    pub fn key_prefix(self, prefix: &str) -> Self {
        Self { prefix: Some(Prefix::new(prefix)), ..self }
    }

    fn query(&self) -> Query {
        Query {
            prefix: self.prefix.clone(),
            scope: self.scope.map(|scope| scope.0),
            ..Query::in_state(self.state)
        }
    }

    /// As far as the store's own view tells, which spares reading the steps of other records.
    fn may_admit(&self, Listed { record, .. }: &Listed) -> bool {
        let is_running = record.state == RecordState::Leased;
        let fits =
            |asked| asked == RunState::Unreadable || (asked == RunState::Running) == is_running;
        !Inspection::is_hidden(record) && self.state.is_none_or(fits)
    }

    fn admits(&self, record: &RecordInfo) -> bool {
        use RunState as Is;
        let is_in_state = self.state.is_none_or(|asked| match record.state {
            Is::InDoubt | Is::Parked if asked == Is::Unfinished => true,
            Is::Unreadable if asked.is_open() => true,
            state => state == asked,
        });
        // A record whose head cannot be read has no known age.
        let has_no_age = record.state == Is::Unreadable && record.age.is_zero();
        is_in_state && (record.age >= self.older_than || has_no_age)
    }
}

/// The pages of [`Idempotency::list`]. It holds nothing open in the store between them.
pub struct Listing {
    idem: Idempotency,
    filter: Filter,
    pages: Pages,
}

impl Listing {
    /// The next 1,000 records at most, in no order, or `None` after the last. A page can be empty.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](OperatorError::Unsupported) if the store cannot list, or the store's failure.
    /// A further call then tries the same page again.
    pub async fn next_page(&mut self) -> Result<Option<Vec<RecordInfo>>, OperatorError> {
        let (engine, mut pages) = (&self.idem.0.engine, self.pages.clone());
        let Some(page) = pages.next(engine).await? else { return Ok(None) };
        let mut records = Vec::new();
        for listed in page {
            if !self.filter.may_admit(&listed) {
                continue;
            }
            let Some(inspection) = engine.inspect_listed(&listed).await? else { continue };
            let record = match inspection {
                Ok(inspection) => RecordInfo::of(listed.key, Some(listed.expires_in), &inspection),
                Err(_) => RecordInfo::unreadable(listed.key, Some(listed.expires_in)),
            };
            records.extend(Some(record).filter(|record| self.filter.admits(record)));
        }
        self.pages = pages;
        Ok(Some(records))
    }
}

impl fmt::Debug for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listing").field("filter", &self.filter).finish_non_exhaustive()
    }
}

impl Idempotency {
    /// Lists records a page at a time, without holding up requests.
    ///
    /// ```
    /// use idem_runtime::{Filter, Idempotency, OperatorError, RunState};
    ///
    /// async fn report(idem: &Idempotency) -> Result<(), OperatorError> {
    ///     let mut listing = idem.list(Filter::new().state(RunState::InDoubt));
    ///     while let Some(page) = listing.next_page().await? {
    ///         for record in page {
    ///             println!("{} on {:?}, for {:?}", record.storage_key, record.route, record.age);
    ///         }
    ///     }
    ///     Ok(())
    /// }
    /// ```
    ///
    /// It is no snapshot. A record that changes meanwhile may be left out, and Redis may give one twice.
    pub fn list(&self, filter: Filter) -> Listing {
        Listing { idem: self.clone(), pages: Pages::new(filter.query()), filter }
    }
}
