//! A `Serialize` value: the `fingerprint` option's, or a job's request.
//!
//! It has its own serializer because JSON would make `None`, `Some(None)` and NaN one value.

use std::ops::Range;

use serde::{
    Serialize, Serializer,
    de::value::Error,
    ser::{self, SerializeMap},
};

use super::{
    canonical::{Canonical, OpenMap, Tag},
    number, shape,
};

/// `Serialize`, with an error message that fits the option.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a fingerprint",
    label = "return a value that implements `serde::Serialize`"
)]
pub trait Fingerprintable: Serialize {}

#[diagnostic::do_not_recommend]
impl<T: Serialize> Fingerprintable for T {}

pub(crate) fn read(value: &(impl Serialize + ?Sized)) -> Result<Canonical, crate::model::Error> {
    let mut pass = Pass::new(Spelling::Canonical);
    let mut out = write(value, &mut pass)?;
    let spelled =
        |spelling| write(value, &mut Pass::new(spelling)).map(|out| out.as_bytes().into());
    out.literal = pass.has_tidied.then(|| spelled(Spelling::Literal)).transpose()?;
    out.verbatim = pass.has_unwrapped.then(|| spelled(Spelling::Verbatim)).transpose()?;
    Ok(out)
}

fn write(
    value: &(impl Serialize + ?Sized),
    pass: &mut Pass,
) -> Result<Canonical, crate::model::Error> {
    let mut out = Canonical::new();
    // The serializer's message may quote the value, so it is dropped.
    value.serialize(Writer(&mut out, pass)).or(Err(crate::model::Error::NotConfigured {
        fix: "the value that stands for the request fails to serialize: make its `Serialize` succeed",
    }))?;
    Ok(out)
}

#[derive(PartialEq)]
enum Spelling {
    /// Sets are sorted, and a field that is `None` is left out.
    Canonical,
    /// Both stay as they come.
    Literal,
    /// So do numbers that arrive in a [`number::WRAPPER`].
    Verbatim,
}

/// One walk through a value. It notes whether another spelling would differ.
struct Pass {
    spelling: Spelling,
    has_tidied: bool,
    has_unwrapped: bool,
}

impl Pass {
    fn new(spelling: Spelling) -> Self {
        Self { spelling, has_tidied: false, has_unwrapped: false }
    }
}

struct Writer<'a>(&'a mut Canonical, &'a mut Pass);

impl Writer<'_> {
    fn variant(self, name: &str) -> Self {
        self.0.tag(Tag::Variant);
        self.0.text(name);
        self
    }
}

macro_rules! scalars {
    ($(|$out:ident, $value:ident| $write:expr => $($method:ident: $ty:ty),+;)*) => {$($(
        fn $method(self, $value: $ty) -> Result<(), Error> {
            let $out = self.0;
            $write;
            Ok(())
        }
    )+)*};
}

impl<'a> Serializer for Writer<'a> {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = MapWriter<'a>;
    type SerializeStruct = MapWriter<'a>;
    type SerializeStructVariant = MapWriter<'a>;

    scalars! {
        |out, value| out.boolean(value) => serialize_bool: bool;
        |out, value| out.unsigned(value.into()) => serialize_u8: u8, serialize_u16: u16, serialize_u32: u32, serialize_u64: u64;
        |out, value| out.unsigned(value) => serialize_u128: u128;
        |out, value| out.signed(value.into()) => serialize_i8: i8, serialize_i16: i16, serialize_i32: i32, serialize_i64: i64;
        |out, value| out.signed(value) => serialize_i128: i128;
        |out, value| out.float(value.into()) => serialize_f32: f32;
        |out, value| out.float(value) => serialize_f64: f64;
        |out, value| out.text(value.encode_utf8(&mut [0; 4])) => serialize_char: char;
        |out, value| out.text(value) => serialize_str: &str;
        |out, value| out.field(Tag::Bytes, value) => serialize_bytes: &[u8];
        |out, _name| out.tag(Tag::Null) => serialize_unit_struct: &'static str;
    }

    fn serialize_unit(self) -> Result<(), Error> {
        self.0.tag(Tag::Null);
        Ok(())
    }

