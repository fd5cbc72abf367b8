//! The checks that need more than one option, or the function itself.

use syn::{Ident, ReturnType};

use crate::{
    annotated::Annotated, async_trait::Boxed, bindings, errors::Errors, form::Form,
    options::Options,
};

/// What a job cannot do without, and what to say when it is missing.
const REQUIRED: [(&str, &str); 3] = [
    ("idem", "say where its `Idempotency` is, as in `idem = self.idem`"),
    ("key", "say what names one piece of work, as in `key = |message| &message.id`"),
    (
        "fingerprint",
        "say what a retry must repeat, as in `fingerprint = |message| message`, or compare nothing with `fingerprint = || ()`",
    ),
];

pub(crate) fn check(options: &Options, function: &Annotated, errors: &mut Errors) {
    let boxed = Boxed::read(function).filter(|_| options.form == Form::Job);
    let bound: Vec<Ident> = match &boxed {
        Some(boxed) => boxed.arguments.iter().flat_map(|(_, p)| bindings::names(p)).collect(),
        None => function.parameters().flat_map(|p| bindings::names(&p.pat)).collect(),
    };
    match options.form {
        Form::Handler => check_handler(options, function, errors),
        Form::Job => check_job(options, function, &bound, errors),
    }
    check_lease(options, errors);
    check_resume(options, &bound, errors);
    if function.signature.asyncness.is_none() && boxed.is_none() {
        let message = format!("an `#[idempotent]` {} is async: write `async fn`", options.form);
        errors.at(function.signature.fn_token, message);
    }
    for attribute in &function.attributes {
        if attribute.path().segments.last().is_some_and(|last| last.ident == "idempotent") {
            errors.at(attribute, "`#[idempotent]` is given twice: merge the two");
        }
    }
    for name in options.closures().flat_map(|closure| closure.borrowed()) {
        if !bound.contains(name) {
            errors.at(name, no_such_argument(name, &bound, options.form));
        }
    }
}

fn check_lease(options: &Options, errors: &mut Errors) {
    if let (Some(ttl), Some(lease)) = (&options.ttl, &options.lock_ttl)
        && lease.milliseconds > ttl.milliseconds
    {
        let ttl = ttl.literal.value();
        errors.at(
            &lease.literal,
            format!("`lock_ttl` is longer than `ttl` ({ttl}): shorten it, or lengthen `ttl`"),
        );
    }
}

fn check_resume(options: &Options, bound: &[Ident], errors: &mut Errors) {
    if let (Some(resume), Some(false)) = (options.written("resume"), options.release_on_error) {
        let message = "`resume` runs an operation again, and `release_on_error = false` forbids that: remove the latter, and make each effect that must not repeat a `step_at_most_once`";
        errors.at(resume, message);
    }
    for name in options.extracted_again().unwrap_or_default() {
        if !bound.contains(name) {
            let arguments = Vec::from_iter(bound.iter().map(|binding| format!("`{binding}`")));
            let fix = match arguments.is_empty() {
                true => "remove it".to_owned(),
                false => format!("use one of {}", arguments.join(", ")),
            };
            errors.at(name, format!("the handler has no argument named `{name}`: {fix}"));
        }
    }
}

fn check_handler(options: &Options, handler: &Annotated, errors: &mut Errors) {
    if let Some(receiver) = handler.signature.receiver() {
        errors.at(receiver, "an axum handler takes no `self`: pass it as `State<Self>`");
    }
    if let (Some(header), Some(_)) = (options.written("header"), options.written("key")) {
        errors.at(header, "`header` is never read when `key` gives the key: remove one of them");
    }
}

fn check_job(options: &Options, function: &Annotated, bound: &[Ident], errors: &mut Errors) {
    let Some(job) = options.written("job") else {
        // After an earlier error, `job` may be there and misspelled.
        if errors.is_empty()
            && let Some(name) = options.written("idem").or(options.written("operation"))
        {
            let fix = "add `job = \"name\"`, or remove it from a handler";
            errors.at(name, format!("`{name}` is an option of a job: {fix}"));
        }
        return;
    };
    if errors.is_empty() {
        for (name, fix) in REQUIRED.iter().filter(|(name, _)| options.written(name).is_none()) {
            errors.at(job, format!("a job needs `{name}`: {fix}"));
        }
    }
    for name in options.misplaced() {
        errors.at(name, format!("`{name}` is about HTTP, and means nothing to a job: remove it"));
    }
    for head in options.closures().flat_map(|c| c.parameters()).filter(|p| p.is_head()) {
        errors.at(&head.ty, "a job has no request head: name one of the function's arguments");
    }
    if let Some(name) = options.operation.as_ref().filter(|name| bound.contains(name)) {
        errors
            .at(name, format!("`{name}` is an argument already: give the operation another name"));
    }
    if matches!(function.signature.output, ReturnType::Default) {
        errors.at(
            &function.signature.ident,
            "a job can be refused, so it returns a `Result`: write `-> Result<(), idem_runtime::Error>`",
        );
    }
}

fn no_such_argument(name: &Ident, bound: &[Ident], form: Form) -> String {
    let arguments: String = bound.iter().map(|binding| format!("`{binding}`, ")).collect();
    let or = if bound.is_empty() { "" } else { "or " };
    let other = match form {
        Form::Job if name == "self" => {
            return "`self` needs no parameter: remove it, as in `|| self.tenant`".to_owned();
        }
        Form::Job => "no parameter".to_owned(),
        Form::Handler => format!("`{name}: &Parts` for the request head"),
    };
    format!("the {form} has no argument named `{name}`: use {arguments}{or}{other}")
}
