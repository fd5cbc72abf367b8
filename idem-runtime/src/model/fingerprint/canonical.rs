//! One spelling for every value: tagged, self-delimiting, with each map sorted by key.

use std::ops::Range;

use crate::support::binary::{Hasher, Purpose, Sink};

/// A map longer than this is replaced by its digest, so that the maps around it do not move its
/// bytes again. That keeps the work linear at any depth.
const LONGEST_INLINE_MAP: usize = 512;

#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum Tag {
    Null = b'n',
    False = b'f',
    True = b't',
    Unsigned = b'u',
    Negative = b'-',
    Float = b'd',
    /// A JSON number, exactly.
    Decimal = b'#',
    Text = b's',
    Bytes = b'b',
    /// `Some` around a null, which would otherwise read as `None`.
    SomeNull = b'?',
    Ignored = b'_',
    Variant = b'v',
    ListStart = b'[',
    ListEnd = b']',
    MapStart = b'{',
    MapEnd = b'}',
    MapDigest = b'%',
}

pub(crate) struct Canonical {
    bytes: Vec<u8>,
    /// The finished members of every map that is still open, innermost last.
    members: Vec<Member>,
    /// A serialized value with its `None` fields, and its sets in the order in which they came, if
    /// that is another spelling. Stored records may have the digest of this form alone.
    pub(super) literal: Option<Box<[u8]>>,
    /// The same with its numbers still in serde_json's wrappers, if it had any.
    pub(super) verbatim: Option<Box<[u8]>>,
}

struct Member {
    key: Range<usize>,
    end: usize,
}

pub(super) struct OpenMap {
    start: usize,
    first_member: usize,
}

impl Canonical {
    pub(super) fn new() -> Self {
        Self {
            bytes: Vec::with_capacity(512),
            members: Vec::with_capacity(16),
            literal: None,
            verbatim: None,
        }
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(super) fn as_literal(&self) -> &[u8] {
        self.literal.as_deref().unwrap_or(&self.bytes)
    }

    #[inline]
    pub(super) fn position(&self) -> usize {
        self.bytes.len()
    }

    #[inline]
    pub(super) fn tag(&mut self, tag: Tag) {
        self.bytes.push(tag as u8);
    }

    #[inline]
    pub(super) fn field(&mut self, tag: Tag, bytes: &[u8]) {
        self.tag(tag);
        self.bytes.field(bytes);
    }

    #[inline]
    pub(super) fn text(&mut self, text: &str) {
        self.field(Tag::Text, text.as_bytes());
    }

    #[inline]
    pub(super) fn boolean(&mut self, value: bool) {
        self.tag(if value { Tag::True } else { Tag::False });
    }

    #[inline]
    pub(super) fn unsigned(&mut self, value: u128) {
        self.magnitude(Tag::Unsigned, value);
    }

    #[inline]
    pub(super) fn signed(&mut self, value: i128) {
        self.magnitude(if value < 0 { Tag::Negative } else { Tag::Unsigned }, value.unsigned_abs());
    }

    #[inline]
    fn magnitude(&mut self, sign: Tag, magnitude: u128) {
        self.tag(sign);
        self.bytes.number(magnitude as u64);
        self.bytes.number((magnitude >> 64) as u64);
    }

    #[inline]
    pub(super) fn float(&mut self, value: f64) {
        self.tag(Tag::Float);
        // A NaN's bits depend on the processor that made it.
        let bits = if value.is_nan() { u64::MAX } else { value.to_bits() };
        self.bytes.raw(&bits.to_be_bytes());
    }

    /// The tag of the value that was written at `position`.
    #[inline]
    pub(super) fn has_tag_at(&self, position: usize, tag: Tag) -> bool {
        self.bytes.get(position) == Some(&(tag as u8))
    }

    /// Marks the value just written at `position` as a `Some`, where that makes a difference.
    pub(super) fn mark_some(&mut self, position: usize) {
        if self.has_tag_at(position, Tag::Null) || self.has_tag_at(position, Tag::SomeNull) {
            self.bytes.insert(position, Tag::SomeNull as u8);
        }
    }

    /// Sorts the values that were written last, at `places`. Says whether any has moved.
    pub(super) fn sort(&mut self, mut places: Vec<Range<usize>>) -> bool {
        let (bytes, start) = (&mut self.bytes, places.first().map_or(0, |first| first.start));
        if places.is_sorted_by_key(|place| &bytes[place.clone()]) {
            return false;
        }
        let end = bytes.len();
        places.sort_unstable_by_key(|place| &bytes[place.clone()]);
        places.into_iter().for_each(|place| bytes.extend_from_within(place));
        bytes.drain(start..end);
        true
    }

    /// The text of the string that was written at `position`.
    pub(super) fn text_at(&self, position: usize) -> Option<&[u8]> {
        let written =
            self.bytes.get(position + 1..).filter(|_| self.has_tag_at(position, Tag::Text))?;
        crate::support::binary::Reader(written).field()
    }

    #[inline]
    pub(super) fn open_map(&mut self) -> OpenMap {
        let map = OpenMap { start: self.position(), first_member: self.members.len() };
        self.tag(Tag::MapStart);
        map
    }

    /// Ends the member whose key was written at `key`, and whose value has followed it.
    #[inline]
    pub(super) fn end_member(&mut self, key: Range<usize>) {
        self.members.push(Member { key, end: self.position() });
    }

    pub(super) fn drop_member(&mut self, key: Range<usize>) {
        self.bytes.truncate(key.start);
    }

    /// The text under `name`, if that is the open map's only member.
    pub(super) fn only_text_under(&self, map: &OpenMap, name: &str) -> Option<&[u8]> {
        let [Member { key, .. }] = self.members.get(map.first_member..)? else { return None };
        self.text_at(key.end).filter(|_| self.text_at(key.start) == Some(name.as_bytes()))
    }

    pub(super) fn drop_map(&mut self, map: OpenMap) {
        self.bytes.truncate(map.start);
        self.members.truncate(map.first_member);
    }

    /// Members with the same key keep their order, since that decides which of them wins.
    pub(super) fn close_map(&mut self, map: OpenMap) {
        let Self { bytes, members, .. } = self;
        let own = members.get_mut(map.first_member..).unwrap_or_default();
        // An encoded key starts with its length, so most comparisons end within two bytes.
        own.sort_by(|a, b| bytes[a.key.clone()].iter().cmp(&bytes[b.key.clone()]));
        let (first, end) = (map.start + 1, bytes.len());
        if end - first > LONGEST_INLINE_MAP {
            let mut hasher = Hasher::new(Purpose::LargeMap);
            own.iter().for_each(|member| hasher.raw(&bytes[member.key.start..member.end]));
            bytes.truncate(map.start);
            bytes.push(Tag::MapDigest as u8);
            bytes.raw(&hasher.finish());
        } else {
            own.iter().for_each(|member| bytes.extend_from_within(member.key.start..member.end));
            bytes.drain(first..end);
            bytes.push(Tag::MapEnd as u8);
        }
        members.truncate(map.first_member);
    }
}
