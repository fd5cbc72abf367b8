//! The client's key.

use super::{KeyWriter, text_of};
use crate::model::Error;

const LONGEST: usize = 255;

/// A key of 1 to 255 bytes. It has no `Debug`, so that it cannot end up in a log.
#[derive(Clone, PartialEq)]
pub(crate) struct Key(KeyWriter);

impl Key {
    pub(crate) fn new(parts: KeyWriter) -> Result<Self, Error> {
        match parts.content_length() {
            0 => Err(Error::KeyInvalid { reason: "is empty" }),
            1..=LONGEST => Ok(Self(parts)),
            _ => Err(Error::KeyInvalid { reason: "is longer than 255 bytes" }),
        }
    }

    pub(crate) fn stored(encoded: &[u8]) -> Self {
        Self(KeyWriter::stored(encoded))
    }

    pub(crate) fn encoded(&self) -> &[u8] {
        self.0.encoded()
    }

    pub(crate) fn text(&self) -> String {
        text_of(self.encoded())
    }
}
