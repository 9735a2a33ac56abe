//! A broker subscription as a source. A message is acknowledged once it is delivered or stored in the retry queue.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Result, bail};
use mqwarden_core::delivery::{BufferLimits, Disposition, DrainPolicy, Entry, UnsentItems, retry_queue::QueueRow};
use tokio::{
    sync::{Mutex, Notify},
    time::{Instant, timeout},
};

use crate::delivery::Source;

const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(2);
/// During a rebalance the broker waits for this instance for only a few seconds.
const REBALANCE_SEND_TIMEOUT: Duration = Duration::from_secs(6);
/// A retry queue that has had no capacity for this long is reported.
const CAPACITY_TIMEOUT: Duration = Duration::from_secs(3);
const CAPACITY_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A fetch returns at most this multiple of `BufferLimits::max_ready_keys`.
const FETCH_SIZE_FACTOR: usize = 8;

/// One session on a broker, with the route's retry queue.
pub trait Subscription: Sync {
    type Row: QueueRow;

    /// Waits for messages that pass the route's filter. After an error, the next call returns what was read.
    fn read_rows(&self) -> impl Future<Output = Result<Vec<Self::Row>>> + Send;
    /// Acknowledges `rows` to the broker. It must be idempotent, since a row may be passed twice.
    fn acknowledge(&self, rows: &[&Self::Row]) -> impl Future<Output = ()> + Send;
    /// Waits until the broker has received the acknowledgements so far, or the session is ending.
    fn flush_acknowledgements(&self) -> impl Future<Output = ()> + Send;
    /// Returns the subset of `keys` that have rows in the retry queue.
    fn find_blocked_keys(&self, keys: BTreeSet<i64>) -> impl Future<Output = Result<BTreeSet<i64>>> + Send;
    /// See `RetryRules::enqueue`.
    fn enqueue(&self, dispositions: &[(Arc<Self::Row>, Disposition)]) -> impl Future<Output = Result<()>> + Send;
    /// The number of rows in the retry queue.
    fn count_stored_rows(&self) -> u64;
    fn report_result(&self, error: Option<anyhow::Error>);
    /// Whether this instance is ending the session, and keeps its assignment during the drain.
    fn is_stopping(&self) -> bool;
    /// Whether each redelivery counts towards a limit at which the broker drops the message.
    fn has_delivery_limit(&self) -> bool;

    /// Whether the broker has taken back every unacknowledged message, so that sending or storing one would repeat it.
    fn has_lost_messages(&self) -> bool {
        false
    }

    /// Whether the broker would drop `row` if it were returned, so that it must be stored before it is sent.
    fn must_store(&self, _row: &Self::Row) -> bool {
        false
    }

    fn get_buffer_limits(&self) -> BufferLimits {
        BufferLimits::DEFAULT
    }
}

pub struct SubscriptionSource<S: Subscription> {
    subscription: S,
    max_parked: u64,
    /// Rows that have been read and not returned by `fetch`.
    pending_rows: Mutex<VecDeque<S::Row>>,
    unsettled_count: AtomicU64,
    /// The rows that have been acknowledged since the last flush.
    unflushed_count: AtomicUsize,
    capacity_freed: Notify,
}

impl<S: Subscription> SubscriptionSource<S> {
    /// The retry queue grows to at most `max_parked` rows.
    pub fn new(subscription: S, max_parked: u64) -> Self {
        Self {
            subscription,
            max_parked,
            pending_rows: Mutex::default(),
            unsettled_count: AtomicU64::new(0),
            unflushed_count: AtomicUsize::new(0),
            capacity_freed: Notify::new(),
        }
    }

