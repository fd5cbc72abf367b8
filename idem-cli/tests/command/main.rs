//! The built command, as an operator uses it.

mod behaviour;
mod erasing;
mod on_call;
mod runbook;

use std::process::{Command, Stdio};

use serde_json::Value;

#[derive(Debug)]
struct Ran {
    code: i32,
    out: String,
    err: String,
}

fn command(store: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_idem"));
    command.env("IDEM_STORE", store).env_remove("IDEM_LOG").env_remove("IDEM_ENCRYPTION_KEYS");
    command.args(arguments).stdin(Stdio::null());
    command
}

/// The test's own service goes on running meanwhile.
async fn run(mut command: Command) -> Ran {
    let output = tokio::task::spawn_blocking(move || command.output()).await.unwrap().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    Ran { code: output.status.code().unwrap(), out, err }
}

async fn idem(store: &str, arguments: &[&str]) -> Ran {
    run(command(store, arguments)).await
}

impl Ran {
    /// It has this exit code, and has printed this somewhere.
    #[track_caller]
    fn assert(&self, code: i32, text: &str) -> &Self {
        assert!(self.code == code && self.has(text), "expected {code} and {text:?}: {self:#?}");
        self
    }

    fn has(&self, text: &str) -> bool {
        self.out.contains(text) || self.err.contains(text)
    }

    #[track_caller]
    fn objects(&self) -> Vec<Value> {
        self.assert(0, "").out.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}
