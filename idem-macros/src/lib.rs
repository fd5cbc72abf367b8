//! The `#[idempotent]` attribute. Depend on `idem-runtime`, which re-exports and documents it.

mod bindings;
mod closure;
mod defer;
mod errors;
mod expand;
mod handler;
mod literals;
mod options;
mod signature;
mod validate;

use proc_macro::TokenStream;
use quote::ToTokens;

use crate::{errors::Errors, handler::Handler, options::Options};

/// Makes an axum handler safe to retry.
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
    let Some(mut handler) = Handler::parse(item.clone(), &mut errors) else {
        return errors.beside(item);
    };
    validate::check(&options, &handler, &mut errors);
    if !errors.is_empty() {
        // An async function under the same name keeps the routes that use it from failing too.
        handler.signature.asyncness.get_or_insert_default();
        // Arguments that only a closure reads would otherwise be reported as unused.
        handler.attributes.push(syn::parse_quote!(#[allow(unused_variables)]));
        return errors.beside(handler.into_token_stream());
    }
    if defer::is_needed(&handler, turn) {
        return defer::reemit(handler, &arguments, &options.runtime());
    }
    expand::expand(&options, handler)
}
