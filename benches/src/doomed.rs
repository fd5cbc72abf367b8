//! Leaves operations half done, in a process of its own that is then killed.

use std::{
    env,
    future::pending,
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use crate::{backlog, recovery};

const VARIABLE: &str = "IDEM_BENCH_DOOMED";

/// Returns once the process has done `work` on the store at `url`, and has been killed.
pub fn run(work: &str, url: &str) {
    let mut command = Command::new(env::current_exe().unwrap());
    let mut child = command.env(VARIABLE, work).arg(url).stdout(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(child.stdout.take().unwrap()).lines().next();
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(line.is_some(), "the process for {work} failed");
}

/// Never returns in such a process.
pub fn take_over_if_asked() {
    let (Ok(work), Some(url)) = (env::var(VARIABLE), env::args().nth(1)) else { return };
    crate::every_core().block_on(async {
        match &*work {
            "jobs" => recovery::begin_jobs(&url).await,
            "workflows" => recovery::begin_workflows(&url).await,
            _ => backlog::pile_up(&url).await,
        }
        println!("ready");
        pending().await
    })
}
