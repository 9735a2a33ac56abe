//! The properties in a content header. RabbitMQ does not require their strings to be UTF-8, so they stay bytes.

use anyhow::Result;
use bytes::BufMut;

use super::table::{Cursor, write_short_string};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Property {
    ContentType,
    ContentEncoding,
    Headers,
    DeliveryMode,
    Priority,
    CorrelationId,
    ReplyTo,
    Expiration,
    MessageId,
    Timestamp,
    Type,
    UserId,
    AppId,
    ClusterId,
}

/// In wire order.
const PROPERTIES: [Property; 14] = {
    use Property::*;
    [
        ContentType,
        ContentEncoding,
        Headers,
        DeliveryMode,
        Priority,
        CorrelationId,
        ReplyTo,
        Expiration,
        MessageId,
        Timestamp,
        Type,
        UserId,
        AppId,
        ClusterId,
    ]
};

impl Property {
    fn get_flag(self) -> u16 {
        0x8000 >> self as u16
    }
}

/// The value of each property that is present, without its length prefix.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Properties<'a>([Option<&'a [u8]>; PROPERTIES.len()]);

impl<'a> Properties<'a> {
    pub fn get(&self, property: Property) -> Option<&'a [u8]> {
        self.0[property as usize]
    }

    pub fn set(&mut self, property: Property, value: Option<&'a [u8]>) {
        self.0[property as usize] = value;
    }

    /// `encoded` starts at the property flags.
    pub fn decode(encoded: &'a [u8]) -> Result<Self> {
        let mut cursor = Cursor(encoded);
        let flags = cursor.read_u16()?;
        let mut properties = Self::default();
        for property in PROPERTIES.into_iter().filter(|property| flags & property.get_flag() != 0) {
            let value = match property {
                Property::Headers => cursor.read_long_string()?,
                Property::DeliveryMode | Property::Priority => cursor.read_bytes(1)?,
                Property::Timestamp => cursor.read_bytes(8)?,
                _ => cursor.read_short_string()?,
            };
            properties.set(property, Some(value));
        }
        Ok(properties)
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        let iter_present = || PROPERTIES.into_iter().filter_map(|property| Some((property, self.get(property)?)));
        let mut output = Vec::with_capacity(2 + iter_present().map(|(_, value)| value.len() + 4).sum::<usize>());
        output.put_u16(iter_present().map(|(property, _)| property.get_flag()).sum());
        for (property, value) in iter_present() {
            match property {
                Property::Headers => {
                    output.put_u32(u32::try_from(value.len())?);
                    output.put_slice(value);
                }
                Property::DeliveryMode | Property::Priority | Property::Timestamp => output.put_slice(value),
                _ => write_short_string(&mut output, value)?,
            }
        }
        Ok(output)
    }
}
