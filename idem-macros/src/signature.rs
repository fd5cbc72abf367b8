//! The signature that axum sees in place of the written one.

use proc_macro2::{TokenStream, TokenTree};
use quote::{ToTokens, quote};
use syn::{
    FnArg, Ident, PatType, ReturnType, Signature, Type, WherePredicate, parse_quote,
    visit_mut::{self, VisitMut},
};

/// Wraps the first argument, the last argument and the return type in the runtime's types.
pub(crate) fn rewrite(
    written: &Signature,
    arguments: &[(Ident, &PatType)],
    runtime: &TokenStream,
) -> Signature {
    let mut signature = written.clone();
    let last = arguments.len() - 1;
    let inputs = arguments.iter().enumerate().map(|(index, (name, parameter))| -> FnArg {
        let ty = &parameter.ty;
        match index {
            _ if index == last => parse_quote!(#name: #runtime::Last<#ty>),
            0 => parse_quote!(#runtime::First(#name): #runtime::First<#ty>),
            _ => parse_quote!(#name: #ty),
        }
    });
    signature.inputs = inputs.collect();
    let output = return_type(&written.output);
    signature.output = parse_quote!(-> #runtime::Reply<#output>);

    // A handler may outlive its request, so the function itself must know what axum only checks
    // where it is routed.
    let mut predicates = Vec::<WherePredicate>::new();
    for parameter in signature.generics.type_params_mut() {
        let name = &parameter.ident;
        let is_shared = arguments.iter().any(|(_, argument)| {
            let ty = argument.ty.to_token_stream();
            mentions(&ty, &name.to_string())
                && (mentions(&ty, "State") || mentions(&ty, "Extension"))
        });
        let sync = is_shared.then(|| quote!(+ ::core::marker::Sync));
        // Beside the written bounds, since clippy warns of bounds in two places.
        if parameter.bounds.is_empty() {
            predicates.push(parse_quote!(#name: ::core::marker::Send #sync + 'static));
        } else {
            let written = parameter.bounds.iter();
            parameter.bounds = parse_quote!(#(#written +)* ::core::marker::Send #sync + 'static);
        }
    }
    signature.generics.make_where_clause().predicates.extend(predicates);
    signature
}

/// The return type as it can stand inside a body: with `_` for each `impl Trait`.
pub(crate) fn nameable(output: &ReturnType) -> Type {
    struct Infer;

    impl VisitMut for Infer {
        fn visit_type_mut(&mut self, ty: &mut Type) {
            match ty {
                Type::ImplTrait(_) => *ty = parse_quote!(_),
                _ => visit_mut::visit_type_mut(self, ty),
            }
        }
    }

    let mut ty = return_type(output);
    Infer.visit_type_mut(&mut ty);
    ty
}

fn return_type(output: &ReturnType) -> Type {
    match output {
        ReturnType::Default => parse_quote!(()),
        ReturnType::Type(_, ty) => (**ty).clone(),
    }
}

fn mentions(tokens: &TokenStream, name: &str) -> bool {
    tokens.clone().into_iter().any(|token| match token {
        TokenTree::Ident(ident) => ident == name,
        TokenTree::Group(group) => mentions(&group.stream(), name),
        TokenTree::Punct(_) | TokenTree::Literal(_) => false,
    })
}
