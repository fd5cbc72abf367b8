//! Child processes that end with the test that started them.

use std::{
    io::{BufRead, BufReader},
    net::{SocketAddr, TcpListener},
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};

pub struct Process {
    child: Child,
    /// Ends the child when its input closes, which also happens if this process dies or if the
    /// child is kept in a `static`.
    watchdog: Child,
    ending: Signal,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        Self::start_ending_with(Signal::KILL, command)
    }

    pub fn start_ending_with(ending: Signal, command: &mut Command) -> Self {
        let child = command
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {:?}: {error}", command.get_program()));
        let script = format!("read _; kill -{} {}", ending.as_raw(), child.id());
        Self { child, watchdog: on_exit(&script, ""), ending }
    }

    /// Starts a server, and reads its address from the first line that has a loopback URL.
    pub fn serving(command: &mut Command) -> (Self, SocketAddr) {
        let mut process = Self::start(command.stdout(Stdio::piped()));
        let mut lines =
            BufReader::new(process.child.stdout.take().unwrap()).lines().map_while(Result::ok);
        let address = lines
            .find_map(|line| line.split_once("http://")?.1.split(['/', ' ']).next()?.parse().ok());
        // A full pipe would block the server.
        std::thread::spawn(move || lines.for_each(drop));
        (process, address.expect("the server ended before it printed its address"))
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.watchdog.kill().ok();
        self.watchdog.wait().ok();
        kill_process(Pid::from_child(&self.child), self.ending).ok();
        self.child.wait().ok();
    }
}

/// A shell that runs `script` with `argument` as `$0`. Its `read` returns when this process ends.
pub fn on_exit(script: &str, argument: impl AsRef<std::ffi::OsStr>) -> Child {
    let mut shell = Command::new("sh");
    shell
        .args(["-c", script])
        .arg(argument)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    shell.spawn().unwrap()
}

/// Below the range that outgoing connections draw from, so that a server can restart on its port.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    loop {
        let port = (11_000
            + (std::process::id() % 100 * 200 + TAKEN.fetch_add(1, Relaxed)) % 20_000)
            as u16;
        if TcpListener::bind(("127.0.0.1", port)).is_ok() {
            return port;
        }
    }
}

#[track_caller]
pub fn output_of(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("cannot start {:?}: {error}", command.get_program()));
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(
        output.status.success(),
        "{command:?} failed: {text}{}",
        String::from_utf8_lossy(&output.stderr)
    );
    text
}
