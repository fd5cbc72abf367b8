//! The ways to name one record.

use std::str::FromStr;

use ::http::Method;

use crate::{
    model::{
        OperatorError, ParseError, Prefix, StorageKey,
        identity::{self, Key, KeyPart, KeyWriter, Scope, Target},
    },
    service::Idempotency,
    store::Query,
    support::binary::{Digest, from_hex},
};

/// Names one record, for [`Idempotency::lookup`] and the calls that change one.
///
/// ```
/// # use {axum::http::Method, idem_runtime::*};
/// # #[tokio::main] async fn main() -> Result<(), OperatorError> {
/// # let idem = Idempotency::new(MemoryStore::new());
/// let id = RecordId::route(Scope::new(42), Method::POST, "/charges", "8e03978e");
/// if let Some(record) = idem.lookup(&id).await? {
///     println!("{:?} for {:?}, status {:?}", record.state, record.age, record.status);
///     idem.forget(&id).await?;
/// }
/// # Ok(()) }
/// ```
///
/// It also parses from a whole storage key, or from the `record` field of a log line. The latter
/// lacks the scope, so each call searches the store for it. [`RecordInfo::id`](crate::RecordInfo::id)
/// spares further calls that search.
#[derive(Clone, Debug)]
pub struct RecordId {
    form: Form,
    prefix: Option<Prefix>,
}

#[derive(Clone, Debug)]
enum Form {
    Request { scope: Scope, space: Space, key: KeyWriter },
    Logged(Digest),
    Stored(StorageKey),
}

#[derive(Clone, Debug)]
enum Space {
    Route(Method, String),
    AllRoutes,
    Job(String),
}

impl RecordId {
    fn new(scope: Scope, space: Space, key: impl KeyPart) -> Self {
        Self { form: Form::Request { scope, space, key: KeyWriter::of(&key) }, prefix: None }
    }

    /// A request's record. `path` is the full path that was requested, not the route's template.
    /// A key from a header is a string, without its quotes.
    pub fn route(scope: Scope, method: Method, path: &str, key: impl KeyPart) -> Self {
        let path = path.split('?').next().unwrap_or(path);
        Self::new(scope, Space::Route(method, path.to_owned()), key)
    }

    /// The record of a request to an endpoint with `across_routes`, which the Stripe preset sets.
    pub fn across_routes(scope: Scope, key: impl KeyPart) -> Self {
        Self::new(scope, Space::AllRoutes, key)
    }

    /// A job's record. Without a scope a job has [`Scope::shared`].
    pub fn job(scope: Scope, name: &str, key: impl KeyPart) -> Self {
        Self::new(scope, Space::Job(name.to_owned()), key)
    }

    /// The endpoint's `key_prefix`, where it is not the service's.
    ///
    /// # Panics
    ///
    /// Unless it is 1 to 128 ASCII letters, digits and `-_.:/`.
    #[must_use]
    #[track_caller]
    pub fn key_prefix(self, prefix: &str) -> Self {
        Self { prefix: Some(Prefix::new(prefix)), ..self }
    }
}

impl From<StorageKey> for RecordId {
    fn from(key: StorageKey) -> Self {
        Self { form: Form::Stored(key), prefix: None }
    }
}

impl FromStr for RecordId {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let text = text.trim().trim_start_matches("record=").trim_matches('"');
        let logged = from_hex(&text.to_ascii_lowercase()).map(Form::Logged);
        let form = logged.or_else(|| text.parse().ok().map(Form::Stored)).ok_or(ParseError(
            "a record's id is the 64 hex digits after `record=` in the log, or its whole storage key",
        ))?;
        Ok(Self { form, prefix: None })
    }
}

impl Idempotency {
    pub(crate) async fn storage_key(&self, id: &RecordId) -> Result<StorageKey, OperatorError> {
        match &id.form {
            Form::Stored(key) => Ok(key.clone()),
            Form::Logged(identity) => {
                let query = Query {
                    prefix: id.prefix.clone(),
                    identity: Some(*identity),
                    ..Query::in_state(None)
                };
                Ok(self.0.engine.find(query).await?.ok_or(OperatorError::NotFound)?.key)
            }
            Form::Request { scope, space, key } => {
                let target = match space {
                    Space::Route(method, path) => Target::Route { method: method.as_str(), path },
                    Space::AllRoutes => Target::AllRoutes,
                    Space::Job(name) => Target::Job(name),
                };
                let prefix = id.prefix.clone().unwrap_or_else(|| self.0.key_prefix());
                let key = Key::new(key.clone()).map_err(OperatorError::of_key)?;
                Ok(identity::storage_key(prefix, scope, target, &key))
            }
        }
    }
}
