//! The value of `scope`, `replay_scope`, `key` or `fingerprint`.

use syn::{Error, Expr, ExprClosure, ExprPath, Ident, Pat, Result, ReturnType, Type};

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
    pub(crate) fn read(expression: &Expr) -> Option<Result<Self>> {
        match expression {
            Expr::Group(group) => Self::read(&group.expr),
            Expr::Paren(parenthesized) => Self::read(&parenthesized.expr),
            Expr::Path(path) => Some(Ok(Self::Path(path.clone()))),
            Expr::Closure(closure) => Some(Inline::read(closure).map(Self::Inline)),
            _ => None,
        }
    }

    /// The parameters that name a binding of the handler.
    pub(crate) fn borrowed(&self) -> impl Iterator<Item = &Ident> {
        let parameters = match self {
            Self::Path(_) => &[][..],
            Self::Inline(inline) => &inline.parameters,
        };
        parameters.iter().filter(|parameter| !parameter.is_head()).map(|parameter| &parameter.name)
    }
}

impl Inline {
    fn read(closure: &ExprClosure) -> Result<Self> {
        let parameters = closure.inputs.iter().map(Parameter::read).collect::<Result<_>>()?;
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
    fn read(pattern: &Pat) -> Result<Self> {
        match pattern {
            Pat::Ident(binding) if binding.subpat.is_none() => {
                Ok(Self { name: binding.ident.clone(), ty: None })
            }
            Pat::Type(typed) => {
                Ok(Self { ty: Some((*typed.ty).clone()), ..Self::read(&typed.pat)? })
            }
            _ => Err(Error::new_spanned(
                pattern,
                "a parameter here is a plain name: one that the handler binds, or `head: &Parts`",
            )),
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
