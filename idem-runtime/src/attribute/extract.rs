//! Runs the last extractor, and keeps of the request what the engine will need.

use std::sync::Arc;

use axum::{
    extract::Request,
    http::{HeaderMap, header::CONTENT_TYPE, request::Parts},
    response::Response,
};
use bytes::Bytes;

use super::{
    Endpoint, Last,
    arguments::{Argument, Extractor},
    probe::{Absence, Parsing},
};
use crate::{
    Idempotency,
    engine::Context,
    fingerprint::Content,
    http::{
        BehindAttribute, BehindLayer, Call,
        call::{Refusal, Route},
        key_header, request_body,
    },
};

impl<T> Last<T> {
    /// The extractor's own rejection comes first, then any error about the key.
    pub async fn extract(
        self,
        endpoint: &Endpoint,
        (parsing, absence): (Parsing<T>, Absence<T>),
    ) -> Result<(Call, T), Refusal> {
        let Self { mut request, argument } = self;
        let mut call = begin(&request, endpoint)?;
        let key = (!endpoint.has_own_key)
            .then(|| key_header::read(request.headers(), call.options().header()));
        let may_have_key = matches!(key, None | Some(Ok(Some(_))));

        let extensions = request.extensions_mut();
        if matches!(argument, Argument::Deferred(_)) && parsing.at_once.is_none() {
            // An extractor of the user's may hold an `Operation` or a `Tx`, and consumes the head.
            extensions.insert(BehindAttribute);
            extensions.get_or_insert_default::<Arc<Context>>();
        }
        call.set_context(extensions.get().cloned());

        let value = match argument {
            Argument::Extracted(value) => {
                call.set_head(request.into_parts().0);
                value
            }
            Argument::Deferred(extractor) if !may_have_key => extractor(request).await?,
            Argument::Deferred(extractor) if endpoint.has_own_fingerprint => {
                let (head, body) = request.into_parts();
                call.set_head(head.clone());
                extractor(Request::from_parts(head, body))
                    .await
                    .map_err(|rejection| call.rejected(rejection))?
            }
            Argument::Deferred(extractor) => {
                let read = read_body(request, extractor, parsing, absence).await;
                let (head, value, content) = read.map_err(|rejection| call.rejected(rejection))?;
                call.set_head(head);
                call.set_content(content);
                value
            }
        };
        key.map_or(Ok(()), |key| call.accept_key(key))?;
        Ok((call, value))
    }
}

fn begin(request: &Request, endpoint: &Endpoint) -> Result<Call, Refusal> {
    let extensions = request.extensions();
    let fix = match extensions.get::<Idempotency>() {
        None => crate::idempotency::MISSING_EXTENSION,
        Some(_) if extensions.get::<BehindLayer>().is_some() => {
            "an `#[idempotent]` handler is beneath an `IdempotencyLayer`: remove the attribute, or add its route after the layer"
        }
        Some(idem) => {
            return Ok(Call::new(
                Arc::clone(&idem.0),
                Arc::clone(&endpoint.options),
                Route::of(extensions),
            ));
        }
    };
    Err(Box::new(Idempotency::not_configured(extensions, fix)))
}

async fn read_body<T>(
    request: Request,
    extractor: Extractor<T>,
    parsing: Parsing<T>,
    Absence(is_absent): Absence<T>,
) -> Result<(Parts, T, Content), Response> {
    let (head, buffered) = request_body::buffer(request).await;
    let body = match buffered {
        Ok(body) => body,
        Err(unreadable) => {
            let fallback = unreadable.response();
            let value =
                extractor(Request::from_parts(head.clone(), unreadable.into_body())).await?;
            // An extractor that streams has not noticed yet, and there is nothing to compare.
            return if is_absent(&value) {
                Ok((head, value, Content::Rejected(Bytes::new())))
            } else {
                Err(fallback)
            };
        }
    };
    let at_once = parsing.at_once.filter(|_| is_plainly_json(&head.headers));
    if let Some((value, values)) = at_once.and_then(|parse| parse(&body.bytes)) {
        return Ok((head, value, Content::Body(body.bytes, values)));
    }

    let bytes = body.bytes.clone();
    let value = extractor(Request::from_parts(head.clone(), body.into())).await?;
    if is_absent(&value) {
        return Ok((head, value, Content::Rejected(bytes)));
    }
    let values = match parsing.format {
        Some(format) => (format.read)(&bytes),
        None => request_body::read_by_content_type(&head.headers, &bytes),
    };
    Ok((head, value, Content::Body(bytes, values)))
}

/// The spellings that `Json` is sure to accept. Any other is left to it to judge.
fn is_plainly_json(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|value| {
        value == "application/json" || value == "application/json; charset=utf-8"
    })
}
