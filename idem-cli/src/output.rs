//! All that reaches the terminal. Stored text gets there as text, never as a control code.

use std::{
    fmt::Write as _,
    io::{self, Write},
    time::Duration,
};

use indicatif::{ProgressBar, ProgressFinish};
use serde_json::Value;

#[derive(Clone)]
pub struct Output {
    pub is_json: bool,
    /// It draws only on a terminal.
    progress: ProgressBar,
}

/// The progress line shows until this is dropped.
pub struct Progress<'a>(&'a ProgressBar);

/// Standard error, for lines that are written while a progress line may be showing.
pub struct BesideProgress(ProgressBar);

impl Output {
    pub fn new(is_json: bool) -> Self {
        Self { is_json, progress: ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear) }
    }

    pub fn lines(&self, lines: impl IntoIterator<Item = impl AsRef<str>>) -> io::Result<()> {
        self.print(lines.into_iter().map(|line| as_text(line.as_ref()) + "\n").collect())
    }

    pub fn objects(&self, objects: impl IntoIterator<Item = Value>) -> io::Result<()> {
        // JSON itself escapes only the first 32 characters. The others can only be in a string.
        let escape = |c, out: &mut String| write!(out, "\\u{:04x}", c as u32).unwrap_or_default();
        let lines = objects.into_iter().map(|object| escaped(&object.to_string(), escape) + "\n");
        self.print(lines.collect())
    }

    /// One outcome, in whichever form was asked for.
    pub fn outcome(&self, line: &str, object: Value) -> io::Result<()> {
        if self.is_json { self.objects([object]) } else { self.lines([line]) }
    }

    fn print(&self, text: String) -> io::Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        self.progress.suspend(|| io::stdout().write_all(text.as_bytes()))
    }

    pub fn progress(&self, message: &'static str) -> Progress<'_> {
        self.progress.reset();
        self.progress.set_message(message);
        self.progress.enable_steady_tick(Duration::from_millis(120));
        Progress(&self.progress)
    }

    pub fn beside_progress(&self) -> BesideProgress {
        BesideProgress(self.progress.clone())
    }
}

impl Progress<'_> {
    pub fn say(&self, message: String) {
        self.0.set_message(message);
    }
}

impl Drop for Progress<'_> {
    fn drop(&mut self) {
        self.0.disable_steady_tick();
        self.0.finish_and_clear();
    }
}

impl Write for BesideProgress {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.suspend(|| complain(String::from_utf8_lossy(line).trim_end()));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A line on standard error. If that is closed, there is nobody to tell.
pub fn complain(line: &str) {
    writeln!(io::stderr(), "{}", as_text(line)).ok();
}

/// `3 records`, or `1 record`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn as_text(text: &str) -> String {
    escaped(text, |c, out| out.extend(c.escape_default()))
}

fn escaped(text: &str, escape: impl Fn(char, &mut String)) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        let turns_or_breaks_the_line = matches!(
            c,
            '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
        );
        if c.is_control() || turns_or_breaks_the_line { escape(c, &mut out) } else { out.push(c) }
    }
    out
}
