//! Reads the rows that the store's statements return.

use crate::store::{OwnerToken, Record, RecordState, StoreError, postgres_client};

pub(super) type Row = Box<dyn postgres_client::Row>;

pub(super) enum Found {
    Whole(Record),
    /// Its data is large, and was left out.
    Large {
        owner: OwnerToken,
        state: RecordState,
    },
}

pub(super) fn text<'a>(row: &'a Row, column: &str) -> Result<&'a str, StoreError> {
    row.text(column)?.ok_or_else(StoreError::unreadable)
}

/// A boolean is `t` in a simple query's row, and `true` where it was cast to text.
pub(super) fn is_true(row: &Row, column: &str) -> Result<bool, StoreError> {
    Ok(text(row, column)?.starts_with('t'))
}

pub(super) fn owner(row: &Row) -> Result<OwnerToken, StoreError> {
    let bytes = hex::decode_to_array(text(row, "owner")?);
    bytes.map(OwnerToken::from_bytes).map_err(|_| StoreError::unreadable())
}

pub(super) fn holding(row: &Row) -> Result<(&str, OwnerToken), StoreError> {
    Ok((text(row, "key")?, owner(row)?))
}

pub(super) fn found(row: &Row) -> Result<Found, StoreError> {
    let lease_has_ended = row.text("lease_has_ended")?.map(|has_ended| has_ended.starts_with('t'));
    let state = lease_has_ended.map_or(RecordState::Completed, RecordState::in_progress);
    let owner = owner(row)?;
    Ok(match row.text("data")? {
        Some(data) => {
            Found::Whole(Record::new(owner, state, hex::decode(data).map_err(StoreError::new)?))
        }
        None => Found::Large { owner, state },
    })
}
