use clap::Args;
use serde_json::json;

use crate::{connect::StoreOptions, failure::Failure, output::Output, records::Named};

/// Hand a parked or unfinished operation to the service's resumer now, with a fresh allowance
#[derive(Args)]
#[command(after_help = "\
Examples:
  idem list --state parked
  idem resume RECORD

Check first that its providers still remember its keys, which many do for only 24 hours. If they
do not, a step that has no recorded result may act twice.")]
pub struct Resume {
    #[command(flatten)]
    named: Named,
}

impl Resume {
    pub async fn run(self, store: &StoreOptions, output: &Output) -> Result<(), Failure> {
        let idem = store.open().await?;
        idem.resume(&self.named.find(&idem, output).await?.id()).await?;
        Ok(output.outcome("due: the service's resumer runs it next", json!({ "due": true }))?)
    }
}
