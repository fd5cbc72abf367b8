//! Tells the database that has the records from any other.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use super::{
    connections::{Connections, Lane},
    rows,
    session::Limits,
};
use crate::{store::StoreError, support::lock};

/// Any role may read this. Names and object ids would not do: two servers can have the same.
pub(super) const EXPRESSION: &str = "current_database() || ' ' || \
    (extract(epoch FROM pg_postmaster_start_time()) * 1000000)::int8";
const TIME_LIMIT: Duration = Duration::from_secs(1);

pub(super) struct Identity {
    connections: Arc<Connections>,
    known: Mutex<Option<String>>,
}

impl Identity {
    pub(super) fn new(connections: Arc<Connections>) -> Self {
        Self { connections, known: Mutex::default() }
    }

    /// The value of [`EXPRESSION`] on the store's own connections, as an SQL literal.
    pub(super) async fn get(&self) -> Result<String, StoreError> {
        if let Some(known) = lock(&self.known).clone() {
            return Ok(known);
        }
        // A standby refuses to begin a write, and its connection is replaced.
        let ask = || format!("SELECT txid_current(), quote_literal({EXPRESSION}) AS id");
        let rows = self.connections.send(Lane::Ordinary, Limits::of(TIME_LIMIT), ask).await?;
        let identity = rows::text(rows.first().ok_or_else(StoreError::unreadable)?, "id")?;
        Ok(lock(&self.known).insert(identity.to_owned()).clone())
    }

    pub(super) fn forget(&self) {
        *lock(&self.known) = None;
    }
}
