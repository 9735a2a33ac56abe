//! AMQP field tables, read without validating UTF-8 so that each field can be forwarded byte for byte.

use anyhow::{Context, Result, bail};
use bytes::BufMut;
use serde_json::Value;

/// Tables and arrays that are nested deeper become `null` in JSON.
const MAX_JSON_DEPTH: usize = 32;
pub const MAX_SHORT_STRING_BYTES: usize = 255;

pub const STRING_TAG: u8 = b'S';
pub const BYTES_TAG: u8 = b'x';
pub const VOID_TAG: u8 = b'V';

/// The bytes of a frame that have not been read yet.
pub struct Cursor<'a>(pub &'a [u8]);

pub struct Field<'a> {
    pub name: &'a [u8],
    pub value: FieldValue<'a>,
    /// The name, type tag and value as they were on the wire.
    pub encoded: &'a [u8],
}

#[derive(Clone, Copy)]
pub struct FieldValue<'a> {
    pub tag: u8,
    /// Without the length prefix.
    pub bytes: &'a [u8],
}

impl<'a> Cursor<'a> {
    pub fn read_bytes(&mut self, length: usize) -> Result<&'a [u8]> {
        let available = self.0.len();
        self.0.split_off(..length).with_context(|| format!("expected {length} more bytes, found {available}"))
    }

    pub fn read_array<const LENGTH: usize>(&mut self) -> Result<[u8; LENGTH]> {
        Ok(self.read_bytes(LENGTH)?.try_into()?)
    }

    pub fn read_u8(&mut self) -> Result<u8> {
        self.read_array().map(u8::from_be_bytes)
    }

    pub fn read_u16(&mut self) -> Result<u16> {
        self.read_array().map(u16::from_be_bytes)
    }

    pub fn read_u64(&mut self) -> Result<u64> {
        self.read_array().map(u64::from_be_bytes)
    }

    pub fn read_short_string(&mut self) -> Result<&'a [u8]> {
        let length = self.read_u8()?;
        self.read_bytes(length.into())
    }

    pub fn read_long_string(&mut self) -> Result<&'a [u8]> {
        let length = u32::from_be_bytes(self.read_array()?);
        self.read_bytes(length as usize)
    }

    fn read_value(&mut self) -> Result<FieldValue<'a>> {
        let tag = self.read_u8()?;
        let bytes = match tag {
            VOID_TAG => &[][..],
            b't' | b'b' | b'B' => self.read_bytes(1)?,
            b's' | b'u' => self.read_bytes(2)?,
            b'I' | b'i' | b'f' => self.read_bytes(4)?,
            b'D' => self.read_bytes(5)?,
            b'l' | b'L' | b'd' | b'T' => self.read_bytes(8)?,
            STRING_TAG | BYTES_TAG | b'A' | b'F' => self.read_long_string()?,
            _ => bail!("unknown field type tag {tag:#04x}"),
        };
        Ok(FieldValue { tag, bytes })
    }

    /// Returns `None` at the end of the table.
    pub fn read_field(&mut self) -> Result<Option<Field<'a>>> {
        let start = self.0;
        if start.is_empty() {
            return Ok(None);
        }
        let name = self.read_short_string()?;
        let value = self.read_value()?;
        Ok(Some(Field { name, value, encoded: &start[..start.len() - self.0.len()] }))
    }
}

impl FieldValue<'_> {
    pub fn to_json(self) -> Result<Value> {
        self.to_json_at_depth(0)
    }

    fn to_json_at_depth(self, depth: usize) -> Result<Value> {
        let mut cursor = Cursor(self.bytes);
        Ok(match self.tag {
            b't' => (cursor.read_u8()? != 0).into(),
            b'b' => i8::from_be_bytes(cursor.read_array()?).into(),
            b'B' => cursor.read_u8()?.into(),
            b's' => i16::from_be_bytes(cursor.read_array()?).into(),
            b'u' => cursor.read_u16()?.into(),
            b'I' => i32::from_be_bytes(cursor.read_array()?).into(),
            b'i' => u32::from_be_bytes(cursor.read_array()?).into(),
            b'l' | b'L' => i64::from_be_bytes(cursor.read_array()?).into(),
            b'T' => cursor.read_u64()?.into(),
            b'f' => f32::from_be_bytes(cursor.read_array()?).into(),
            b'd' => f64::from_be_bytes(cursor.read_array()?).into(),
            b'D' => {
                let scale = cursor.read_u8()?;
                (f64::from(u32::from_be_bytes(cursor.read_array()?)) / 10f64.powi(scale.into())).into()
            }
            STRING_TAG => String::from_utf8_lossy(self.bytes).into(),
            BYTES_TAG => self.bytes.into(),
            b'A' if depth < MAX_JSON_DEPTH => {
                let mut elements = Vec::new();
                while !cursor.0.is_empty() {
                    elements.push(cursor.read_value()?.to_json_at_depth(depth + 1)?);
                }
                elements.into()
            }
            b'F' if depth < MAX_JSON_DEPTH => {
                let mut object = serde_json::Map::new();
                while let Some(field) = cursor.read_field()? {
                    object.insert(String::from_utf8_lossy(field.name).into(), field.value.to_json_at_depth(depth + 1)?);
                }
                object.into()
            }
            _ => Value::Null,
        })
    }
}

