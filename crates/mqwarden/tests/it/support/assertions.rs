//! Partial matching of JSON values and of text.

use serde_json::Value;

/// Returns whether `actual` matches `expected`. Objects in `actual` may have more keys. An expected string that starts
/// with `~` is a list of substrings, separated by `~`.
pub fn matches_json(actual: &Value, expected: &Value) -> bool {
    match (actual, expected) {
        (Value::Object(actual), Value::Object(expected)) => {
            expected.iter().all(|(key, expected)| actual.get(key).is_some_and(|actual| matches_json(actual, expected)))
        }
        (Value::Array(actual), Value::Array(expected)) => {
            actual.len() == expected.len()
                && actual.iter().zip(expected).all(|(actual, expected)| matches_json(actual, expected))
        }
        (Value::String(actual), Value::String(expected)) if expected.starts_with('~') => {
            expected.split('~').all(|part| actual.contains(part))
        }
        _ => actual == expected,
    }
}

#[track_caller]
pub fn assert_matches_json(actual: &Value, expected: Value) {
    assert!(matches_json(actual, &expected), "expected {expected:#}\nin {actual:#}");
}

#[track_caller]
pub fn assert_contains_all(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "expected {part:?} in:\n{text}");
    }
}