    /// Returns how many more rows can be fetched such that all unsettled rows would fit in the retry queue. Offloading
    /// therefore never waits for capacity, including during a drain.
    async fn wait_for_capacity(&self) -> Result<usize> {
        let started_at = Instant::now();
        loop {
            let stored_count = self.subscription.count_stored_rows();
            let capacity = self.max_parked.saturating_sub(stored_count + self.unsettled_count.load(Relaxed));
            if capacity > 0 {
                return Ok(capacity as usize);
            }
            if stored_count >= self.max_parked && started_at.elapsed() >= CAPACITY_TIMEOUT {
                bail!(
                    "the retry queue holds {stored_count} messages, and `max_parked` is {}; retry or drop its \
                     dead letters",
                    self.max_parked
                );
            }
            timeout(CAPACITY_POLL_INTERVAL, self.capacity_freed.notified()).await.ok();
        }
    }
}

impl<S: Subscription> Source for SubscriptionSource<S> {
    type Item = Arc<S::Row>;

    async fn fetch(&self) -> Result<Vec<Entry<Self::Item>>> {
        let mut pending_rows = self.pending_rows.lock().await;
        if pending_rows.is_empty() {
            *pending_rows = self.subscription.read_rows().await?.into();
        }
        let row_count = if pending_rows.iter().any(|row| self.subscription.must_store(row)) {
            pending_rows.len()
        } else {
            let max_fetch_size = self.get_buffer_limits().max_ready_keys.saturating_mul(FETCH_SIZE_FACTOR);
            pending_rows.len().min(max_fetch_size).min(self.wait_for_capacity().await?)
        };
        let keys = pending_rows.iter().take(row_count).filter_map(|row| row.summarize().key).collect();
        let blocked_keys = self.subscription.find_blocked_keys(keys).await?;
        self.unsettled_count.fetch_add(row_count as u64, Relaxed);
        let entries = pending_rows.drain(..row_count).map(|row| {
            let summary = row.summarize();
            let is_blocked = summary.key.is_some_and(|key| blocked_keys.contains(&key));
            let must_offload = is_blocked || self.subscription.must_store(&row);
            Entry {
                key: summary.key,
                attempt_count: summary.attempt_count,
                is_blocked: must_offload,
                item: Arc::new(row),
            }
        });
        Ok(entries.collect())
    }

    async fn settle(&self, dispositions: &[(Self::Item, Disposition)]) -> Result<()> {
        let select_rows = |is_delivered: bool| {
            let selected =
                dispositions.iter().filter(|(_, disposition)| (*disposition == Disposition::Delivered) == is_delivered);
            Vec::from_iter(selected.map(|(row, _)| &**row))
        };
        // Deliveries are acknowledged first, so that an outage of the store does not cause them to be repeated.
        self.subscription.acknowledge(&select_rows(true)).await;
        self.subscription.enqueue(dispositions).await?;
        self.subscription.acknowledge(&select_rows(false)).await;
        self.unsettled_count.fetch_sub(dispositions.len() as u64, Relaxed);
        self.capacity_freed.notify_one();
        let unflushed_count = self.unflushed_count.fetch_add(dispositions.len(), Relaxed) + dispositions.len();
        if unflushed_count >= self.get_buffer_limits().max_unrecorded {
            self.subscription.flush_acknowledgements().await;
            self.unflushed_count.store(0, Relaxed);
        }
        Ok(())
    }

    fn report_result(&self, error: Option<anyhow::Error>) {
        self.subscription.report_result(error);
    }

    fn get_item_size(row: &Self::Item) -> usize {
        row.get_size()
    }

    fn get_buffer_limits(&self) -> BufferLimits {
        self.subscription.get_buffer_limits()
    }

    fn get_drain_policy(&self) -> DrainPolicy {
        let subscription = &self.subscription;
        if subscription.has_lost_messages() {
            return DrainPolicy { send_timeout: REBALANCE_SEND_TIMEOUT, ..DrainPolicy::DEFAULT };
        }
        DrainPolicy {
            catch_up_timeout: CATCH_UP_TIMEOUT,
            send_timeout: if subscription.is_stopping() {
                DrainPolicy::DEFAULT.send_timeout
            } else {
                REBALANCE_SEND_TIMEOUT
            },
            unsent_items: if subscription.has_delivery_limit() {
                UnsentItems::OffloadAll
            } else {
                UnsentItems::OffloadOvertaken
            },
        }
    }
}