pub fn write_short_string(output: &mut Vec<u8>, bytes: &[u8]) -> Result<()> {
    let length = u8::try_from(bytes.len()).ok().with_context(|| {
        format!("a name of {} bytes exceeds RabbitMQ's limit of {MAX_SHORT_STRING_BYTES} bytes", bytes.len())
    })?;
    output.put_u8(length);
    output.put_slice(bytes);
    Ok(())
}

/// Prefixes what `write` appends to `output` with its 32-bit length.
pub fn write_with_length(output: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>) -> Result<()>) -> Result<()> {
    output.put_u32(0);
    let start = output.len();
    write(output)?;
    let length = u32::try_from(output.len() - start)?;
    output[start - 4..start].copy_from_slice(&length.to_be_bytes());
    Ok(())
}

/// Returns the type tag that `write_untyped_value` chooses for `bytes`.
pub fn get_untyped_tag(bytes: &[u8]) -> u8 {
    if std::str::from_utf8(bytes).is_ok() { STRING_TAG } else { BYTES_TAG }
}

pub fn write_untyped_value(output: &mut Vec<u8>, bytes: &[u8]) -> Result<()> {
    output.put_u8(get_untyped_tag(bytes));
    output.put_u32(u32::try_from(bytes.len())?);
    output.put_slice(bytes);
    Ok(())
}

/// Integers become signed 64-bit fields; a headers exchange compares integers of any width by value.
pub fn write_json_value(output: &mut Vec<u8>, value: &Value) -> Result<()> {
    match value {
        Value::Null => output.put_u8(VOID_TAG),
        Value::Bool(boolean) => output.put_slice(&[b't', u8::from(*boolean)]),
        Value::Number(number) => match (number.as_i64(), number.as_f64()) {
            (Some(integer), _) => {
                output.put_u8(b'l');
                output.put_i64(integer);
            }
            (None, Some(float)) if !number.is_u64() => {
                output.put_u8(b'd');
                output.put_f64(float);
            }
            // No AMQP type holds an integer above `i64::MAX` exactly.
            _ => write_untyped_value(output, number.to_string().as_bytes())?,
        },
        Value::String(text) => write_untyped_value(output, text.as_bytes())?,
        Value::Array(elements) => {
            output.put_u8(b'A');
            write_with_length(output, |output| {
                elements.iter().try_for_each(|element| write_json_value(output, element))
            })?;
        }
        Value::Object(object) => {
            output.put_u8(b'F');
            write_with_length(output, |output| {
                object.iter().try_for_each(|(name, value)| {
                    write_short_string(output, name.as_bytes())?;
                    write_json_value(output, value)
                })
            })?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn generate_json() -> impl Strategy<Value = Value> {
        let leaf = prop_oneof![
            Just(Value::Null),
            any::<bool>().prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            (-1e9..1e9f64).prop_map(Value::from),
            ".{0,8}".prop_map(Value::from),
        ];
        leaf.prop_recursive(3, 16, 4, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                prop::collection::vec((".{0,4}", inner), 0..4).prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn json_round_trips_and_corrupt_input_does_not_panic(
            value in generate_json(),
            index in any::<prop::sample::Index>(),
            mask in 1u8..,
        ) {
            let mut encoded = Vec::new();
            write_json_value(&mut encoded, &value).unwrap();
            prop_assert_eq!(Cursor(&encoded).read_value().unwrap().to_json().unwrap(), value);
            let index = index.index(encoded.len());
            prop_assert!(Cursor(&encoded[..index]).read_value().is_err());
            encoded[index] ^= mask;
            let _ = Cursor(&encoded).read_value().and_then(FieldValue::to_json);
        }
    }
}
