//! Puts the expansion off until other attributes, and `#[cfg]` on parameters, have been applied.

use proc_macro2::TokenStream;
use quote::quote;
use syn::{FnArg, parse_quote};

use crate::{Turn, annotated::Annotated, form::Form, options::Options};

pub(crate) fn is_needed(function: &Annotated, turn: Turn) -> bool {
    let has_other_attributes = function.attributes.iter().any(|a| !a.path().is_ident("doc"));
    (turn == Turn::AsWritten && has_other_attributes) || first_cfg(function).is_some()
}

pub(crate) fn reemit(
    function: Annotated,
    arguments: &TokenStream,
    options: &Options,
) -> TokenStream {
    let runtime = &options.runtime();
    let last = |mut function: Annotated| {
        if options.form == Form::Handler {
            // `debug_handler` calls the function with as many arguments as it saw.
            add_placeholder(&mut function, runtime);
        }
        function.attributes.push(parse_quote!(#[#runtime::idempotent_last(#arguments)]));
        function
    };
    let Some((index, position, condition)) = first_cfg(&function) else {
        let function = last(function);
        return quote!(#function);
    };

    // Only the compiler can evaluate the condition, so it gets both functions and keeps one.
    let mut with = function.clone();
    if let FnArg::Typed(parameter) = &mut with.signature.inputs[index] {
        parameter.attrs.remove(position);
    }
    let mut without = function;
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
pub(crate) fn add_placeholder(function: &mut Annotated, runtime: &TokenStream) {
    if function.signature.inputs.is_empty() {
        function.signature.inputs.push(parse_quote!(_: #runtime::NoArguments));
    }
}

/// The index of the first parameter with a `#[cfg]`, that attribute's position, and its condition.
fn first_cfg(function: &Annotated) -> Option<(usize, usize, TokenStream)> {
    function.signature.inputs.iter().enumerate().find_map(|(index, input)| {
        let FnArg::Typed(parameter) = input else { return None };
        let position = parameter.attrs.iter().position(|a| a.path().is_ident("cfg"))?;
        let condition = parameter.attrs[position].meta.require_list().ok()?;
        Some((index, position, condition.tokens.clone()))
    })
}
