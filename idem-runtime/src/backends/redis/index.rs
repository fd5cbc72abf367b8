//! The index of open records: one sorted set, so that finding them needs no scan.
//!
//! No command has two keys, so the index cannot change together with a record. Instead each claim
//! adds a member of its own beforehand, and takes it out afterwards. A member whose record is not
//! its owner's means nothing, and a listing removes it once no claim can still be on its way.

use std::time::{Duration, SystemTime};

use futures_util::{StreamExt, TryStreamExt, stream};
use redis::Value;

use super::{
    RedisStore,
    script::{Action, SetAction, Target},
};
use crate::{
    store::{Claim, Listed, OwnerToken, Page, Query, StorageKey, StoreError},
    support::{binary::from_hex, task},
};

/// Sorts first. It says that a scan has added the records of releases that kept no index.
const IS_WHOLE: &str = "whole";
const STALE_AFTER: Duration = Duration::from_mins(10);
const BACKGROUND_TIMEOUT: Duration = Duration::from_secs(10);
/// They queue with requests' calls, so few at a time.
pub(super) const READS_AT_ONCE: usize = 64;
pub(super) const CURSOR: &str = "index:";

pub(super) fn member(key: &StorageKey, owner: OwnerToken) -> String {
    format!("{key} {owner}")
}

pub(super) fn holding(member: &str) -> Option<(StorageKey, OwnerToken)> {
    let (key, owner) = member.split_once(' ')?;
    Some((key.parse().ok()?, OwnerToken::from_bytes(from_hex(owner)?)))
}

/// A member's score is when it was added, in microseconds.
fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64
}

/// Whether the server refused a write for want of memory, and so has not made it.
pub(super) fn is_full(error: &StoreError) -> bool {
    error.to_string().contains("maxmemory")
}

impl RedisStore {
    pub(super) async fn on_set(&self, set: Target, action: SetAction) -> Result<Value, StoreError> {
        let reply = self.send_to(set.clone(), Action::OnSet(action)).await;
        reply.map_err(|error| StoreError::context(format!("cannot use the index `{set}`"), error))
    }

    async fn add_member(&self, score: u64, member: String) -> Result<(), StoreError> {
        match self.on_set(Target::Index, SetAction::Add { score, member: member.clone() }).await {
            Err(error) if is_full(&error) => self
                .on_set(Target::Index, SetAction::AddEvenIfFull { score, member })
                .await
                .map(drop),
            added => added.map(drop),
        }
    }

    pub(super) async fn index(&self, claim: &Claim) -> Result<(), StoreError> {
        match claim.state.is_open() {
            true => self.add_member(now(), member(&claim.key, claim.owner)).await,
            false => Ok(()),
        }
    }

    /// For a record that expires by itself, so that nothing is lost if the index lacks it.
    pub(super) fn index_later(&self, claim: &Claim) {
        if claim.state.is_open() {
            self.later(
                Target::Index,
                SetAction::Add { score: now(), member: member(&claim.key, claim.owner) },
            );
        }
    }

    pub(super) fn unindex_later(&self, key: &StorageKey, owner: OwnerToken) {
        self.later(Target::Index, SetAction::Remove(member(key, owner)));
    }

    pub(super) fn later(&self, set: Target, action: SetAction) {
        let store = self.clone();
        task::spawn(async move {
            if let Ok(Err(error)) =
                tokio::time::timeout(BACKGROUND_TIMEOUT, store.on_set(set, action)).await
            {
                tracing::debug!(%error, "cannot update the index");
            }
        });
    }

    /// Adds what a scan for open records has found. After its last page, none is needed again.
    pub(super) async fn note_scanned(&self, query: &Query, page: &Page) -> Result<(), StoreError> {
        for Listed { key, record, .. } in &page.records {
            if query.wants(key, record.state, &record.data) {
                self.add_member(now(), member(key, record.owner)).await?;
            }
        }
        match page.next {
            None => self.add_member(0, IS_WHOLE.to_owned()).await,
            Some(_) => Ok(()),
        }
    }

    /// `None` if it takes a scan.
    pub(super) async fn open_page(
        &self,
        query: &Query,
        from: Option<&str>,
    ) -> Result<Option<Page>, StoreError> {
        let count = query.limit.max(2);
        let read = SetAction::Read { from: from.unwrap_or("0").to_owned(), count };
        let mut members: Vec<(String, f64)> =
            redis::from_redis_value(self.on_set(Target::Index, read).await?)
                .map_err(StoreError::new)?;
        if from.is_none() && members.first().is_none_or(|(first, _)| first != IS_WHOLE) {
            return Ok(None);
        }
        // The next page begins with all members that have this page's last score.
        let next = members.last().map(|(_, score)| *score).filter(|_| members.len() >= count);
        let next = next.map(|last| if members[0].1 == last { last + 1.0 } else { last });
        members.retain(|(_, score)| next.is_none_or(|next| *score < next));

        let look = async |(member, score): (String, f64)| {
            let Some((key, owner)) = holding(&member) else { return Ok(None) };
            let listed = self.peek(key, true).await?.filter(|listed| listed.record.owner == owner);
            if listed.is_none() && score as u64 + (STALE_AFTER.as_micros() as u64) < now() {
                self.later(Target::Index, SetAction::Remove(member));
            }
            Ok::<_, StoreError>(listed)
        };
        let looks = Vec::from_iter(members.into_iter().map(look));
        let found: Vec<_> = stream::iter(looks).buffered(READS_AT_ONCE).try_collect().await?;
        Ok(Some(Page::new(
            found.into_iter().flatten().collect(),
            next.map(|next| format!("{CURSOR}{next}")),
        )))
    }
}