    fn serialize_none(self) -> Result<(), Error> {
        self.serialize_unit()
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<(), Error> {
        let start = self.0.position();
        value.serialize(Writer(self.0, self.1))?;
        self.0.mark_some(start);
        Ok(())
    }

    fn serialize_unit_variant(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
    ) -> Result<(), Error> {
        self.variant(variant).serialize_unit()
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        value: &T,
    ) -> Result<(), Error> {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        value: &T,
    ) -> Result<(), Error> {
        value.serialize(self.variant(variant))
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Self, Error> {
        self.0.tag(Tag::ListStart);
        Ok(self)
    }

    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Result<(), Error> {
        let Self(out, pass) = self;
        let is_set = pass.spelling == Spelling::Canonical && shape::is_unordered::<I>();
        let mut places = Vec::new();
        out.tag(Tag::ListStart);
        for item in items {
            let start = out.position();
            item.serialize(Writer(out, pass))?;
            places.extend(is_set.then(|| start..out.position()));
        }
        pass.has_tidied |= out.sort(places);
        out.tag(Tag::ListEnd);
        Ok(())
    }

    fn serialize_tuple(self, _: usize) -> Result<Self, Error> {
        self.serialize_seq(None)
    }

    fn serialize_tuple_struct(self, _: &'static str, _: usize) -> Result<Self, Error> {
        self.serialize_seq(None)
    }

    fn serialize_tuple_variant(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        _: usize,
    ) -> Result<Self, Error> {
        self.variant(variant).serialize_seq(None)
    }

    fn serialize_map(self, length: Option<usize>) -> Result<MapWriter<'a>, Error> {
        Ok(MapWriter {
            map: self.0.open_map(),
            key: 0..0,
            is_number: false,
            may_be_struct: length.is_none(),
            out: self.0,
            pass: self.1,
        })
    }

    fn serialize_struct(self, name: &'static str, _: usize) -> Result<MapWriter<'a>, Error> {
        let is_number = name == number::WRAPPER && self.1.spelling != Spelling::Verbatim;
        Ok(MapWriter { is_number, ..self.serialize_map(None)? })
    }

    fn serialize_struct_variant(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        _: usize,
    ) -> Result<MapWriter<'a>, Error> {
        self.variant(variant).serialize_map(None)
    }
}

macro_rules! lists {
    ($($list:ident: $element:ident),*) => {$(
        impl ser::$list for Writer<'_> {
            type Ok = ();
            type Error = Error;

            fn $element<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
                value.serialize(Writer(self.0, self.1))
            }

            fn end(self) -> Result<(), Error> {
                self.0.tag(Tag::ListEnd);
                Ok(())
            }
        }
    )*};
}
lists! {
    SerializeSeq: serialize_element,
    SerializeTuple: serialize_element,
    SerializeTupleStruct: serialize_field,
    SerializeTupleVariant: serialize_field
}

struct MapWriter<'a> {
    out: &'a mut Canonical,
    map: OpenMap,
    key: Range<usize>,
    is_number: bool,
    may_be_struct: bool,
    pass: &'a mut Pass,
}

impl SerializeMap for MapWriter<'_> {
    type Ok = ();
    type Error = Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<(), Error> {
        let start = self.out.position();
        key.serialize(Writer(self.out, self.pass))?;
        self.key = start..self.out.position();
        Ok(())
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        value.serialize(Writer(self.out, self.pass))?;
        self.out.end_member(self.key.clone());
        Ok(())
    }

    fn serialize_entry<K: Serialize + ?Sized, V: Serialize + ?Sized>(
        &mut self,
        key: &K,
        value: &V,
    ) -> Result<(), Error> {
        self.serialize_key(key)?;
        value.serialize(Writer(self.out, self.pass))?;
        let is_absent = self.out.has_tag_at(self.key.end, Tag::Null)
            && self.pass.spelling == Spelling::Canonical
            && self.may_be_struct
            && shape::is_field_name::<K>()
            && shape::is_option::<V>();
        match is_absent {
            true => self.out.drop_member(self.key.clone()),
            false => self.out.end_member(self.key.clone()),
        }
        self.pass.has_tidied |= is_absent;
        Ok(())
    }

    fn end(self) -> Result<(), Error> {
        if self.is_number {
            self.pass.has_unwrapped = true;
            number::close_wrapper(self.out, self.map);
        } else {
            self.out.close_map(self.map);
        }
        Ok(())
    }
}

macro_rules! structs {
    ($($structure:ident),*) => {$(
        impl ser::$structure for MapWriter<'_> {
            type Ok = ();
            type Error = Error;

            fn serialize_field<T: Serialize + ?Sized>(&mut self, name: &'static str, value: &T) -> Result<(), Error> {
                self.serialize_entry(name, value)
            }

            fn end(self) -> Result<(), Error> {
                SerializeMap::end(self)
            }
        }
    )*};
}
structs!(SerializeStruct, SerializeStructVariant);
