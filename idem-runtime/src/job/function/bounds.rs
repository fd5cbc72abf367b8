//! What a function and its closures may return. Each trait words the error for a missing bound.

use serde::{Serialize, de::DeserializeOwned};

use crate::model::{
    Error,
    identity::{KeyPart, KeyWriter},
};

/// A `Result`, under any alias.
#[diagnostic::on_unimplemented(
    message = "a job can be refused, so it returns a `Result`, not `{Self}`",
    label = "return `Result<{Self}, E>`, with an error that implements `From<idem_runtime::Error>`"
)]
pub trait Returnable {
    type Value;
    type Error;

    fn of(result: Result<Self::Value, Self::Error>) -> Self;
    fn into_result(self) -> Result<Self::Value, Self::Error>;
}

#[diagnostic::do_not_recommend]
impl<T, E> Returnable for Result<T, E> {
    type Value = T;
    type Error = E;

    fn of(result: Self) -> Self {
        result
    }

    fn into_result(self) -> Self {
        self
    }
}

/// A function's value.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be stored and replayed",
    label = "the value must implement `serde::Serialize` and `serde::de::DeserializeOwned`"
)]
pub trait Storable: Serialize + DeserializeOwned {}

#[diagnostic::do_not_recommend]
impl<T: Serialize + DeserializeOwned> Storable for T {}

/// The value of a `resume` closure.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be saved for the resumer",
    label = "the value must implement `serde::Serialize`"
)]
pub trait Savable: Serialize {}

#[diagnostic::do_not_recommend]
impl<T: Serialize> Savable for T {}

/// A function's error.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot hold idem's own errors, such as `in_progress`",
    label = "the error must implement `From<idem_runtime::Error>`"
)]
pub trait Refusable: From<Error> {}

#[diagnostic::do_not_recommend]
impl<E: From<Error>> Refusable for E {}

/// The value of a `key`, `scope` or `replay_scope` closure, on a function whose error is `E`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a key or a scope",
    label = "return a string, an integer, a UUID or a tuple of them, perhaps in an `Option`, or in a `Result` whose error converts into `{E}`",
    note = "for a type of your own, implement `idem_runtime::KeyPart`"
)]
pub trait KeyValue<E> {
    fn parts(self) -> Result<Option<KeyWriter>, E>;
}

#[diagnostic::do_not_recommend]
impl<T: KeyPart, E> KeyValue<E> for T {
    fn parts(self) -> Result<Option<KeyWriter>, E> {
        Ok(Some(KeyWriter::of(&self)))
    }
}

macro_rules! options {
    ($($option:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<T: KeyPart, E> KeyValue<E> for $option {
            fn parts(self) -> Result<Option<KeyWriter>, E> {
                Ok(self.as_ref().and_then(|part| KeyWriter::of(part).non_empty()))
            }
        }
    )*};
}
options!(Option<T>, &Option<T>, &&Option<T>);

#[diagnostic::do_not_recommend]
impl<T: KeyValue<E>, F, E: From<F>> KeyValue<E> for Result<T, F> {
    fn parts(self) -> Result<Option<KeyWriter>, E> {
        self?.parts()
    }
}
