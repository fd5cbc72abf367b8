//! What the attribute stands on, and which options that has.

use std::fmt;

use proc_macro2::TokenStream;

const JOB_ONLY: [&str; 3] = ["job", "idem", "operation"];
const HTTP_ONLY: [&str; 9] = [
    "required",
    "header",
    "fingerprint_also",
    "ignore_query",
    "across_routes",
    "store_status",
    "store_events",
    "store_set_cookie",
    "omit_headers",
];

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Form {
    #[default]
    Handler,
    /// Any other async function.
    Job,
}

impl Form {
    /// Looks ahead, because even an error about the first option depends on the form.
    pub(crate) fn of(arguments: &TokenStream) -> Self {
        let tokens: Vec<String> = arguments.clone().into_iter().map(|t| t.to_string()).collect();
        let is_job = tokens.split(|token| token == ",").any(|option| match option {
            [name, next, ..] => JOB_ONLY.contains(&name.as_str()) && next == "=",
            _ => false,
        });
        if is_job { Self::Job } else { Self::Handler }
    }

    pub(crate) fn has(self, option: &str) -> bool {
        match self {
            Self::Handler => !JOB_ONLY.contains(&option),
            Self::Job => !HTTP_ONLY.contains(&option),
        }
    }
}

impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Handler => "handler",
            Self::Job => "function",
        })
    }
}
