//! Caches each client's running info: its assigned queues, its subscriptions, and its offsets in a broadcast group.
//!
//! A broker relays each request on one of a few threads, and waits ten seconds for a frozen client. Concurrency is
//! therefore limited, responses are cached, and a scan waits only for `RESPONSE_WAIT_TIMEOUT`.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use mqwarden_rocketmq::{Connection, Error, admin::RunningInfo, response_code::CONSUME_MSG_TIMEOUT};
use tokio::{
    sync::Semaphore,
    task::JoinSet,
    time::{Instant, timeout_at},
};

const MAX_CONCURRENT_REQUESTS: usize = 8;
const RESPONSE_WAIT_TIMEOUT: Duration = Duration::from_secs(2);
const REFRESH_INTERVAL: Duration = Duration::from_secs(60);
/// Clients rebalance every 20 seconds, so a response may be outdated for this long after a membership change.
const REBALANCE_DURATION: Duration = Duration::from_secs(25);

/// A group and a client id.
type ClientKey = (String, String);

pub struct RunningInfoRequest {
    pub group: String,
    pub client_id: String,
    pub connection: Arc<Connection>,
    /// The size of the group. A change implies a rebalance.
    pub member_count: usize,
    /// Send the request in this scan, even if a response is cached.
    pub is_urgent: bool,
}

pub struct CacheEntry {
    /// The last response. It is retained while the client is frozen, because its assignment is needed most then.
    pub info: Option<RunningInfo>,
    /// The last request succeeded.
    pub is_current: bool,
    member_count: usize,
    changed_at: Instant,
    requested_at: Option<Instant>,
    is_in_flight: bool,
}

pub struct RunningInfoCache {
    entries: HashMap<ClientKey, CacheEntry>,
    tasks: JoinSet<(ClientKey, Result<RunningInfo, Error>)>,
    permits: Arc<Semaphore>,
}

impl Default for RunningInfoCache {
    fn default() -> Self {
        Self {
            entries: HashMap::default(),
            tasks: JoinSet::new(),
            permits: Arc::new(Semaphore::new(MAX_CONCURRENT_REQUESTS)),
        }
    }
}

impl RunningInfoCache {
    pub fn get(&self, group: &str, client_id: &str) -> Option<&CacheEntry> {
        self.entries.get(&(group.to_owned(), client_id.to_owned()))
    }

    /// Sends those `requests` whose response is missing or stale, and evicts all clients that are not in `requests`.
    pub async fn refresh_entries(&mut self, requests: Vec<RunningInfoRequest>) {
        while let Some(Ok((key, response))) = self.tasks.try_join_next() {
            self.record_response(&key, response);
        }
        let now = Instant::now();
        let mut previous_entries = std::mem::take(&mut self.entries);
        let mut awaited_keys = foldhash::HashSet::default();
        for RunningInfoRequest { group, client_id, connection, member_count, is_urgent } in requests {
            let key = (group, client_id);
            let new_entry = CacheEntry {
                info: None,
                is_current: false,
                member_count,
                changed_at: now,
                requested_at: None,
                is_in_flight: false,
            };
            let mut entry = previous_entries.remove(&key).unwrap_or(new_entry);
            if entry.member_count != member_count {
                entry.member_count = member_count;
                entry.changed_at = now;
            }
            let is_stale = entry.requested_at.is_none_or(|requested_at| {
                now - requested_at > REFRESH_INTERVAL || requested_at < entry.changed_at + REBALANCE_DURATION
            });
            if (is_urgent || is_stale) && !entry.is_in_flight {
                if entry.is_current || entry.requested_at.is_none() {
                    awaited_keys.insert(key.clone());
                }
                entry.requested_at = Some(now);
                entry.is_in_flight = true;
                let key = key.clone();
                let permits = self.permits.clone();
                self.tasks.spawn(async move {
                    let _permit = permits.acquire().await;
                    let response = connection.get_running_info(&key.0, &key.1).await;
                    (key, response)
                });
            }
            self.entries.insert(key, entry);
        }
        while !awaited_keys.is_empty() {
            let joined = timeout_at(now + RESPONSE_WAIT_TIMEOUT, self.tasks.join_next()).await;
            let Ok(Some(Ok((key, response)))) = joined else { break };
            awaited_keys.remove(&key);
            self.record_response(&key, response);
        }
        for key in awaited_keys {
            self.entries.entry(key).and_modify(|entry| entry.is_current = false);
        }
    }

    fn record_response(&mut self, key: &ClientKey, response: Result<RunningInfo, Error>) {
        let Some(entry) = self.entries.get_mut(key) else { return };
        entry.is_in_flight = false;
        entry.is_current = response.is_ok();
        if !matches!(response, Err(Error::Response { code: CONSUME_MSG_TIMEOUT, .. })) {
            entry.info = response.ok();
        }
    }
}
