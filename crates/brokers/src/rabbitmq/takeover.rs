//! Takes the oldest unacknowledged message of a hung consumer, by closing that consumer's connection.
//!
//! The broker requeues the consumer's messages in their order of delivery, and gives them to any consumer with spare
//! prefetch. Each strategy ensures that this connection receives the first of them, and fails if it cannot be sure.

use amq_protocol::types::{AMQPValue, FieldTable};
use anyhow::{Context, Result, ensure};
use foldhash::HashSet;

use super::{
    admin::{QueueAdmin, QueueConsumer, QueueState},
    holding_channel::{HeldMessage, HoldingChannel, MAX_HELD_COUNT, QueueCounts, Selection},
};

/// With at most this many ready messages, the other consumers stay connected. Disconnecting them is the last resort,
/// because some clients reconnect at once.
pub const MAX_READY_COUNT: u32 = 10_000;

pub struct StuckMessage {
    pub held: HeldMessage,
    /// False if messages of other consumers were requeued at the same time, so that it may be one of those.
    pub is_certain: bool,
}

pub struct Takeover<'a> {
    admin: &'a QueueAdmin,
    state: &'a QueueState,
    channel: HoldingChannel,
}

impl<'a> Takeover<'a> {
    /// Opens an AMQP connection, and changes nothing.
    pub async fn open(admin: &'a QueueAdmin, state: &'a QueueState) -> Result<Self> {
        let channel = HoldingChannel::open(&admin.connector, &admin.name, state).await?;
        Ok(Self { admin, state, channel })
    }

    /// Takes the first message of `hung`. Without `hung`, the queue must have no consumer, and its head is taken.
    pub async fn take_stuck_message(&mut self, hung: Option<&QueueConsumer>) -> Result<StuckMessage> {
        let counts = self.channel.fetch_counts().await?;
        let is_certain = match hung {
            Some(hung) => self.take_from_consumer(hung, counts).await?,
            None => self.take_head(counts).await.map(|()| true)?,
        };
        let held = self.channel.selected.take();
        let held = held.with_context(|| format!("queue {} delivered no message to skip", self.admin.name))?;
        Ok(StuckMessage { held, is_certain })
    }

    /// Stops the deliveries, and returns the other held messages that closing this would delete.
    pub async fn take_exhausted_messages(&mut self) -> Result<Vec<HeldMessage>> {
        self.channel.cancel_consumer().await?;
        let mut messages = std::mem::take(&mut self.channel.exhausted_messages);
        messages.extend(self.channel.selected.take().filter(|held| held.is_exhausted));
        Ok(messages)
    }

    pub async fn acknowledge(&mut self, delivery_tags: Vec<u64>) -> Result<()> {
        self.channel.acknowledge(delivery_tags).await
    }

    /// Returns the unacknowledged messages to the queue.
    pub async fn close(self) {
        self.channel.close().await;
    }

    async fn take_head(&mut self, counts: QueueCounts) -> Result<()> {
        let name = &self.admin.name;
        ensure!(counts.consumer_count == 0, "queue {name} has a consumer again; preview the skip again");
        ensure!(counts.ready_count > 0, "queue {name} has no message");
        // A quorum queue with a single active consumer rejects `basic.get`.
        self.channel.set_selection(Selection::First);
        self.channel.start_consumer(1, FieldTable::default()).await?;
        self.channel.receive_matches(1).await?;
        ensure!(
            self.channel.fetch_counts().await?.consumer_count == 1,
            "a consumer joined queue {name} and may have received its first message, so none was skipped"
        );
        Ok(())
    }

    /// Returns `StuckMessage::is_certain`.
    async fn take_from_consumer(&mut self, hung: &QueueConsumer, counts: QueueCounts) -> Result<bool> {
        let requeued_count = if self.state.is_single_active {
            self.take_as_standby(hung).await?
        } else if counts.consumer_count > 1 && counts.ready_count <= MAX_READY_COUNT {
            self.take_with_priority(hung).await?
        } else {
            self.take_without_consumers(hung).await?
        };
        let expected_count = hung.unacked_count.unwrap_or(1);
        ensure!(
            requeued_count >= expected_count,
            "consumer {} was disconnected, but only {requeued_count} of its {expected_count} messages were found, so \
             none was skipped; another consumer may have received the stuck message and hang on it, or the queue's \
             delivery limit or TTL has removed it",
            hung.id
        );
        Ok(counts.consumer_count == 1 || requeued_count == expected_count)
    }

