//! Comparisons of released JSON with current JSON that permit added keys and nothing else.

use std::fmt;

use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::support::Value;

/// Collects the entries of an object in document order, which `Value` does not retain.
struct EntryVisitor;

impl<'de> Visitor<'de> for EntryVisitor {
    type Value = Vec<(String, &'de RawValue)>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut entries = Vec::new();
        while let Some(entry) = map.next_entry()? {
            entries.push(entry);
        }
        Ok(entries)
    }
}

fn parse_object(text: &str) -> Option<Vec<(String, &RawValue)>> {
    serde_json::Deserializer::from_str(text).deserialize_map(EntryVisitor).ok()
}

fn parse_array(text: &str) -> Option<Vec<&RawValue>> {
    serde_json::from_str(text).ok()
}

/// Fails unless `current` has every key of `released`, in the same order and with the same value.
pub fn check_preserved(path: &str, released: &str, current: &str) -> Result<(), String> {
    if let (Some(released_entries), Some(current_entries)) = (parse_object(released), parse_object(current)) {
        let mut remaining_entries = current_entries.iter();
        for (key, released_value) in released_entries {
            let Some((_, current_value)) = remaining_entries.find(|(current_key, _)| *current_key == key) else {
                return Err(format!("{path}.{key} is missing or out of order in {current}"));
            };
            check_preserved(&format!("{path}.{key}"), released_value.get(), current_value.get())?;
        }
        return Ok(());
    }
    if let (Some(released_items), Some(current_items)) = (parse_array(released), parse_array(current))
        && released_items.len() == current_items.len()
    {
        for (index, (released_item, current_item)) in released_items.iter().zip(current_items).enumerate() {
            check_preserved(&format!("{path}[{index}]"), released_item.get(), current_item.get())?;
        }
        return Ok(());
    }
    let parse_value = |text: &str| serde_json::from_str::<Value>(text).unwrap();
    if parse_value(released) == parse_value(current) {
        Ok(())
    } else {
        Err(format!("{path} is {current}, expected {released}"))
    }
}

/// Asserts that `current` has every object key of `released`, at any depth, with a value of the same JSON type.
/// A null in `released` matches any type.
#[track_caller]
pub fn assert_same_shape(path: &str, released: &Value, current: &Value) {
    assert!(
        released.is_null() || std::mem::discriminant(released) == std::mem::discriminant(current),
        "{path} is {current}, expected the type of {released}"
    );
    for (key, released_value) in released.as_object().into_iter().flatten() {
        let current_value = current.get(key).unwrap_or_else(|| panic!("{path}.{key} is missing in {current}"));
        assert_same_shape(&format!("{path}.{key}"), released_value, current_value);
    }
}

#[test]
fn only_added_keys_are_permitted() {
    let released = r#"{"first":1,"second":[{"inner":"text"}]}"#;
    let extended = r#"{"added":0,"first":1,"second":[{"inner":"text","added":0}]}"#;
    assert_eq!(check_preserved("sample", released, extended), Ok(()));
    for incompatible in [
        r#"{"first":1}"#,
        r#"{"first":0,"second":[{"inner":"text"}]}"#,
        r#"{"first":1,"second":[]}"#,
        r#"{"first":1,"second":[{"renamed":"text"}]}"#,
        r#"{"second":[{"inner":"text"}],"first":1}"#,
    ] {
        assert!(check_preserved("sample", released, incompatible).is_err(), "{incompatible} was accepted");
    }
}
