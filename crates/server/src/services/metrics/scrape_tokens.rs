//! Caches the tokens of recent scrapes, so that scraping continues while the store's token table is unavailable.

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

/// How long after its last accepted scrape a token is still accepted without the store.
const FALLBACK_TTL: Duration = Duration::from_mins(5);

/// The time of the last accepted scrape, by token digest.
#[derive(Default)]
pub struct ScrapeTokens(Mutex<BTreeMap<String, Instant>>);

impl ScrapeTokens {
    pub fn contains(&self, digest: &str) -> bool {
        let mut tokens = self.0.lock();
        tokens.retain(|_, accepted_at| accepted_at.elapsed() < FALLBACK_TTL);
        tokens.contains_key(digest)
    }

    pub fn record_result(&self, digest: String, is_accepted: bool) {
        if is_accepted {
            self.0.lock().insert(digest, Instant::now());
        } else {
            self.0.lock().remove(&digest);
        }
    }
}
