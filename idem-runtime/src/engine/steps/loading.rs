//! Reads a record's steps.

use std::collections::BTreeSet;

use bytes::Bytes;
use futures_util::future::try_join_all;

use crate::{
    engine::{attempt::Attempt, calls::Calls, encryption::KeyId},
    model::{
        Error, OwnerToken, StorageKey, StoreError,
        earlier::{self, Entry},
        record::{OldJournal, RecordData},
        steps::{EntryHead, History},
    },
    store::{RecordState, StepRange},
    support::binary::Reader,
};

pub(in crate::engine) const NO_STEPS_IN_STORE: &str = "this store keeps no steps: implement `append_step`, `read_steps` and `keeps_steps`, or `wrapped` if it wraps one that does";
const OLD_ENTRIES_AT_ONCE: u32 = 16;

#[derive(Default)]
pub(crate) struct Steps {
    pub(crate) history: History,
    /// How many entries the record has.
    pub(in crate::engine) places: u32,
    pub(crate) key_ids: BTreeSet<KeyId>,
    /// The events that only an earlier release's journal has.
    old_events: Option<Vec<u8>>,
}

/// `None` if the record is no longer `owner`'s.
pub(in crate::engine) async fn read(
    store: &Calls,
    key: &StorageKey,
    owner: OwnerToken,
    data: &RecordData,
) -> Result<Option<Steps>, StoreError> {
    let (mut steps, mut has_more) = (Steps::default(), store.keeps_steps);
    while has_more {
        let page = store.read_steps(key, owner, StepRange::From(steps.places)).await?;
        let Some(page) = page else { return Ok(None) };
        has_more = page.iter().map(Bytes::len).sum::<usize>() >= StepRange::PAGE;
        for entry in &page {
            let head = entry_head(entry)?;
            if head.birth != data.stamp.birth.0 {
                has_more = false;
                break;
            }
            if head.place != steps.places {
                return Err(StoreError::new("one of an operation's steps is missing"));
            }
            let (events, key_id) = store.encryption.read_entry(key, entry)?;
            steps.history.add_stored(&events)?;
            steps.key_ids.extend(key_id);
            steps.places += 1;
        }
    }
    if let Some(journal) = data.old_journal.as_ref().filter(|_| steps.places == 0) {
        let (events, _) = read_old(store, key, journal).await?;
        steps.history.add_stored(&Bytes::copy_from_slice(&events))?;
        steps.old_events = Some(events);
    }
    Ok(Some(steps))
}

/// For the record's new owner. Steps that an earlier release kept apart become its first entry.
pub(in crate::engine) async fn to_resume(store: &Calls, attempt: &Attempt) -> Result<Steps, Error> {
    let Attempt { key, owner, data, .. } = attempt;
    let read = read(store, key, *owner, data).await.map_err(Error::StoreUnavailable)?;
    let mut steps = read.ok_or(Error::InProgress)?;
    let Some(events) = steps.old_events.take() else { return Ok(steps) };
    if !store.keeps_steps {
        return Err(Error::NotConfigured { fix: NO_STEPS_IN_STORE });
    }
    let leaves_doubt = steps.history.step_in_doubt().is_some();
    let head = EntryHead { birth: data.stamp.birth.0, place: 0, leaves_doubt };
    let entry = store.encryption.write_entry(key, head, &events);
    match store.append_step(key, *owner, 0, entry).await.map_err(Error::StoreUnavailable)? {
        true => Ok(Steps { places: 1, ..steps }),
        false => Err(Error::InProgress),
    }
}

/// Tells from the head of the last entry, which needs no key. It also notes in `data` how long an
/// earlier release's journal is.
pub(in crate::engine) async fn is_in_doubt(
    store: &Calls,
    key: &StorageKey,
    owner: OwnerToken,
    data: &mut RecordData,
) -> Result<bool, StoreError> {
    if store.keeps_steps
        && let Some(last) =
            store.read_steps(key, owner, StepRange::Last).await?.and_then(|mut last| last.pop())
        && let head = entry_head(&last)?
        && head.birth == data.stamp.birth.0
    {
        return Ok(head.leaves_doubt);
    }
    let Some(journal) = &mut data.old_journal else { return Ok(false) };
    let (events, mut history);
    ((events, journal.entries), history) =
        (read_old(store, key, journal).await?, History::default());
    history.add_stored(&events.into())?;
    data.failed_step = history.step_in_doubt().cloned();
    Ok(data.failed_step.is_some())
}

fn entry_head(entry: &[u8]) -> Result<EntryHead, StoreError> {
    EntryHead::read(&mut Reader(entry)).ok_or_else(StoreError::unreadable)
}

/// All of the journal's events, and the number of its entries.
async fn read_old(
    store: &Calls,
    key: &StorageKey,
    journal: &OldJournal,
) -> Result<(Vec<u8>, u32), StoreError> {
    let (mut events, mut place) = (journal.events.to_vec(), 0);
    'journal: loop {
        let places = place..place + OLD_ENTRIES_AT_ONCE;
        let keys =
            Vec::from_iter(places.map(|place| earlier::entry_key(key, journal.owner, place)));
        let entries = try_join_all(Vec::from_iter(keys.iter().map(|key| store.get(key)))).await?;
        for (key, entry) in keys.iter().zip(entries) {
            let entry = entry.filter(|entry| entry.state == RecordState::Completed);
            match entry
                .map(|entry| store.encryption.read_old_entry(key, &entry.data))
                .transpose()?
            {
                Some(Entry::Events(more)) => events.extend_from_slice(&more),
                Some(Entry::Seal) | None => break 'journal,
            }
            place += 1;
        }
    }
    match place < journal.entries {
        true => Err(StoreError::new("steps that an earlier release stored have expired")),
        false => Ok((events, place)),
    }
}
