//! Golden tests of the stored and transmitted formats of each release. The fixtures in `released/` are never edited.

mod agents;
mod comparison;
mod database;
mod json;
mod metrics;
mod openapi;
mod state_directory;
mod stores;
mod virtual_host;

use std::{fs, path::Path};

use crate::support::Value;

/// Returns the text of `relative_path` in the fixture directory of the release.
#[track_caller]
fn read_fixture(relative_path: &str) -> String {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/it/formats/released/924d294").join(relative_path);
    fs::read_to_string(&path).unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()))
}

#[track_caller]
fn read_json_fixture(relative_path: &str) -> Value {
    serde_json::from_str(&read_fixture(relative_path)).unwrap()
}

/// Returns the first sample in `json/{name}.jsonl`, which has a non-default value in every field.
#[track_caller]
fn read_first_sample(name: &str) -> Value {
    serde_json::from_str(read_fixture(&format!("json/{name}.jsonl")).lines().next().unwrap()).unwrap()
}

/// Returns the SHA-256 digest of `text` in hexadecimal, computed without the product's code.
fn compute_sha256(text: &str) -> String {
    openssl::sha::sha256(text.as_bytes()).iter().map(|byte| format!("{byte:02x}")).collect()
}
