//! The annotated function. Its body stays raw tokens, so half-typed code still expands.

use proc_macro2::{Delimiter, Group, TokenStream, TokenTree};
use quote::{ToTokens, quote};
use syn::{
    AttrStyle, Attribute, FnArg, PatType, Signature, Visibility,
    parse::{ParseStream, Parser},
};

use crate::{errors::Errors, form::Form};

#[derive(Clone)]
pub(crate) struct Annotated {
    pub(crate) attributes: Vec<Attribute>,
    pub(crate) visibility: Visibility,
    pub(crate) signature: Signature,
    pub(crate) body: Group,
}

impl Annotated {
    pub(crate) fn parse(item: TokenStream, form: Form, errors: &mut Errors) -> Option<Self> {
        let function = Self::function.parse2(item.clone()).ok();
        if function.is_none() {
            errors.at(
                item_keyword.parse2(item).ok(),
                format!(
                    "`#[idempotent]` goes on a {form}: put it on an `async fn` that has a body"
                ),
            );
        }
        function
    }

    fn function(input: ParseStream) -> syn::Result<Self> {
        let mut attributes = input.call(Attribute::parse_outer)?;
        let visibility = input.parse()?;
        let signature = input.parse()?;
        let written = braces(input.parse()?).ok_or_else(|| input.error("expected a body"))?;

        // Inner attributes cannot follow the body to its new place, so they become outer ones.
        let (inner, statements) = inner_attributes.parse2(written.stream())?;
        attributes.extend(inner.into_iter().map(|mut attribute| {
            attribute.style = AttrStyle::Outer;
            attribute
        }));
        let mut body = Group::new(Delimiter::Brace, statements);
        body.set_span(written.span());
        Ok(Self { attributes, visibility, signature, body })
    }

    pub(crate) fn parameters(&self) -> impl Iterator<Item = &PatType> {
        self.signature.inputs.iter().filter_map(|input| match input {
            FnArg::Typed(parameter) => Some(parameter),
            FnArg::Receiver(_) => None,
        })
    }
}

impl ToTokens for Annotated {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        let Self { attributes, visibility, signature, body } = self;
        tokens.extend(quote!(#(#attributes)* #visibility #signature #body));
    }
}

/// A `$body:block` from `macro_rules!` arrives inside an invisible group.
fn braces(token: TokenTree) -> Option<Group> {
    match token {
        TokenTree::Group(group) if group.delimiter() == Delimiter::Brace => Some(group),
        TokenTree::Group(group) if group.delimiter() == Delimiter::None => {
            braces(group.stream().into_iter().next()?)
        }
        _ => None,
    }
}

fn inner_attributes(input: ParseStream) -> syn::Result<(Vec<Attribute>, TokenStream)> {
    Ok((input.call(Attribute::parse_inner)?, input.parse()?))
}

fn item_keyword(input: ParseStream) -> syn::Result<TokenTree> {
    input.call(Attribute::parse_outer)?;
    input.parse::<Visibility>()?;
    let keyword = input.parse()?;
    input.parse::<TokenStream>()?;
    Ok(keyword)
}
