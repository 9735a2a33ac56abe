//! Caches retention settings, so that they are read rarely, in batches, and only where a group has a backlog.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashSet;
use mqwarden_core::{
    Name,
    expiry::{Retention, RetentionScope, RetentionTable},
    snapshot::{Offsets, PartitionId, Position, Snapshot},
};

/// The interval at which all settings in use are read again.
const REFRESH_INTERVAL: Duration = Duration::from_secs(300);
/// The minimum interval between requests for settings that are not cached.
const MIN_REQUEST_INTERVAL: Duration = Duration::from_secs(2);
/// The interval after which a failed request is repeated.
const RETRY_INTERVAL: Duration = Duration::from_secs(30);

/// The retention of a topic or a broker, or the reason why it is unreadable.
pub type RetentionEntry = (Name, Result<Retention, Name>);

pub struct RetentionCache {
    table: Arc<RetentionTable>,
    /// The topics or brokers that have had a backlog since the last refresh.
    used_keys: HashSet<Name>,
    next_refresh_at: Instant,
    next_request_at: Instant,
}

/// Returns each partition of each group on which that group has unread offsets.
pub fn iter_backlogs(snapshot: &Snapshot) -> impl Iterator<Item = (&PartitionId, &Offsets)> {
    let partitions = snapshot.groups.iter().flat_map(|group| &group.partitions);
    partitions.filter_map(|partition| match &partition.position {
        Position::Offsets(offsets) if offsets.committed.unwrap_or(0).max(offsets.start) < offsets.end => {
            Some((&*partition.partition_id, offsets))
        }
        _ => None,
    })
}

impl RetentionCache {
    pub fn new(scope: RetentionScope) -> Self {
        let now = Instant::now();
        let table = Arc::new(RetentionTable::new(scope));
        Self { table, used_keys: HashSet::default(), next_refresh_at: now + REFRESH_INTERVAL, next_request_at: now }
    }

    pub fn get_table(&self) -> Arc<RetentionTable> {
        self.table.clone()
    }

    /// Returns the keys to read now. `backlog_keys` are those that have a backlog, and may repeat.
    pub fn select_keys<'a>(&mut self, backlog_keys: impl Iterator<Item = &'a Name>, now: Instant) -> Vec<Name> {
        let mut missing_keys = HashSet::default();
        let mut previous_key = None;
        for key in backlog_keys.filter(|key| previous_key.replace(*key) != Some(*key)) {
            if !self.used_keys.contains(key) {
                self.used_keys.insert(key.clone());
            }
            if !self.table.entries.contains_key(key) {
                missing_keys.insert(key.clone());
            }
        }
        if now >= self.next_refresh_at {
            self.next_refresh_at = now + REFRESH_INTERVAL;
            Arc::make_mut(&mut self.table).entries.retain(|key, _| self.used_keys.contains(key));
            missing_keys = std::mem::take(&mut self.used_keys);
        } else if now < self.next_request_at {
            return Vec::new();
        }
        if !missing_keys.is_empty() {
            self.next_request_at = now + MIN_REQUEST_INTERVAL;
        }
        Vec::from_iter(missing_keys)
    }

    /// Replaces the entries of `keys`. A key that `entries` omits is read again when it next has a backlog.
    pub fn record_entries(&mut self, keys: &[Name], entries: impl IntoIterator<Item = RetentionEntry>) {
        let table = Arc::make_mut(&mut self.table);
        for key in keys {
            table.entries.remove(key);
        }
        table.entries.extend(entries);
    }

    /// Records a failed request for `keys`. Settings that were read earlier stay in use.
    pub fn record_failure(&mut self, keys: &[Name], error: &anyhow::Error, now: Instant) {
        let reason = Name::from(format!("{error:#}"));
        let table = Arc::make_mut(&mut self.table);
        for key in keys {
            table.entries.entry(key.clone()).or_insert_with(|| Err(reason.clone()));
        }
        self.next_refresh_at = self.next_refresh_at.min(now + RETRY_INTERVAL);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_are_read_once_per_refresh_interval_and_survive_a_failed_request() {
        let mut cache = RetentionCache::new(RetentionScope::Topic);
        let started_at = Instant::now();
        let topics = ["a", "a", "b", "a"].map(Name::from);
        let mut requests = Vec::new();
        for second in (0..=650).step_by(10) {
            let now = started_at + Duration::from_secs(second);
            let keys = cache.select_keys(topics.iter(), now);
            if second == 300 {
                cache.record_failure(&keys, &anyhow::anyhow!("timed out"), now);
            } else {
                cache.record_entries(&keys, keys.iter().map(|key| (key.clone(), Ok(Retention::default()))));
            }
            assert_eq!(cache.get_table().entries.values().flatten().count(), 2);
            requests.extend((!keys.is_empty()).then_some((second, keys.len())));
        }
        assert_eq!(requests, [(0, 2), (300, 2), (330, 2), (630, 2)]);
    }
}
