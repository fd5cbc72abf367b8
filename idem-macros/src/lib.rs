//! The `#[idempotent]` attribute. Depend on `idem-runtime`, which re-exports and documents it.

mod annotated;
mod async_trait;
mod bindings;
mod closure;
mod defer;
mod errors;
mod expand;
mod form;
mod literals;
mod manual;
mod options;
mod signature;
mod validate;

use proc_macro::TokenStream;

use crate::{annotated::Annotated, errors::Errors, form::Form, options::Options};

/// Makes an axum handler, or any other async function, safe to retry.
#[proc_macro_attribute]
pub fn idempotent(arguments: TokenStream, item: TokenStream) -> TokenStream {
    rewrite(arguments.into(), item.into(), Turn::AsWritten).into()
}

/// `#[idempotent]`, once the attributes that were below it have had their turn.
#[doc(hidden)]
#[proc_macro_attribute]
pub fn idempotent_last(arguments: TokenStream, item: TokenStream) -> TokenStream {
    rewrite(arguments.into(), item.into(), Turn::Last).into()
}

/// The pages in the calling package's `docs/`, as modules.
#[doc(hidden)]
#[proc_macro]
pub fn manual_pages(_: TokenStream) -> TokenStream {
    // `docs` is a symbolic link in the repository. A checkout without those must still document.
    manual::modules().unwrap_or_default().into()
}

#[derive(Clone, Copy, PartialEq)]
enum Turn {
    AsWritten,
    Last,
}

fn rewrite(
    arguments: proc_macro2::TokenStream,
    item: proc_macro2::TokenStream,
    turn: Turn,
) -> proc_macro2::TokenStream {
    let mut errors = Errors::default();
    let options = Options::parse(arguments.clone(), &mut errors);
    let Some(function) = Annotated::parse(item.clone(), options.form, &mut errors) else {
        return errors.beside(item);
    };
    validate::check(&options, &function, &mut errors);
    if !errors.is_empty() {
        return errors.beside(expand::fallback(&options, function));
    }
    if defer::is_needed(&function, turn) {
        return defer::reemit(function, &arguments, &options);
    }
    match options.form {
        Form::Handler => expand::handler(&options, function),
        Form::Job => expand::job(&options, function),
    }
}
