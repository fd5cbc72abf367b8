//! Values that can name a key or a caller.

use std::{borrow::Cow, fmt, rc::Rc, sync::Arc};

use uuid::Uuid;

use crate::support::binary::{Reader, ShortBytes, Sink};

const TEXT: u8 = b's';
const INTEGER: u8 = b'i';
const UUID: u8 = b'u';
const OPEN: u8 = b'(';
const CLOSE: u8 = b')';

/// A value that can be a key, a scope or a replay scope.
///
/// Strings, integers, UUIDs and tuples of them are. Values of different kinds never collide (`7`
/// is not `"7"`), nor do tuples that are split differently. An integer's width does not count, and
/// neither does a type that only wraps another:
///
/// ```
/// use idem_runtime::{KeyPart, KeyWriter};
///
/// struct UserId(u64);
///
/// impl KeyPart for UserId {
///     fn write_to(&self, out: &mut KeyWriter) { self.0.write_to(out) }
/// }
/// ```
///
/// What a type writes is part of the storage key. Keep it the same across deploys, and for an enum
/// write the variant too: `("user", id).write_to(out)`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a key or a scope",
    label = "use a string, an integer, a UUID or a tuple of them",
    note = "for a type of your own, implement `idem_runtime::KeyPart`"
)]
pub trait KeyPart {
    /// Writes the parts that tell this value from every other.
    fn write_to(&self, out: &mut KeyWriter);
}

/// What a [`KeyPart`] writes to.
#[derive(Clone, PartialEq, Eq)]
pub struct KeyWriter {
    encoded: ShortBytes,
    content_length: usize,
}

impl KeyWriter {
    pub(crate) fn of(part: &(impl KeyPart + ?Sized)) -> Self {
        let mut writer = Self { encoded: ShortBytes::new(), content_length: 0 };
        part.write_to(&mut writer);
        writer
    }

    pub(super) fn stored(encoded: &[u8]) -> Self {
        Self { encoded: encoded.into(), content_length: encoded.len() }
    }

    /// `None` for a value with nothing in it, which would put unrelated callers together.
    pub(crate) fn non_empty(self) -> Option<Self> {
        (self.content_length > 0).then_some(self)
    }

    pub(crate) fn encoded(&self) -> &[u8] {
        &self.encoded
    }

    pub(super) fn content_length(&self) -> usize {
        self.content_length
    }

    fn push(&mut self, tag: u8, content: &[u8]) {
        self.encoded.byte(tag);
        self.encoded.field(content);
        self.content_length += content.len();
    }
}

/// Encoded parts for people to read: joined with `:`, and with bytes that are not UTF-8 replaced.
pub(crate) fn text_of(encoded: &[u8]) -> String {
    let (mut reader, mut contents) = (Reader(encoded), Vec::new());
    while let Some(tag) = reader.byte() {
        if tag != OPEN && tag != CLOSE {
            contents.extend(reader.field());
        }
    }
    String::from_utf8_lossy(&contents.join(&b':')).into_owned()
}

/// The bytes of the string, if the encoded parts are just that.
pub(crate) fn lone_string(encoded: &[u8]) -> Option<&[u8]> {
    let mut reader = Reader(encoded.strip_prefix(&[TEXT])?);
    reader.field().filter(|_| reader.is_empty())
}

impl fmt::Debug for KeyWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyWriter").finish_non_exhaustive()
    }
}

/// Bytes are a string that need not be UTF-8.
impl KeyPart for [u8] {
    fn write_to(&self, out: &mut KeyWriter) {
        out.push(TEXT, self);
    }
}

impl KeyPart for Vec<u8> {
    fn write_to(&self, out: &mut KeyWriter) {
        self.as_slice().write_to(out);
    }
}

impl KeyPart for str {
    fn write_to(&self, out: &mut KeyWriter) {
        self.as_bytes().write_to(out);
    }
}

impl KeyPart for String {
    fn write_to(&self, out: &mut KeyWriter) {
        self.as_bytes().write_to(out);
    }
}

impl KeyPart for Uuid {
    fn write_to(&self, out: &mut KeyWriter) {
        out.push(UUID, self.hyphenated().encode_lower(&mut Uuid::encode_buffer()).as_bytes());
    }
}

impl<T: KeyPart + ToOwned + ?Sized> KeyPart for Cow<'_, T> {
    fn write_to(&self, out: &mut KeyWriter) {
        (**self).write_to(out);
    }
}

macro_rules! pointers {
    ($($pointer:ty),*) => {$(
        impl<T: KeyPart + ?Sized> KeyPart for $pointer {
            fn write_to(&self, out: &mut KeyWriter) {
                (**self).write_to(out);
            }
        }
    )*};
}
pointers!(&T, Box<T>, Rc<T>, Arc<T>);

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl KeyPart for $integer {
            fn write_to(&self, out: &mut KeyWriter) {
                out.push(INTEGER, itoa::Buffer::new().format(*self).as_bytes());
            }
        }
    )*};
}
integers!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize);

macro_rules! tuples {
    ($(($($part:ident $index:tt),+))*) => {$(
        impl<$($part: KeyPart),+> KeyPart for ($($part,)+) {
            fn write_to(&self, out: &mut KeyWriter) {
                out.encoded.byte(OPEN);
                $(self.$index.write_to(out);)+
                out.encoded.byte(CLOSE);
            }
        }
    )*};
}
tuples! {
    (A 0)
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7)
}
