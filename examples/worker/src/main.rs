//! A worker on a queue that delivers at least once. Each invoice is mailed once all the same.

use std::collections::VecDeque;

use idem_runtime::{Error, Idempotency, MemoryStore, RunError};
use serde::Serialize;

#[derive(Clone, Serialize)]
struct Invoice {
    number: u32,
    amount: u64,
}

#[derive(Clone)]
struct Message {
    id: &'static str,
    invoice: Invoice,
}

/// Stands in for a mail service that is down for its first call.
#[derive(Default)]
struct Mailer {
    calls: u32,
}

#[derive(Debug)]
struct MailerIsDown;

impl Mailer {
    async fn send(
        &mut self,
        invoice: &Invoice,
        _idempotency_key: String,
    ) -> Result<String, MailerIsDown> {
        self.calls += 1;
        if self.calls == 1 {
            return Err(MailerIsDown);
        }
        Ok(format!("mail {} for invoice {}", self.calls - 1, invoice.number))
    }
}

#[tokio::main]
async fn main() {
    let job = Idempotency::new(MemoryStore::new()).job("mail-invoice");
    let mut mailer = Mailer::default();

    let message = |id, number, amount| Message { id, invoice: Invoice { number, amount } };
    // The second message comes again because its acknowledgement was lost. The last reuses its id.
    let mut queue = VecDeque::from([
        message("m1", 1, 500),
        message("m2", 2, 900),
        message("m2", 2, 900),
        message("m2", 3, 100),
    ]);

    while let Some(message) = queue.pop_front() {
        let Message { id, invoice } = &message;
        let outcome = job
            .run(id, invoice, |operation| mailer.send(invoice, operation.downstream_key("mail")))
            .await;
        match outcome {
            Ok(output) if output.replayed => println!("{id}: already done as {}", output.value),
            Ok(output) => println!("{id}: sent {}", output.value),
            Err(
                RunError::Work(MailerIsDown)
                | RunError::Idempotency(Error::InProgress | Error::StoreUnavailable(_)),
            ) => {
                println!("{id}: not done, so it goes back on the queue");
                queue.push_back(message);
            }
            Err(RunError::Idempotency(error)) => println!("{id}: set aside as {}", error.code()),
        }
    }
}
