//! Asks before an act that cannot be undone.

use std::io::{self, IsTerminal, Write};

use crate::{
    failure::{Exit, Failure},
    output::as_text,
};

pub fn confirm(question: &str) -> Result<(), Failure> {
    if !io::stdin().is_terminal() {
        return Err(Exit::Refused.because(format!("{question} To do so from a script, add --yes.")));
    }
    write!(io::stderr(), "{} [y/N] ", as_text(question)).ok();
    let answer = io::stdin().lines().next().and_then(Result::ok).unwrap_or_default();
    match answer.trim().to_ascii_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Exit::Refused.because("nothing was changed")),
    }
}
