//! The value of `scope`, `replay_scope`, `key`, `fingerprint` or a job's `resume`.

use proc_macro2::Span;
use syn::{Error, Expr, ExprClosure, ExprPath, Ident, Pat, Result, ReturnType, Type};

use crate::form::Form;

pub(crate) enum Closure {
    /// A `fn(&Parts) -> _`.
    Path(ExprPath),
    Inline(Inline),
}

pub(crate) struct Inline {
    pub(crate) parameters: Vec<Parameter>,
    pub(crate) output: ReturnType,
    pub(crate) body: Expr,
    pub(crate) is_async: bool,
}

pub(crate) struct Parameter {
    pub(crate) name: Ident,
    pub(crate) ty: Option<Type>,
}

impl Closure {
    /// `None` if the expression is neither a closure nor a path.
    pub(crate) fn read(expression: &Expr, form: Form) -> Option<Result<Self>> {
        match expression {
            Expr::Group(group) => Self::read(&group.expr, form),
            Expr::Paren(parenthesized) => Self::read(&parenthesized.expr, form),
            Expr::Path(path) => Some(Ok(Self::Path(path.clone()))),
            Expr::Closure(closure) => Some(Inline::read(closure, form).map(Self::Inline)),
            _ => None,
        }
    }

    pub(crate) fn parameters(&self) -> &[Parameter] {
        match self {
            Self::Path(_) => &[],
            Self::Inline(inline) => &inline.parameters,
        }
    }

    /// The parameters that name a binding of the function.
    pub(crate) fn borrowed(&self) -> impl Iterator<Item = &Ident> {
        self.parameters().iter().filter(|p| !p.is_head()).map(|parameter| &parameter.name)
    }
}

impl Inline {
    fn read(closure: &ExprClosure, form: Form) -> Result<Self> {
        let parameters = closure
            .inputs
            .iter()
            .map(|pattern| Parameter::read(pattern, form))
            .collect::<Result<_>>()?;
        let (body, is_async) = match &*closure.body {
            // `|app| async move { … }` is the older spelling of `async |app| …`.
            Expr::Async(future) if closure.asyncness.is_none() => {
                let block = &future.block;
                (syn::parse_quote!(#block), true)
            }
            body => (body.clone(), closure.asyncness.is_some()),
        };
        Ok(Self { parameters, output: closure.output.clone(), body, is_async })
    }
}

impl Parameter {
    fn read(pattern: &Pat, form: Form) -> Result<Self> {
        let not_a_name = |pattern: &Pat| {
            let names = match form {
                Form::Handler => "one that the handler binds, or `head: &Parts`",
                Form::Job => "one that the function binds, or none, as in `|| ()`",
            };
            Error::new_spanned(pattern, format!("a parameter here is a plain name: {names}"))
        };
        match pattern {
            Pat::Ident(binding) if binding.subpat.is_none() => {
                Ok(Self { name: binding.ident.clone(), ty: None })
            }
            Pat::Type(typed) if matches!(*typed.pat, Pat::Wild(_)) => {
                let name = Ident::new("__idem_head", Span::mixed_site());
                let unused = Self { name, ty: Some((*typed.ty).clone()) };
                if unused.is_head() { Ok(unused) } else { Err(not_a_name(&typed.pat)) }
            }
            Pat::Type(typed) => {
                Ok(Self { ty: Some((*typed.ty).clone()), ..Self::read(&typed.pat, form)? })
            }
            _ => Err(not_a_name(pattern)),
        }
    }

    pub(crate) fn is_head(&self) -> bool {
        let Some(Type::Reference(reference)) = self.ty.as_ref().map(ungrouped) else {
            return false;
        };
        matches!(ungrouped(&reference.elem), Type::Path(ty)
            if ty.path.segments.last().is_some_and(|last| last.ident == "Parts"))
    }
}

fn ungrouped(ty: &Type) -> &Type {
    match ty {
        Type::Group(group) => ungrouped(&group.elem),
        other => other,
    }
}
