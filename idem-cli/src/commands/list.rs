use std::time::Duration;

use clap::Args;
use idem_runtime::{Filter, RecordInfo, RunState};

use crate::{
    arguments,
    caller::Caller,
    connect::StoreOptions,
    failure::Failure,
    output::{Output, complain, counted},
    records,
};

/// List records, in no order
#[derive(Args)]
#[command(after_help = "\
Examples:
  idem list --state in-doubt
  idem list --state parked
  idem list --state unfinished --older-than 10m
  idem list --scope 42 --json")]
pub struct List {
    /// Only records in this state: running, unfinished (with those in doubt or parked), in-doubt,
    /// parked, failed, spent, completed or unreadable
    #[arg(long)]
    state: Option<RunState>,

    /// Only records whose request first came at least this long ago, such as 10m or 2h
    #[arg(long, value_name = "AGE", value_parser = humantime::parse_duration)]
    older_than: Option<Duration>,

    /// Only records under this `key_prefix`
    #[arg(long, value_parser = arguments::prefix)]
    prefix: Option<String>,

    #[command(flatten)]
    caller: Caller,
}

impl List {
    pub async fn run(self, store: &StoreOptions, output: &Output) -> Result<(), Failure> {
        let (mut listing, mut count) = (store.open().await?.list(self.filter()), 0);
        let progress = output.progress("listing");
        while let Some(page) = listing.next_page().await? {
            if output.is_json {
                output.objects(page.iter().map(records::object))?;
            } else {
                let head = columns(["RECORD", "STATE", "AGE", "STATUS", "ROUTE OR JOB"]);
                let head = Some(head).filter(|_| count == 0 && !page.is_empty());
                output.lines(head.into_iter().chain(page.iter().map(row)))?;
            }
            count += page.len() as u64;
            progress.say(format!("listing: {} so far", counted(count, "record")));
        }
        drop(progress);
        if count == 0 && !output.is_json {
            complain("no records");
        }
        Ok(())
    }

    fn filter(&self) -> Filter {
        let mut filter = Filter::new().older_than(self.older_than.unwrap_or_default());
        if let Some(state) = self.state {
            filter = filter.state(state);
        }
        if let Some(scope) = self.caller.id() {
            filter = filter.scope(scope);
        }
        self.prefix.iter().fold(filter, |filter, prefix| filter.key_prefix(prefix))
    }
}

fn row(record: &RecordInfo) -> String {
    columns([
        &records::logged_id(&record.storage_key),
        &records::state_text(record),
        &records::span(record.age),
        &record.status.map_or("-".to_owned(), |status| status.to_string()),
        record.route.as_deref().or(record.job.as_deref()).unwrap_or("-"),
    ])
}

/// The widths are fixed, since rows are printed before the rest are known.
fn columns([record, state, age, status, name]: [&str; 5]) -> String {
    format!("{record:64}  {state:23}  {age:9}  {status:6}  {name}")
}
