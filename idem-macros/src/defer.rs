//! Puts the expansion off until other attributes, and `#[cfg]` on parameters, have been applied.

use proc_macro2::TokenStream;
use quote::quote;
use syn::{FnArg, parse_quote};

use crate::{Turn, handler::Handler};

pub(crate) fn is_needed(handler: &Handler, turn: Turn) -> bool {
    let has_other_attributes = handler.attributes.iter().any(|a| !a.path().is_ident("doc"));
    (turn == Turn::AsWritten && has_other_attributes) || first_cfg(handler).is_some()
}

pub(crate) fn reemit(
    handler: Handler,
    arguments: &TokenStream,
    runtime: &TokenStream,
) -> TokenStream {
    let last = |mut handler: Handler| {
        // `debug_handler` calls the function with as many arguments as it saw.
        add_placeholder(&mut handler, runtime);
        handler.attributes.push(parse_quote!(#[#runtime::idempotent_last(#arguments)]));
        handler
    };
    let Some((index, position, condition)) = first_cfg(&handler) else {
        let handler = last(handler);
        return quote!(#handler);
    };

    // Only the compiler can evaluate the condition, so it gets both functions and keeps one.
    let mut with = handler.clone();
    if let FnArg::Typed(parameter) = &mut with.signature.inputs[index] {
        parameter.attrs.remove(position);
    }
    let mut without = handler;
    let inputs = without.signature.inputs.into_iter().enumerate();
    without.signature.inputs =
        inputs.filter(|(i, _)| *i != index).map(|(_, input)| input).collect();
    let (with, without) = (last(with), last(without));
    quote! {
        #[cfg(#condition)]
        #with
        #[cfg(not(#condition))]
        #without
    }
}

/// Gives a handler without arguments one, through which the request can reach the runtime.
pub(crate) fn add_placeholder(handler: &mut Handler, runtime: &TokenStream) {
    if handler.signature.inputs.is_empty() {
        handler.signature.inputs.push(parse_quote!(_: #runtime::NoArguments));
    }
}

/// The index of the first parameter with a `#[cfg]`, that attribute's position, and its condition.
fn first_cfg(handler: &Handler) -> Option<(usize, usize, TokenStream)> {
    handler.parameters().enumerate().find_map(|(index, parameter)| {
        let position = parameter.attrs.iter().position(|a| a.path().is_ident("cfg"))?;
        let condition = parameter.attrs[position].meta.require_list().ok()?;
        Some((index, position, condition.tokens.clone()))
    })
}
