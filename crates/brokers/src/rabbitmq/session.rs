//! Returns the messages of a session's consumers, and acknowledges them manually.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
use mqwarden_core::delivery::BufferLimits;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep_until, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    inbox::{Inbox, MessageReceiver},
    subscription_context::SubscriptionContext,
};
use crate::consumer::{FetchResult, MessagePredicate, Receipt};

const MAX_FETCH_MESSAGES: u64 = 256;
const MAX_FETCH_BYTES: usize = 4 << 20;
/// RabbitMQ drops a connection whose socket has not been read for 30 s, so the session ends cleanly before that.
const MAX_BLOCKED_DURATION: Duration = Duration::from_secs(15);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(15);
const FINAL_FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
/// Applies while a delivery is unacknowledged. An idle session has no timer.
const STATUS_POLL_INTERVAL: Duration = Duration::from_millis(200);
/// A consumer that has had no delivery for this long returns to a shared connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Session {
    context: Arc<SubscriptionContext>,
    inbox: Arc<Inbox>,
    messages: Mutex<MessageReceiver>,
    /// The count of `Prefetch` when the session started.
    prefetch_count: u16,
    consumer_task: AbortOnDropHandle<()>,
}

impl Session {
    /// Spawns the future that `consume` returns, which fills the inbox.
    pub(super) fn start<F>(
        context: Arc<SubscriptionContext>,
        prefetch_count: u16,
        consume: impl FnOnce(Arc<Inbox>) -> F,
    ) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (inbox, messages) = Inbox::new();
        let inbox = Arc::new(inbox);
        let consumer_task = AbortOnDropHandle::new(tokio::spawn(consume(inbox.clone())));
        Self { context, inbox, messages: messages.into(), prefetch_count, consumer_task }
    }

    /// For one queue, the broker sends no more while this many deliveries are unacknowledged. Several queues each have
    /// a window, so the default buffer limit applies.
    pub fn get_prefetch_count(&self) -> usize {
        match self.context.selector.as_single_name() {
            Some(_) => self.prefetch_count.into(),
            None => BufferLimits::DEFAULT.max_items,
        }
    }

    /// Returns whether the queue could drop this message after a few more redeliveries. The caller should store such a
    /// message durably and acknowledge it before attempting delivery.
    pub fn is_near_delivery_limit(&self, receipt: Receipt) -> bool {
        self.inbox.is_near_delivery_limit(receipt)
    }

    pub fn describe_errors(&self) -> Option<String> {
        self.inbox.topic_errors.describe()
    }

    /// Returns no message if `describe_errors` has changed. `keep_alive` reports a failure of the session.
    pub async fn fetch(&self, filter: MessagePredicate<'_>) -> Result<FetchResult> {
        let mut messages = self.messages.lock().await;
        let mut next_message = tokio::select! {
            message = messages.recv() => message,
            () = self.inbox.topic_errors.wait_for_change() => None,
        };
        let mut fetched = FetchResult::default();
        let mut fetched_bytes = 0;
        let mut skipped_receipts = Vec::new();
        while let Some((receipt, message)) = next_message {
            fetched_bytes += message.estimate_size();
            fetched.read_count += 1;
            if message.decode_error.is_some() || filter(&message) {
                fetched.messages.push((receipt, message));
            } else {
                skipped_receipts.push(receipt);
            }
            let has_capacity = fetched.read_count < MAX_FETCH_MESSAGES && fetched_bytes < MAX_FETCH_BYTES;
            next_message = if has_capacity { messages.try_recv().ok() } else { None };
        }
        self.ack(skipped_receipts);
        Ok(fetched)
    }

    pub fn ack(&self, receipts: Vec<Receipt>) {
        self.inbox.acknowledge(receipts);
    }

    /// Waits until the broker has read the acknowledgements so far. After a timeout it never returns.
    pub async fn flush_acknowledgements(&self) {
        if timeout(FLUSH_TIMEOUT, self.wait_for_flush()).await.is_err() {
            self.inbox.record_failure(anyhow!("the broker did not confirm acknowledgements within {FLUSH_TIMEOUT:?}"));
            std::future::pending().await
        }
    }

    async fn wait_for_flush(&self) {
        let mut flush_progress = self.inbox.flush_progress.subscribe();
        let mut blocked_since = self.context.budget.blocked_since.subscribe();
        self.inbox.start_flush();
        // A blocked reader cannot reach the reply until more messages have been acknowledged.
        while !self.inbox.is_flushed() && blocked_since.borrow_and_update().is_none() {
            tokio::select! {
                _ = flush_progress.changed() => {}
                _ = blocked_since.changed() => {}
            }
        }
    }

    /// Returns `Ok` when the session should end before the broker ends it, to change the prefetch count, or to return
    /// to a shared connection.
    pub async fn keep_alive(&self) -> Result<()> {
        let context = &self.context;
        loop {
            if let Some(error) = self.inbox.take_failure() {
                return Err(error);
            }
            let status = self.inbox.get_status();
            let blocked_since = *context.budget.blocked_since.borrow();
            let is_blocked = blocked_since.is_some_and(|since| since.elapsed() >= MAX_BLOCKED_DURATION);
            if is_blocked {
                context.prefetch.lock().reduce_count();
            }
            if status.is_overdue || is_blocked || context.prefetch.lock().get_count() != self.prefetch_count {
                return Ok(());
            }
            let idle_at =
                status.shareable_since.filter(|_| context.has_shared_pool()).map(|since| since + IDLE_TIMEOUT);
            let now = Instant::now();
            if !status.has_unacked && idle_at.is_some_and(|idle_at| idle_at <= now) {
                return Ok(());
            }
            let deadline = if status.has_unacked { Some(now + STATUS_POLL_INTERVAL) } else { idle_at };
            tokio::select! {
                () = self.inbox.changed.notified() => {}
                () = sleep_until(deadline.unwrap_or(now)), if deadline.is_some() => {}
            }
        }
    }

    /// Closes the channels. The broker requeues the unacknowledged messages in their original order.
    pub async fn close(mut self) {
        // A shared connection stays open, so only the flush shows that the acknowledgements have been read.
        self.inbox.send_deferred_acks();
        timeout(FINAL_FLUSH_TIMEOUT, self.wait_for_flush()).await.ok();
        self.consumer_task.abort();
        (&mut self.consumer_task).await.ok();
        self.inbox.remove_ledgers();
        self.context.route_pool.close_connections().await;
        self.context.budget.blocked_since.send_replace(None);
    }
}
