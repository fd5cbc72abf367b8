use std::time::Duration;

use clap::Args;
use idem_runtime::{Filter, RecordInfo, RunState};
use serde_json::{Value, json};

use crate::{
    arguments,
    connect::{self, StoreOptions},
    failure::{Exit, Failure},
    output::{Output, counted},
    records::span,
};

/// Count the records that each encryption key is still needed for
#[derive(Args)]
#[command(after_help = "\
Examples:
  IDEM_ENCRYPTION_KEYS=$NEW,$OLD idem keys

A key can go once no instance writes with it, and it has 0 records here. A half-done operation
never expires, so finish or settle those. The exit code is 1 if some records cannot be read.")]
pub struct Keys {
    /// Only records under this `key_prefix`
    #[arg(long, value_parser = arguments::prefix)]
    prefix: Option<String>,
}

/// The records that need one key.
#[derive(Default)]
struct Use {
    /// `None` for plain records.
    key: Option<String>,
    given_as: Option<&'static str>,
    records: u64,
    never_expire: u64,
    last_expiry: Option<Duration>,
}

impl Keys {
    pub async fn run(self, store: &StoreOptions, output: &Output) -> Result<(), Failure> {
        let mut uses =
            Vec::from_iter(connect::keys()?.iter().enumerate().map(|(place, key)| Use {
                key: Some(key.id()),
                given_as: Some(if place == 0 { "current" } else { "previous" }),
                ..Use::default()
            }));
        let filter = self.prefix.iter().fold(Filter::new(), |all, prefix| all.key_prefix(prefix));
        let (mut listing, mut unreadable) = (store.open().await?.list(filter), 0);
        let progress = output.progress("counting");
        while let Some(page) = listing.next_page().await? {
            for record in page {
                unreadable += u64::from(record.state == RunState::Unreadable);
                count(&record, &mut uses);
            }
        }
        drop(progress);

        let head = columns(["KEY", "GIVEN AS", "RECORDS", "NEVER EXPIRE", "OTHERS EXPIRE IN"]);
        let printed = match output.is_json {
            true => output.objects(uses.iter().map(Use::object)),
            false => output.lines([head].into_iter().chain(uses.iter().map(Use::row))),
        };
        if unreadable > 0 {
            return Err(Exit::Failed.because(format!(
                "{} cannot be read, and may need further keys: give all of the service's, or see \
                 `idem list --state unreadable`",
                counted(unreadable, "record")
            )));
        }
        Ok(printed?)
    }
}

fn count(record: &RecordInfo, uses: &mut Vec<Use>) {
    let is_plain = !record.is_encrypted && record.state != RunState::Unreadable;
    for key in record.encryption_keys.iter().cloned().map(Some).chain(is_plain.then_some(None)) {
        if !uses.iter().any(|known| known.key == key) {
            uses.push(Use { key: key.clone(), ..Use::default() });
        }
        for known in uses.iter_mut().filter(|known| known.key == key) {
            known.records += 1;
            known.never_expire += u64::from(record.expires_in.is_none());
            known.last_expiry = known.last_expiry.max(record.expires_in);
        }
    }
}

impl Use {
    fn row(&self) -> String {
        columns([
            self.key.as_deref().unwrap_or("plain"),
            self.given_as.unwrap_or("-"),
            &self.records.to_string(),
            &self.never_expire.to_string(),
            &self.last_expiry.map_or("-".to_owned(), span),
        ])
    }

    fn object(&self) -> Value {
        json!({
            "key": self.key,
            "given_as": self.given_as,
            "records": self.records,
            "never_expire": self.never_expire,
            "others_expire_in_seconds": self.last_expiry.map(|left| left.as_secs()),
        })
    }
}

fn columns([key, given_as, records, never_expire, last_expiry]: [&str; 5]) -> String {
    format!("{key:8}  {given_as:8}  {records:10}  {never_expire:12}  {last_expiry}")
}