    /// Becomes the first standby of a queue with a single active consumer. Returns the number of requeued messages.
    async fn take_as_standby(&mut self, hung: &QueueConsumer) -> Result<u64> {
        self.channel.start_consumer(1, FieldTable::default()).await?;
        let remaining_count = self.close_other_connections(hung).await? + 1;
        // A standby that reconnects before the count is observed is behind this consumer, which is sufficient.
        let before = self.channel.poll_counts(|counts| counts.consumer_count <= remaining_count).await?;
        ensure!(self.channel.held_count == 0, "consumer {} is no longer active; preview the skip again", hung.id);
        self.close_hung_connection(hung).await?;
        self.channel.receive_matches(1).await?;
        if self.channel.selected.is_none() {
            return Ok(0);
        }
        let ready_count = self.channel.fetch_counts().await?.ready_count;
        let requeued_count = u64::from((ready_count + 1).saturating_sub(before.ready_count));
        Ok(requeued_count.min(hung.unacked_count.unwrap_or(1)))
    }

    /// Receives every ready message with the highest consumer priority, so that the requeued messages are next.
    async fn take_with_priority(&mut self, hung: &QueueConsumer) -> Result<u64> {
        let mut arguments = FieldTable::default();
        arguments.insert("x-priority".into(), AMQPValue::LongInt(i32::MAX));
        self.channel.start_consumer(MAX_HELD_COUNT, arguments).await?;
        ensure!(
            self.channel.drain_queue(MAX_READY_COUNT * 3 / 2).await?,
            "messages arrive in queue {} too quickly to isolate the stuck one; stop the other consumers and repeat",
            self.admin.name
        );
        self.channel.receive_redeliveries().await?;
        self.close_hung_connection(hung).await?;
        self.channel.receive_matches(hung.unacked_count.unwrap_or(1)).await?;
        self.channel.receive_redeliveries().await?;
        Ok(self.channel.match_count)
    }

    /// Closes every consumer, the hung one last, and gets the first message that it returns.
    async fn take_without_consumers(&mut self, hung: &QueueConsumer) -> Result<u64> {
        let remaining_count = self.close_other_connections(hung).await?;
        self.channel.poll_counts(|counts| counts.consumer_count <= remaining_count).await?;
        // Messages that were requeued earlier would be mistaken for those of `hung`.
        while self.channel.get_message().await? == Some(true) {}
        let before = self.channel.fetch_counts().await?;
        ensure!(
            before.consumer_count == remaining_count,
            "the consumers of queue {} have changed, or reconnect too quickly; stop all except {} and repeat",
            self.admin.name,
            hung.id
        );
        self.close_hung_connection(hung).await?;
        let after = self.channel.poll_counts(|counts| counts.consumer_count == 0).await?;
        // In a priority queue, new messages can precede the requeued ones.
        while after.consumer_count == 0 && self.channel.get_message().await? == Some(false) {}
        if self.channel.selected.is_none() || self.channel.fetch_counts().await?.consumer_count > 0 {
            return Ok(0);
        }
        let requeued_count = u64::from(after.ready_count.saturating_sub(before.ready_count));
        // A classic queue restores the original order, in which the stuck message precedes those of other channels.
        let is_ordered = !self.state.is_quorum || remaining_count == 1;
        Ok(if is_ordered { requeued_count.min(hung.unacked_count.unwrap_or(1)) } else { requeued_count })
    }

    /// Returns the number of consumers that remain, which are those on the connection of `hung`.
    async fn close_other_connections(&self, hung: &QueueConsumer) -> Result<u32> {
        let mut closed_names = HashSet::default();
        let mut remaining_count = 0;
        for consumer in &self.state.consumers {
            if consumer.connection_name == hung.connection_name {
                remaining_count += 1;
            } else if closed_names.insert(&consumer.connection_name) {
                self.admin.api.close_connection(&consumer.connection_name).await?;
            }
        }
        Ok(remaining_count)
    }

    async fn close_hung_connection(&mut self, hung: &QueueConsumer) -> Result<()> {
        self.channel.set_selection(Selection::FirstRedelivered);
        self.admin.api.close_connection(&hung.connection_name).await
    }
}
