//! Loads the active silences: those in a store, and the `[[maintenance]]` windows of a config.

use jiff::Timestamp;
use mqwarden_config::Config;
use mqwarden_core::incident::{Silence, resolve_active_silences};
use mqwarden_store::{Result, Store};

/// Evaluates each schedule once. Call it once for each scan, and match every group against the result.
pub async fn list_active_silences(store: &Store, config: &Config, now: Timestamp) -> Result<Vec<Silence>> {
    let stored = Vec::from_iter(store.list_silences(now).await?.into_iter().map(|(_, silence)| silence));
    let mut silences = resolve_active_silences(&stored, now);
    silences.extend(resolve_active_silences(&config.maintenance, now));
    Ok(silences)
}
