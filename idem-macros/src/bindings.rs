//! The names that a parameter's pattern binds.

use quote::ToTokens;
use syn::{
    FieldPat, Ident, Pat, PatIdent, parse_quote,
    visit_mut::{self, VisitMut},
};

pub(crate) fn names(pattern: &Pat) -> Vec<Ident> {
    struct Collect(Vec<Ident>);

    impl VisitMut for Collect {
        fn visit_pat_ident_mut(&mut self, binding: &mut PatIdent) {
            self.0.push(binding.ident.clone());
            visit_mut::visit_pat_ident_mut(self, binding);
        }
    }

    let mut collect = Collect(Vec::new());
    collect.visit_pat_mut(&mut pattern.clone());
    collect.0
}

/// The pattern with `name` as its only binding. Matched against a reference, it lends that part.
pub(crate) fn lending(pattern: &Pat, name: &Ident) -> Pat {
    struct Lend<'a>(&'a Ident);

    impl VisitMut for Lend<'_> {
        fn visit_pat_mut(&mut self, pattern: &mut Pat) {
            let Pat::Ident(binding) = pattern else {
                return visit_mut::visit_pat_mut(self, pattern);
            };
            if binding.ident == *self.0 {
                *pattern = Pat::Verbatim(self.0.to_token_stream());
            } else if let Some((_, inner)) = binding.subpat.take() {
                *pattern = *inner;
                self.visit_pat_mut(pattern);
            } else {
                *pattern = parse_quote!(_);
            }
        }

        fn visit_field_pat_mut(&mut self, field: &mut FieldPat) {
            self.visit_pat_mut(&mut field.pat);
            if matches!(*field.pat, Pat::Wild(_)) {
                field.colon_token.get_or_insert_default();
            }
        }
    }

    let mut pattern = pattern.clone();
    Lend(name).visit_pat_mut(&mut pattern);
    pattern
}
