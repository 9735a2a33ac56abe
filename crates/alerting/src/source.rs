//! A notification queue in the store, as a source of the delivery loop.

use std::{
    collections::{BTreeMap, HashSet},
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use mqwarden_channels::{OutboundNotification, QueueName};
use mqwarden_core::{
    delivery::{Disposition, Entry},
    incident::Event,
};
use mqwarden_runtime::{delivery::Source, error_log::DeduplicatedErrorLog};
use mqwarden_store::{Lease, Store};
use tokio::sync::{Mutex, watch};

use crate::queue::NotificationQueue;

/// The maximum number of notifications in one fetch or one digest.
pub const MAX_BATCH_SIZE: usize = 10_000;
/// The store is polled for the notifications that other instances commit.
const POLL_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct QueuedNotification {
    row_id: i64,
    pub outbound: Arc<OutboundNotification>,
}

struct FetchState {
    commits: watch::Receiver<()>,
    /// Set initially and after a full batch, so that the next fetch does not wait for a commit.
    may_have_backlog: bool,
}

pub struct QueueSource<'a> {
    store: &'a Store,
    lease: Lease,
    name: &'a QueueName,
    in_flight_ids: Mutex<HashSet<i64>>,
    fetch_state: Mutex<FetchState>,
    hasher: RandomState,
    error_log: DeduplicatedErrorLog,
}

impl<'a> QueueSource<'a> {
    pub fn new(queue: &'a NotificationQueue, name: &'a QueueName, lease: Lease) -> Self {
        Self {
            store: &queue.store,
            lease,
            name,
            in_flight_ids: Mutex::default(),
            fetch_state: Mutex::new(FetchState { commits: queue.subscribe_to_commits(), may_have_backlog: true }),
            hasher: RandomState::new(),
            error_log: DeduplicatedErrorLog::default(),
        }
    }
}

impl Source for QueueSource<'_> {
    type Item = QueuedNotification;

    async fn fetch(&self) -> anyhow::Result<Vec<Entry<QueuedNotification>>> {
        let mut fetch_state = self.fetch_state.lock().await;
        if !fetch_state.may_have_backlog {
            tokio::time::timeout(POLL_INTERVAL, fetch_state.commits.changed()).await.ok();
        }
        // The lock is held during the query, so that a concurrently settled notification is not fetched again.
        let mut in_flight_ids = self.in_flight_ids.lock().await;
        let rows = self.store.list_pending_notifications(self.name.as_str(), &in_flight_ids, MAX_BATCH_SIZE).await?;
        fetch_state.may_have_backlog = rows.len() == MAX_BATCH_SIZE;
        in_flight_ids.extend(rows.iter().map(|row| row.id));
        let entries = rows.into_iter().map(|row| {
            let notification = row.notification;
            // The notifications of one subject stay in order across incidents, or a recovery could follow the next
            // alert. Run reports have separate keys, so that they can share a digest.
            let report_id = (notification.event == Event::Reported).then_some(&notification.incident_id);
            let key = Some(self.hasher.hash_one((&notification.key, report_id, &row.address)) as i64);
            let id = format!("{}.{}", notification.incident_id, row.id);
            let outbound = Arc::new(OutboundNotification { id, address: row.address, notification });
            let item = QueuedNotification { row_id: row.id, outbound };
            Entry { key, item, attempt_count: row.attempts, is_blocked: false }
        });
        Ok(entries.collect())
    }

    async fn settle(&self, dispositions: &[(QueuedNotification, Disposition)]) -> anyhow::Result<()> {
        // The map retains only the last disposition of each row.
        let by_row_id = BTreeMap::from_iter(dispositions.iter().map(|(item, disposition)| (item.row_id, disposition)));
        let rows = Vec::from_iter(by_row_id);
        self.store.record_notification_results(&self.lease, &rows, Timestamp::now()).await?;
        let mut in_flight_ids = self.in_flight_ids.lock().await;
        for (row_id, disposition) in rows {
            if !matches!(disposition, Disposition::Retrying { .. }) {
                in_flight_ids.remove(&row_id);
            }
        }
        Ok(())
    }

    fn report_result(&self, error: Option<anyhow::Error>) {
        self.error_log.record_result("accessing the notification queue", error.map(|error| format!("{error:#}")));
    }
}
