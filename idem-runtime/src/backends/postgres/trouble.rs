//! What an error from Postgres says about trying again.

use std::{error::Error, iter};

use crate::store::StoreError;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Trouble {
    /// Someone else has a row.
    Locked,
    /// The statement passed its timeout.
    Slow,
    /// The statement was refused over what a row holds, so it may work for other keys.
    BadRow,
    MissingTable,
    /// The role may not do this, or the server cannot. The credentials may have been replaced.
    NotAllowed,
    /// Anything else may be this connection's alone: it is dead, or leads to a standby.
    Connection,
}

impl Trouble {
    pub(super) fn of(error: &StoreError) -> Self {
        let code = error.sqlstate().unwrap_or_default();
        match (code, code.get(..2)) {
            ("55P03" | "40P01" | "40001", _) => Self::Locked,
            ("57014", _) => Self::Slow,
            ("42P01" | "42703", _) => Self::MissingTable,
            ("42501" | "42883" | "0A000", _) => Self::NotAllowed,
            (_, Some("22" | "23" | "54" | "P0" | "XX")) => Self::BadRow,
            _ => Self::Connection,
        }
    }

    /// `None` for an error that did not come from the server.
    pub(super) fn behind(error: &StoreError) -> Option<Self> {
        error.sqlstate().map(|_| Self::of(error))
    }

    pub(super) fn calls_for_new_connection(self) -> bool {
        matches!(self, Self::NotAllowed | Self::Connection)
    }
}

/// The server's message echoes a value in any language, so a statement can fail with `text` as its sign.
pub(super) fn mentions(error: &(dyn Error + 'static), text: &str) -> bool {
    iter::successors(Some(error), |error| (*error).source())
        .any(|error| error.to_string().contains(text))
}
