//! Generates the new function: a thin sequence of calls into the runtime.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::{Expr, Ident, PatType, ReturnType, spanned::Spanned};

use crate::{
    bindings,
    closure::{Closure, Inline, Parameter},
    defer,
    handler::Handler,
    options::{Options, Scope},
    signature,
};

pub(crate) fn expand(options: &Options, mut handler: Handler) -> TokenStream {
    let runtime = options.runtime();
    defer::add_placeholder(&mut handler, &runtime);
    let named = |(index, parameter)| (hidden(&format!("argument{index}")), parameter);
    let expansion = Expansion {
        options,
        arguments: handler.parameters().enumerate().map(named).collect(),
        call: hidden("call"),
        runtime,
    };
    expansion.function(&handler)
}

/// A name that the user's code can neither see nor shadow.
fn hidden(name: &str) -> Ident {
    Ident::new(&format!("__idem_{name}"), Span::mixed_site())
}

struct Expansion<'a> {
    options: &'a Options,
    arguments: Vec<(Ident, &'a PatType)>,
    call: Ident,
    runtime: TokenStream,
}

impl Expansion<'_> {
    fn function(&self, handler: &Handler) -> TokenStream {
        let Self { options, arguments, call, runtime } = self;
        let Handler { attributes, visibility, .. } = handler;
        let signature = signature::rewrite(&handler.signature, arguments, runtime);
        let (last, _) = &arguments[arguments.len() - 1];
        let (extraction, refusal) = (hidden("extraction"), hidden("refusal"));
        let endpoint = self.endpoint();

        let key = options
            .key
            .as_ref()
            .map(|closure| self.step(quote!(key_part), quote!(set_key), closure));
        let scope = options.scope.as_ref().map(|scope| match scope {
            Scope::Shared => quote!(#call.share_scope();),
            Scope::From(closure) => self.step(quote!(key_part), quote!(set_scope), closure),
        });
        let replay_scope = options
            .replay_scope
            .as_ref()
            .map(|c| self.step(quote!(key_part), quote!(set_replay_scope), c));
        let fingerprint = options
            .fingerprint
            .as_ref()
            .map(|c| self.step(quote!(stand_in), quote!(set_fingerprint), c));
        let keyed_steps = quote!(#scope #replay_scope #fingerprint);
        let mutable = (key.is_some() || !keyed_steps.is_empty()).then(|| quote!(mut));
        let keyed_steps =
            (!keyed_steps.is_empty()).then(|| quote!(if #call.is_keyed() { #keyed_steps }));
        let future = self.handler_future(handler);

        let statements = quote! {
            let #extraction = {
                use #runtime::probe::*;
                ((&&&#last.probe()).parsing(), (&&#last.probe()).absence())
            };
            let (#mutable #call, #last) = match #last.extract(#endpoint, #extraction).await {
                ::core::result::Result::Ok(#extraction) => #extraction,
                ::core::result::Result::Err(#refusal) => return #runtime::Reply::new(*#refusal),
            };
            #key
            #keyed_steps
            #runtime::serve(#call, #future).await
        };
        // With the user's own braces, an unused handler still warns as dead code.
        let body = quote_spanned!(handler.body.span()=> { #statements });
        quote!(#(#attributes)* #visibility #signature #body)
    }

    /// The written options, built once.
    fn endpoint(&self) -> TokenStream {
        let Self { options, runtime, .. } = self;
        let durations = [
            (quote!(ttl), &options.ttl),
            (quote!(lock_ttl), &options.lock_ttl),
            (quote!(max_run), &options.max_run),
            (quote!(wait), &options.wait),
        ];
        let durations = durations.into_iter().filter_map(|(setter, duration)| {
            let milliseconds = duration.as_ref()?.milliseconds;
            Some(quote!(.#setter(::core::time::Duration::from_millis(#milliseconds))))
        });
        let flags = [
            (quote!(required), options.required),
            (quote!(across_routes), options.across_routes),
            (quote!(release_on_error), options.release_on_error),
        ];
        let flags =
            flags.into_iter().filter_map(|(setter, flag)| flag.map(|flag| quote!(.#setter(#flag))));
        let header = options.header.iter();
        let key_prefix = options.key_prefix.iter();
        let status = hidden("status");
        let store_status = options.store_status.iter().map(|ranges| {
            let ranges = ranges.iter().map(|range| {
                let (first, last) = (range.start(), range.end());
                quote!((#first..=#last).contains(&#status.as_u16()))
            });
            quote!(.store_status(|#status| #(#ranges)||*))
        });
        let own_key = options.key.as_ref().map(|_| quote!(.with_own_key()));
        let own_fingerprint = options.fingerprint.as_ref().map(|_| quote!(.with_own_fingerprint()));
        quote!({
            static __IDEM_ENDPOINT: #runtime::LazyEndpoint = #runtime::LazyEndpoint::new(|| {
                #runtime::Endpoint::default()
                    #(#durations)*
                    #(#flags)*
                    #(.header(#runtime::HeaderName::from_static(#header)))*
                    #(.key_prefix(#key_prefix))*
                    #(#store_status)*
                    #own_key
                    #own_fingerprint
            });
            &__IDEM_ENDPOINT
        })
    }

    /// Hands a closure's value to the runtime, which may refuse the request.
    fn step(&self, convert: TokenStream, setter: TokenStream, closure: &Closure) -> TokenStream {
        let Self { call, runtime, .. } = self;
        let (value, span) = match closure {
            Closure::Path(path) => (quote!(#path(#call.head())), path.span()),
            Closure::Inline(inline) => (self.evaluate(inline), inline.body.span()),
        };
        // Located at the closure, which is where a result of the wrong type is then reported.
        let mut result = hidden("result");
        result.set_span(result.span().located_at(span));
        let (converted, refusal) = (hidden("converted"), hidden("refusal"));
        quote!({
            let #converted = {
                let #result = #value;
                #runtime::#convert(#result)
            };
            if let ::core::result::Result::Err(#refusal) = #call.#setter(#converted) {
                return #runtime::Reply::new(*#refusal);
            }
        })
    }

    fn evaluate(&self, closure: &Inline) -> TokenStream {
        let Inline { parameters, output, body, is_async } = closure;
        let runtime = &self.runtime;
        let loans = parameters.iter().map(|parameter| self.lend(parameter));
        let value = match (output, body) {
            (ReturnType::Type(..), _) => self.returning(output, body),
            // Its statements, since braces directly inside braces would draw a warning.
            (ReturnType::Default, Expr::Block(block)) if block.label.is_none() => {
                block.block.stmts.iter().map(ToTokens::to_token_stream).collect()
            }
            (ReturnType::Default, _) => by_reference(body),
        };
        if *is_async {
            quote!({ #(#loans)* async move { #value }.await })
        } else {
            quote!({ #(#loans)* #runtime::evaluate(move || { #value }) })
        }
    }

    fn lend(&self, parameter: &Parameter) -> TokenStream {
        let Parameter { name, ty } = parameter;
        let call = &self.call;
        if parameter.is_head() {
            return quote!(let #name: #ty = #call.head(););
        }
        let annotation = ty.as_ref().map(|ty| quote!(let #name: #ty = #name;));
        let binds =
            |(_, written): &&(Ident, &PatType)| bindings::names(&written.pat).contains(name);
        let loan = self.arguments.iter().find(binds).map(|(argument, written)| {
            let pattern = bindings::lending(&written.pat, name);
            quote!(let #pattern = &#argument;)
        });
        quote!(#loan #annotation)
    }

    /// The handler as written, in a future that owns every argument until it ends.
    fn handler_future(&self, handler: &Handler) -> TokenStream {
        let lent: Vec<&Ident> = self.options.closures().flat_map(Closure::borrowed).collect();
        let arguments = self.arguments.iter().map(|(argument, parameter)| {
            let PatType { attrs, pat, .. } = parameter;
            // A binding that only a closure reads is not unused.
            let used = bindings::names(pat).into_iter().filter(|name| lent.contains(&name));
            quote! {
                let mut #argument = #argument;
                let _ = &mut #argument;
                #(#attrs)* let #pat = #argument;
                #(let _ = &#used;)*
            }
        });
        let body = self.returning(&handler.signature.output, &handler.body);
        quote!(async move { #(#arguments)* #body })
    }

    /// Gives a block its declared type, so that `?`, `return` and coercions work inside it.
    fn returning(&self, output: &ReturnType, block: impl ToTokens) -> TokenStream {
        let (runtime, ty, mut value) =
            (&self.runtime, signature::nameable(output), hidden("value"));
        // At the written type, which is where the compiler then says the expectation comes from.
        let place = Span::mixed_site().located_at(ty.span());
        value.set_span(place);
        let early_return = quote_spanned!(place=> return #value;);
        quote! {
            if let ::core::option::Option::Some(#value) = #runtime::never::<#ty>() {
                #early_return
            } else #block
        }
    }
}

/// Borrows the fields that a closure returns, so that `|user| user.id` works for a `String` too.
fn by_reference(value: &Expr) -> TokenStream {
    match value {
        Expr::Field(field) => quote!(&#field),
        Expr::Tuple(tuple) => {
            let elements = tuple.elems.iter().map(by_reference);
            quote!((#(#elements,)*))
        }
        other => other.to_token_stream(),
    }
}
