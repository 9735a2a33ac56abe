//! The message fields that a filter can read. A broker adapter reads them from the raw bytes, so that a message which
//! does not match is never fully decoded.

use memchr::memmem::Finder;

use crate::message::{HeaderType, Message, TYPE_HEADER};

/// A property name with a precompiled substring searcher.
#[derive(Clone, Debug)]
pub struct Property {
    pub name: String,
    /// Finds the name and the byte that follows it in RocketMQ's packed form.
    finder: Finder<'static>,
}

impl Property {
    pub fn new(name: &str) -> Self {
        Self { name: name.to_owned(), finder: Finder::new(&[name.as_bytes(), b"\x01"].concat()).into_owned() }
    }

    /// Returns this property's value in `packed_properties`, whose format is `name 0x01 value 0x02`.
    pub fn find_value<'a>(&self, packed_properties: &'a [u8]) -> Option<&'a [u8]> {
        let mut search_offset = 0;
        loop {
            let name_offset = search_offset + self.finder.find(&packed_properties[search_offset..])?;
            search_offset = name_offset + self.name.len() + 1;
            if name_offset == 0 || packed_properties[name_offset - 1] == 2 {
                let remainder = &packed_properties[search_offset..];
                return Some(&remainder[..remainder.iter().position(|byte| *byte == 2).unwrap_or(remainder.len())]);
            }
        }
    }
}

pub trait MessageFields {
    fn get_property(&self, name: &Property) -> Option<&[u8]>;
    fn tag(&self) -> Option<&[u8]>;
    fn key(&self) -> Option<&[u8]>;
    /// Returns the payload, which the implementation may have to decompress first.
    fn body(&self) -> &[u8];

    /// Returns whether `key` is the key or, on RocketMQ, one of the keys.
    fn has_key(&self, key: &[u8]) -> bool {
        self.key() == Some(key)
    }

    /// Returns whether `id` identifies the message. It is false for fields that have no id.
    fn has_id(&self, _id: &str) -> bool {
        false
    }
}

impl MessageFields for Message {
    fn get_property(&self, Property { name, .. }: &Property) -> Option<&[u8]> {
        let header = self.headers.iter().rfind(|header| header.name == *name);
        let header = header.filter(|header| header.value_type != HeaderType::Null).map(|header| &*header.value.0);
        header.or_else(|| self.content_type.as_ref().filter(|_| name == TYPE_HEADER).map(String::as_bytes))
    }

    fn tag(&self) -> Option<&[u8]> {
        self.tag.as_ref().map(String::as_bytes)
    }

    fn key(&self) -> Option<&[u8]> {
        self.key.as_ref().map(|key| &*key.0)
    }

    fn body(&self) -> &[u8] {
        &self.payload
    }

    fn has_id(&self, id: &str) -> bool {
        self.id == id
    }
}
