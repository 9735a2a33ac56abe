//! The released OpenAPI document, without its prose. Nothing in it may be removed or become required.

use super::read_json_fixture;
use crate::support::*;

/// Compares the parts of two OpenAPI documents.
struct DocumentComparison<'a> {
    released_document: &'a Value,
    current_document: &'a Value,
}

fn list_items(array: &Value) -> &[Value] {
    array.as_array().map_or(&[], Vec::as_slice)
}

/// Returns the properties and parameters that `current` requires and `released` did not. A response may gain one.
fn find_new_requirements(released: &Value, current: &Value, is_request: bool) -> Vec<String> {
    let mut names = Vec::new();
    for name in list_items(&current["required"]) {
        let was_declared = released["properties"].get(name.as_str().unwrap()).is_some();
        if (is_request || was_declared) && !list_items(&released["required"]).contains(name) {
            names.push(name.to_string());
        }
    }
    for parameter in list_items(&current["parameters"]).iter().filter(|parameter| parameter["required"] == true) {
        let mut released_parameters = list_items(&released["parameters"]).iter();
        if !released_parameters.any(|other| other["name"] == parameter["name"] && other["required"] == true) {
            names.push(parameter["name"].to_string());
        }
    }
    if current["requestBody"]["required"] == true && released["requestBody"]["required"] != true {
        names.push("requestBody".to_owned());
    }
    names
}

impl DocumentComparison<'_> {
    /// Returns the incompatible changes from `released` to `current`. `is_request` is true within a request body.
    fn compare(&self, path: &str, released: &Value, current: &Value, is_request: bool) -> Vec<String> {
        match (released, current) {
            (Value::Object(_), Value::Object(_)) => self.compare_objects(path, released, current, is_request),
            (Value::Array(released_items), Value::Array(current_items)) => released_items
                .iter()
                .filter(|item| {
                    current_items.iter().all(|other| !self.compare(path, item, other, is_request).is_empty())
                })
                .map(|item| format!("{path} has no item that is compatible with {item}"))
                .collect(),
            _ if released == current => Vec::new(),
            _ => vec![format!("{path} is {current}, expected {released}")],
        }
    }

    fn compare_objects(&self, path: &str, released: &Value, current: &Value, is_request: bool) -> Vec<String> {
        let new_requirements = find_new_requirements(released, current, is_request);
        let mut changes = Vec::from_iter(new_requirements.iter().map(|name| format!("{path} now requires {name}")));
        for (key, released_value) in released.as_object().unwrap().iter().filter(|(key, _)| *key != "required") {
            let is_request = is_request || key == "requestBody";
            changes.extend(self.compare(&format!("{path}.{key}"), released_value, &current[key], is_request));
        }
        if is_request && let Some(reference) = released["$ref"].as_str() {
            let pointer = reference.trim_start_matches('#');
            let released_schema = self.released_document.pointer(pointer).unwrap();
            let current_schema = self.current_document.pointer(pointer).unwrap_or(&Value::Null);
            changes.extend(self.compare(reference, released_schema, current_schema, true));
        }
        changes
    }
}

fn find_incompatible_changes(released_document: &Value, current_document: &Value) -> Vec<String> {
    DocumentComparison { released_document, current_document }.compare("", released_document, current_document, false)
}

#[test]
fn released_document_is_still_valid() {
    let current_document = InstanceFixture::start_new(ADMIN_CONFIG).call_admin_api("GET", "openapi.json", Value::Null);
    assert_eq!(find_incompatible_changes(&read_json_fixture("openapi.json"), &current_document), Vec::<String>::new());
}

#[test]
fn removals_and_new_requirements_are_detected() {
    let released_document = read_json_fixture("openapi.json");
    for (pointer, replacement) in [
        ("/paths/~1jobs/get", Value::Null),
        ("/paths/~1groups/get/parameters/0/required", json!(true)),
        ("/components/schemas/Group/properties/lag", Value::Null),
        ("/components/schemas/NewSilence/required", json!(["group", "for", "added"])),
        ("/components/schemas/Group/properties/lag/type", json!(["string", "null"])),
    ] {
        let mut changed_document = released_document.clone();
        *changed_document.pointer_mut(pointer).unwrap_or_else(|| panic!("no value at {pointer}")) = replacement;
        assert!(!find_incompatible_changes(&released_document, &changed_document).is_empty(), "{pointer}");
    }
}
