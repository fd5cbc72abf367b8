//! The checks that need more than one option, or the function itself.

use syn::Ident;

use crate::{bindings, errors::Errors, handler::Handler, options::Options};

pub(crate) fn check(options: &Options, handler: &Handler, errors: &mut Errors) {
    check_options(options, errors);
    check_function(handler, errors);

    let bound: Vec<Ident> = handler.parameters().flat_map(|p| bindings::names(&p.pat)).collect();
    for name in options.closures().flat_map(|closure| closure.borrowed()) {
        if !bound.contains(name) {
            errors.at(name, no_such_argument(name, &bound));
        }
    }
}

fn check_options(options: &Options, errors: &mut Errors) {
    if let (Some(ttl), Some(lease)) = (&options.ttl, &options.lock_ttl)
        && lease.milliseconds > ttl.milliseconds
    {
        let ttl = ttl.literal.value();
        errors.at(
            &lease.literal,
            format!("`lock_ttl` is longer than `ttl` ({ttl}): shorten it, or lengthen `ttl`"),
        );
    }
    if let (Some(header), Some(_)) = (options.written("header"), options.written("key")) {
        errors.at(header, "`header` is never read when `key` gives the key: remove one of them");
    }
}

fn check_function(handler: &Handler, errors: &mut Errors) {
    let signature = &handler.signature;
    if signature.asyncness.is_none() {
        errors.at(signature.fn_token, "an `#[idempotent]` handler is async: write `async fn`");
    }
    if let Some(receiver) = signature.receiver() {
        errors.at(receiver, "an axum handler takes no `self`: pass it as `State<Self>`");
    }
    for attribute in &handler.attributes {
        if attribute.path().segments.last().is_some_and(|last| last.ident == "idempotent") {
            errors.at(attribute, "`#[idempotent]` is given twice: merge the two");
        }
    }
}

fn no_such_argument(name: &Ident, bound: &[Ident]) -> String {
    let arguments: String = bound.iter().map(|binding| format!("`{binding}`, ")).collect();
    let or = if bound.is_empty() { "" } else { "or " };
    format!(
        "the handler has no argument named `{name}`: use {arguments}{or}`{name}: &Parts` for the request head"
    )
}
