//! Claims and completions, many to a round trip and a commit.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use super::{database::Database, statements};
use crate::store::{
    Claim, Claimed, RecordState, StoreError,
    batch::{Executor, Pace},
    transaction::Completion,
};

/// Planning and committing a batch cost far more than a turn of the tasks that are ready to run.
const PACE: Pace = Pace { lanes: 2, backlog: 32, yields_first: true };

pub(super) struct Claims(pub(super) Arc<Database>);

impl Executor for Claims {
    type Call = Claim;
    /// One damaged record fails only its own claim.
    type Reply = Result<Claimed, StoreError>;
    const PACE: Pace = PACE;

    fn size(claim: &Claim) -> usize {
        claim.data.len()
    }

    async fn execute(&self, claims: &[Claim]) -> Result<Vec<Self::Reply>, StoreError> {
        let tables = &self.0.tables;
        let mut rows = self.0.query(tables.claim(claims)).await?;
        // Only in the seconds between a record's expiry and its sweep. Winners find themselves.
        if rows.iter().any(statements::has_expired) {
            rows =
                self.0.query(format!("{}; {}", tables.clear(claims), tables.claim(claims))).await?;
            rows.retain(|row| !statements::has_expired(row));
        }
        let by_key = rows.iter().map(|row| Ok((statements::key(row)?, row)));
        let by_key: HashMap<_, _> = by_key.collect::<Result<_, StoreError>>()?;
        let answer = |claim: &Claim| {
            // A racer has just inserted the row, or it has expired and is locked.
            let Some(row) = by_key.get(claim.key.to_string().as_str()) else {
                return Ok(Claimed::Contended);
            };
            let record = statements::record(row)?;
            let has_won = record.owner == claim.owner && record.state != RecordState::Completed;
            Ok(if has_won { Claimed::Won } else { Claimed::Taken(record) })
        };
        Ok(claims.iter().map(answer).collect())
    }
}

pub(super) struct Completions(pub(super) Arc<Database>);

impl Executor for Completions {
    type Call = Completion;
    type Reply = bool;
    const PACE: Pace = PACE;

    fn size(completion: &Completion) -> usize {
        completion.data.len()
    }

    async fn execute(&self, completions: &[Completion]) -> Result<Vec<bool>, StoreError> {
        let rows = self.0.query(self.0.tables.complete(completions)).await?;
        let owners: HashSet<_> = rows.iter().map(statements::owner).collect::<Result<_, _>>()?;
        Ok(completions.iter().map(|completion| owners.contains(&completion.owner)).collect())
    }
}
