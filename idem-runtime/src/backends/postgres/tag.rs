//! How one session finds another in `pg_stat_activity`.

use std::fmt;

use crate::store::OwnerToken;

/// A handler's transaction has it in its `application_name`. The store's own connections have it in
/// a comment before each query.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Tag(OwnerToken);

/// The server's side of a connection.
#[derive(Clone, Copy)]
pub(super) struct Backend {
    pub(super) tag: Tag,
    /// It serves nobody else, even between transactions.
    pub(super) is_direct: bool,
}

impl Tag {
    pub(super) fn random() -> Self {
        Self(OwnerToken::random())
    }

    pub(super) fn of_transaction(holder: OwnerToken) -> Self {
        Self(holder)
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "idem {}", self.0)
    }
}
