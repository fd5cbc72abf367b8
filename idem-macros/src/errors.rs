//! Collects every mistake, so that one build reports them all.

use std::fmt::Display;

use proc_macro2::TokenStream;
use quote::ToTokens;

#[derive(Default)]
pub(crate) struct Errors(Vec<syn::Error>);

impl Errors {
    pub(crate) fn at(&mut self, tokens: impl ToTokens, message: impl Display) {
        self.0.push(syn::Error::new_spanned(tokens, message));
    }

    pub(crate) fn keep<T>(&mut self, result: syn::Result<T>) -> Option<T> {
        result.map_err(|error| self.0.push(error)).ok()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The errors, followed by an item that keeps the rest of the crate compiling.
    pub(crate) fn beside(self, fallback: TokenStream) -> TokenStream {
        let errors = self.0.into_iter().map(syn::Error::into_compile_error);
        errors.chain([fallback]).collect()
    }
}
