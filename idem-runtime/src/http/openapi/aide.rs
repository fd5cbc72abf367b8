//! aide's document, and its view through the attribute's wrappers.

use aide::{
    OperationInput, OperationOutput,
    generate::GenContext,
    openapi::{OpenApi, Operation, ReferenceOr, Response, StatusCode},
};
use serde_json::Value;

use super::{
    ApiDocs,
    coverage::{Handler, Place, operations},
    operation::{self, Contract},
};
use crate::http::attribute::{First, Last, NoArguments, Reply, registry::Registration};

/// The extension by which an annotated handler's operation is found in the finished document.
const MARK: &str = "x-idempotent";

fn mark(contract: u64) -> Value {
    format!("{contract:x}").into()
}

impl ApiDocs {
    /// Adds to each operation of a finished aide document that this covers.
    pub fn add_to_aide(&self, api: &mut OpenApi) {
        let items = api.paths.iter_mut().flat_map(|paths| &mut paths.paths);
        let items = items.filter_map(|(path, item)| Some((path, item.as_item_mut()?)));
        let (mut places, operations): (Vec<_>, Vec<_>) = operations!(items).unzip();
        for (place, operation) in places.iter_mut().zip(&operations) {
            let Some(marked) = operation.extensions.get(MARK) else { continue };
            let mut all = inventory::iter::<Registration>.into_iter();
            if let Some(alike) = all.find(|handler| mark(handler.contract) == *marked) {
                place.handler = Handler::Annotated(alike.endpoint);
            }
        }
        self.describe(&places, operations, |contract, operation| contract.extend_aide(operation));
    }
}

impl Contract<'_> {
    fn extend_aide(&self, operation: &mut Operation) {
        if let Some(key) = self.key_parameter() {
            operation.parameters.retain(|known| {
                !known.as_item().is_some_and(|known| {
                    known.parameter_data_ref().name.eq_ignore_ascii_case(&self.key_header())
                })
            });
            operation.parameters.push(key);
        }

        let responses = &mut operation.responses.get_or_insert_default().responses;
        for (status, response) in responses.iter_mut() {
            if let (true, Some(response)) =
                (self.may_be_replayed(&status.to_string()), response.as_item_mut())
            {
                response
                    .headers
                    .entry(self.replay_header())
                    .or_insert_with(operation::replay_header);
            }
        }
        for errors in self.error_responses() {
            let entry = responses
                .entry(StatusCode::Code(errors.status))
                .or_insert_with(|| ReferenceOr::Item(Response::default()));
            let Some(response) = entry.as_item_mut() else { continue };
            errors.describe(&mut response.description);
            response.content.entry(errors.media_type.clone()).or_insert_with(|| errors.content());
            response.headers.extend(
                errors
                    .retry_after_header()
                    .map(|header| (operation::RETRY_AFTER.to_owned(), header)),
            );
        }
    }
}

type EarlyResponses = Vec<(Option<u16>, Response)>;

impl<T: OperationInput> OperationInput for First<T> {
    fn operation_input(context: &mut GenContext, operation: &mut Operation) {
        T::operation_input(context, operation);
    }

    fn inferred_early_responses(context: &mut GenContext, to: &mut Operation) -> EarlyResponses {
        T::inferred_early_responses(context, to)
    }
}

impl<T: OperationInput, const CONTRACT: u64> OperationInput for Last<T, CONTRACT> {
    fn operation_input(context: &mut GenContext, operation: &mut Operation) {
        T::operation_input(context, operation);
        operation.extensions.insert(MARK.to_owned(), mark(CONTRACT));
    }

    fn inferred_early_responses(context: &mut GenContext, to: &mut Operation) -> EarlyResponses {
        T::inferred_early_responses(context, to)
    }
}

impl OperationInput for NoArguments {}

impl OperationInput for crate::service::Operation {}

#[cfg(any(feature = "postgres-base", feature = "sqlite-base"))]
impl<DB: crate::backends::tx_database::TxSource> OperationInput for crate::service::Tx<DB> {}

impl<R: OperationOutput> OperationOutput for Reply<R> {
    type Inner = R::Inner;

    fn operation_response(context: &mut GenContext, operation: &mut Operation) -> Option<Response> {
        R::operation_response(context, operation)
    }

    fn inferred_responses(
        context: &mut GenContext,
        operation: &mut Operation,
    ) -> Vec<(Option<u16>, Response)> {
        R::inferred_responses(context, operation)
    }
}
