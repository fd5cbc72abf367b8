//! Starts the `node` program: one instance of a service, in a process of its own.

use std::{
    net::SocketAddr,
    path::PathBuf,
    process::{Command, Stdio},
    time::Duration,
};

use crate::process::{Process, free_port};

#[derive(Clone)]
pub struct NodeSettings {
    pub program: &'static str,
    pub store: String,
    pub lease: Duration,
    pub store_timeout: Duration,
    /// Every run of `/work` appends its key here, as a line.
    pub journal: PathBuf,
    /// The certificate to trust in place of the system's.
    pub trusted_root: Option<PathBuf>,
}

pub struct Node {
    pub address: SocketAddr,
    process: Option<Process>,
    settings: NodeSettings,
}

impl NodeSettings {
    pub fn start(&self) -> Node {
        let mut node = Node {
            address: ([127, 0, 0, 1], free_port()).into(),
            process: None,
            settings: self.clone(),
        };
        node.restart();
        node
    }

    pub fn runs_of(&self, key: &str) -> usize {
        std::fs::read_to_string(&self.journal)
            .unwrap_or_default()
            .lines()
            .filter(|line| *line == key)
            .count()
    }
}

impl Node {
    pub fn process(&self) -> &Process {
        self.process.as_ref().expect("the node is running")
    }

    /// Sends SIGKILL.
    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn restart(&mut self) {
        self.kill();
        let NodeSettings { program, store, lease, store_timeout, journal, trusted_root } =
            &self.settings;
        let mut command = Command::new(program);
        command.arg(self.address.to_string()).arg(store).arg(journal).stdin(Stdio::null());
        command.args([lease, store_timeout].map(|duration| duration.as_millis().to_string()));
        command.envs(trusted_root.iter().map(|root| ("SSL_CERT_FILE", root)));
        self.process = Some(Process::serving(&mut command).0);
    }
}
