//! Extracts one field of a JSON body without allocating the rest of the document.

use std::{borrow::Cow, fmt};

use serde::de::{Deserialize, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

#[derive(Clone, Debug)]
pub enum PathSegment {
    Member(String),
    Index(usize),
}

/// Returns the field at `path`: a string unescaped, and any other value as its JSON text. Returns `None` if the field
/// is missing or `null`, or if `body` is not valid JSON.
pub fn find_field<'a>(body: &'a [u8], path: &[PathSegment]) -> Option<Cow<'a, [u8]>> {
    if path.is_empty() {
        return Some(body.into());
    }
    let mut reader = serde_json::Deserializer::from_slice(body.strip_prefix(b"\xef\xbb\xbf").unwrap_or(body));
    let raw = PathSeed(path).deserialize(&mut reader).ok()??.get();
    reader.end().ok()?;
    match raw.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(unquoted) if !unquoted.contains('\\') => Some(unquoted.as_bytes().into()),
        Some(_) => Some(serde_json::from_str::<String>(raw).ok()?.into_bytes().into()),
        None => (raw != "null").then_some(raw.as_bytes().into()),
    }
}

#[derive(Clone, Copy)]
struct PathSeed<'p>(&'p [PathSegment]);

impl<'de> DeserializeSeed<'de> for PathSeed<'_> {
    type Value = Option<&'de RawValue>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        match self.0.first() {
            None => Deserialize::deserialize(deserializer).map(Some),
            Some(PathSegment::Member(_)) => deserializer.deserialize_map(self),
            Some(PathSegment::Index(_)) => deserializer.deserialize_seq(self),
        }
    }
}

impl<'de> Visitor<'de> for PathSeed<'_> {
    type Value = Option<&'de RawValue>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object or a list")
    }

    /// If a name is repeated, the last member is used, as in most JSON parsers.
    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let [PathSegment::Member(name), rest @ ..] = self.0 else { return Ok(None) };
        let mut found = None;
        while let Some(is_match) = map.next_key_seed(NameMatcher(name))? {
            if is_match {
                found = map.next_value_seed(PathSeed(rest))?;
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        Ok(found)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let [PathSegment::Index(index), rest @ ..] = self.0 else { return Ok(None) };
        for _ in 0..*index {
            if list.next_element::<IgnoredAny>()?.is_none() {
                return Ok(None);
            }
        }
        let Some(found) = list.next_element_seed(PathSeed(rest))? else { return Ok(None) };
        while list.next_element::<IgnoredAny>()?.is_some() {}
        Ok(found)
    }
}

/// Deserializes an object key to whether it equals the given name, without allocating.
struct NameMatcher<'p>(&'p str);

impl<'de> DeserializeSeed<'de> for NameMatcher<'_> {
    type Value = bool;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<bool, D::Error> {
        deserializer.deserialize_bytes(self)
    }
}

impl Visitor<'_> for NameMatcher<'_> {
    type Value = bool;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a name")
    }

    fn visit_bytes<E>(self, name: &[u8]) -> Result<bool, E> {
        Ok(name == self.0.as_bytes())
    }
}
