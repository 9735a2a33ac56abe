//! Stored records that cannot be decoded. Each is logged once and skipped, so that it blocks no other record.

use std::{collections::BTreeSet, fmt::Display};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;

/// Bounds the memory of `LOGGED_RECORDS`. A record may be logged again after this many others.
const MAX_LOGGED_RECORDS: usize = 10_000;

/// The table and the key of each record that has been logged.
static LOGGED_RECORDS: Mutex<BTreeSet<(String, String)>> = Mutex::new(BTreeSet::new());

/// Logs that the row `key` of `table` is unreadable, unless that has been logged.
pub fn log_record(table: &str, key: impl Display, error: impl Display) {
    let key = key.to_string();
    let mut logged_records = LOGGED_RECORDS.lock();
    if logged_records.len() >= MAX_LOGGED_RECORDS {
        logged_records.clear();
    }
    if logged_records.insert((table.to_owned(), key.clone())) {
        let reason = format!("{error:.200}", error = error.to_string());
        tracing::error!(?key, %table, error = %reason.escape_debug(), "skipping an unreadable stored record");
    }
}

/// Decodes `json`, which is from the row `key` of `table`. Logs the row and returns `None` if that fails.
pub fn decode_record<T: DeserializeOwned>(table: &str, key: impl Display, json: &str) -> Option<T> {
    serde_json::from_str(json).inspect_err(|error| log_record(table, key, error)).ok()
}
