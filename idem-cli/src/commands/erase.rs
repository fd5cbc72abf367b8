use std::collections::BTreeMap;

use clap::Args;
use idem_runtime::{Erased, Filter, Idempotency, ScopeId};
use serde_json::json;

use crate::{
    arguments,
    caller::Caller,
    connect::StoreOptions,
    failure::{Exit, Failure},
    output::{Output, complain, counted},
    question::confirm,
    records::logged_id,
};

/// Delete all of one caller's records and steps
#[derive(Args)]
#[command(mut_group("caller", |group| group.required(true)))]
#[command(after_help = r#"Examples:
  idem erase --scope 42
  idem erase --principal '[7,"alice"]' --prefix billing --yes

A request whose record is gone runs again if it is retried, so lock the caller out first.
Keys that are running are skipped and listed, and the exit code is then 4."#)]
pub struct Erase {
    /// The service's `key_prefix`
    #[arg(long, default_value = "idempotency", value_parser = arguments::prefix)]
    prefix: String,

    /// Erase under every prefix, also those of other services in the same store
    #[arg(long, conflicts_with = "prefix")]
    every_prefix: bool,

    /// Do not ask first
    #[arg(long, short)]
    yes: bool,

    #[command(flatten)]
    caller: Caller,
}

impl Erase {
    pub async fn run(self, store: &StoreOptions, output: &Output) -> Result<(), Failure> {
        let scope = self.caller.id().ok_or_else(|| Exit::Usage.because("name the caller"))?;
        let idem = store.open().await?;
        let mut count = 0;
        for (prefix, records) in count_by_prefix(&idem, scope, output).await? {
            if self.every_prefix || prefix == self.prefix {
                count += records;
            } else {
                let records = counted(records, "record");
                complain(&format!("note: this leaves {records} under --prefix {prefix}"));
            }
        }
        if count == 0 {
            complain(
                r#"note: no record has this scope here; 42, '"42"' and --principal 42 differ"#,
            );
        } else if !self.yes {
            confirm(&format!("Erase {} of the scope {scope}?", counted(count, "record")))?;
        }

        let progress = output.progress("erasing");
        let erase = idem.erase(scope).key_prefix(&self.prefix).on_progress(|erased| {
            progress.say(format!("erasing: {} of {count}", erased.records));
        });
        let erased = if self.every_prefix { erase.every_prefix() } else { erase }.await?;
        drop(progress);
        report(&erased, output)
    }
}

async fn count_by_prefix(
    idem: &Idempotency,
    scope: ScopeId,
    output: &Output,
) -> Result<BTreeMap<String, u64>, Failure> {
    let (mut listing, mut counts) = (idem.list(Filter::new().scope(scope)), BTreeMap::new());
    let progress = output.progress("counting");
    while let Some(page) = listing.next_page().await? {
        for record in page {
            *counts.entry(record.storage_key.prefix().to_owned()).or_default() += 1;
        }
        progress.say(format!("counting: {} so far", counts.values().sum::<u64>()));
    }
    Ok(counts)
}

fn report(erased: &Erased, output: &Output) -> Result<(), Failure> {
    let running = Vec::from_iter(erased.running.iter().map(logged_id));
    let printed = if output.is_json {
        output.objects([json!({ "records": erased.records, "running": running })])
    } else {
        let total = format!("erased {}", counted(erased.records, "record"));
        let skipped = running.iter().map(|record| format!("still running: {record}"));
        output.lines([total].into_iter().chain(skipped))
    };
    if !running.is_empty() {
        let skipped = counted(running.len() as u64, "running key");
        return Err(Exit::Refused.because(format!("skipped {skipped}: erase again later")));
    }
    Ok(printed?)
}
