//! Batches whose response was lost. Resent unchanged, with their producer id and sequence, they are stored only once.
//!
//! The registry is shared by all producers of a cluster in the process, because a message can be retried by another
//! producer than the one that first sent it: from the retry queue, or after a reload.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use foldhash::HashMap;
use mqwarden_core::message::Message;
use parking_lot::Mutex;
use xxhash_rust::xxh3::Xxh3;

/// Exceeding a limit only means that some messages may be stored twice.
const ENTRY_TTL: Duration = Duration::from_secs(15 * 60);
const MAX_BATCH_BYTES: usize = 32 << 20;
const MAX_STORED_FINGERPRINTS: usize = 100_000;

pub type Fingerprint = u128;

/// Hashes the content of `message`, since ids that come from other systems need not be unique.
pub fn compute_fingerprint(message: &Message) -> Fingerprint {
    let mut hasher = Xxh3::new();
    let mut add_field = |field: Option<&[u8]>| {
        hasher.update(&field.map_or(-1, |bytes| bytes.len() as i64).to_le_bytes());
        hasher.update(field.unwrap_or_default());
    };
    add_field(Some(message.topic.as_bytes()));
    add_field(Some(message.id.as_bytes()));
    add_field(message.key.as_ref().map(|key| &key.0[..]));
    add_field(message.message_group.as_ref().map(|group| &group.0[..]));
    add_field(message.tag.as_ref().map(String::as_bytes));
    add_field((!message.is_tombstone).then_some(&message.payload[..]));
    for header in &message.headers {
        add_field(Some(header.name.as_bytes()));
        add_field(Some(&header.value.0));
    }
    hasher.digest128()
}

pub struct UnconfirmedBatch {
    pub topic: String,
    pub partition: i32,
    pub bytes: Bytes,
    pub fingerprints: Vec<Fingerprint>,
    pub sent_at: Instant,
}

struct StoredCopies {
    count: usize,
    sent_at: Instant,
}

#[derive(Default)]
pub struct Registry {
    /// Oldest first.
    batches: VecDeque<Arc<UnconfirmedBatch>>,
    /// Messages of confirmed batches that have not been published again yet.
    stored: HashMap<Fingerprint, StoredCopies>,
}

pub type SharedRegistry = Arc<Mutex<Registry>>;

/// Returns the process-wide registry of the cluster with the addresses `bootstrap`.
pub fn get_shared_registry(bootstrap: &[String]) -> SharedRegistry {
    static REGISTRIES: Mutex<BTreeMap<Vec<String>, SharedRegistry>> = Mutex::new(BTreeMap::new());
    REGISTRIES.lock().entry(bootstrap.to_vec()).or_default().clone()
}

impl Registry {
    pub fn is_empty(&self) -> bool {
        self.batches.is_empty() && self.stored.is_empty()
    }

    pub fn remove_expired(&mut self, now: Instant) {
        self.batches.retain(|batch| now < batch.sent_at + ENTRY_TTL);
        if !self.stored.is_empty() {
            self.stored.retain(|_, copies| now < copies.sent_at + ENTRY_TTL);
        }
    }

    pub fn insert(&mut self, batch: UnconfirmedBatch) {
        self.batches.push_back(batch.into());
        while self.batches.iter().map(|batch| batch.bytes.len()).sum::<usize>() > MAX_BATCH_BYTES {
            self.batches.pop_front();
        }
    }

    /// Returns the batches that contain a message for which `is_requested` holds, oldest first.
    pub fn find_batches(&self, is_requested: impl Fn(&Fingerprint) -> bool) -> Vec<Arc<UnconfirmedBatch>> {
        self.batches.iter().filter(|batch| batch.fingerprints.iter().any(&is_requested)).cloned().collect()
    }

    /// Returns `false` if another producer has removed `batch` already.
    pub fn remove(&mut self, batch: &Arc<UnconfirmedBatch>) -> bool {
        let index = self.batches.iter().position(|other| Arc::ptr_eq(other, batch));
        index.and_then(|index| self.batches.remove(index)).is_some()
    }

    /// Records that the broker has acknowledged `batch`.
    pub fn confirm(&mut self, batch: &Arc<UnconfirmedBatch>) {
        if !self.remove(batch) {
            return;
        }
        if self.stored.len() > MAX_STORED_FINGERPRINTS {
            self.stored.clear();
        }
        for fingerprint in &batch.fingerprints {
            self.stored.entry(*fingerprint).or_insert(StoredCopies { count: 0, sent_at: batch.sent_at }).count += 1;
        }
    }

    /// Returns `true` once for each confirmed copy of a message.
    pub fn take_stored(&mut self, fingerprint: Fingerprint) -> bool {
        let Some(copies) = self.stored.get_mut(&fingerprint) else { return false };
        copies.count -= 1;
        if copies.count == 0 {
            self.stored.remove(&fingerprint);
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_confirmed_copy_acknowledges_one_publish() {
        let sent_at = Instant::now();
        let mut registry = Registry::default();
        let fingerprints = vec![1, 1, 2];
        registry.insert(UnconfirmedBatch {
            topic: "t".into(),
            partition: 0,
            bytes: Bytes::new(),
            fingerprints,
            sent_at,
        });
        assert!(!registry.take_stored(1));
        assert!(registry.find_batches(|fingerprint| *fingerprint == 3).is_empty());
        let batch = registry.find_batches(|fingerprint| *fingerprint == 2).remove(0);
        registry.confirm(&batch);
        registry.confirm(&batch);
        assert_eq!([1, 1, 1].map(|fingerprint| registry.take_stored(fingerprint)), [true, true, false]);
        registry.remove_expired(sent_at + ENTRY_TTL);
        assert!(registry.is_empty());
    }

    #[test]
    fn messages_that_share_an_id_have_distinct_fingerprints() {
        let build_message =
            |payload: &'static str| Message { id: "1".into(), payload: payload.into(), ..Message::default() };
        assert_ne!(compute_fingerprint(&build_message("a")), compute_fingerprint(&build_message("b")));
    }
}
