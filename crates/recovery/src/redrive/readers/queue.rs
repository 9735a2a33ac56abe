//! Reads a RabbitMQ dead-letter queue. Every read is a delivery.

use std::time::Duration;

use anyhow::Result;
use mqwarden_brokers::{
    QueueNotFound,
    redrive::{QueueDelivery, QueueReader, VhostQueues},
    resolve_queue,
};
use mqwarden_core::{
    message::Header,
    redrive::{ORIGIN_QUEUE_HEADER, parse_failure},
    snapshot::BrokerKind,
};

use crate::redrive::{DeadLetter, Receipt, Redriver};

/// The broker requeues the messages of an earlier reader asynchronously, so an empty queue is read once more.
const REQUEUE_DELAY: Duration = Duration::from_millis(500);

pub(in crate::redrive) struct QueueSource {
    pub reader: QueueReader,
    vhost_queues: VhostQueues,
    /// The messages that were in the queue at the start and have not been delivered.
    pub remaining_count: u64,
}

impl QueueSource {
    pub async fn open(redriver: &Redriver, name: &str) -> Result<Option<Self>> {
        let resolved = match resolve_queue(&redriver.cluster.settings, name).await {
            Err(error) if error.is::<QueueNotFound>() => return Ok(None),
            result => result?,
        };
        let reader = QueueReader::open(&resolved).await?;
        Ok(Some(Self { reader, vhost_queues: VhostQueues::new(&resolved)?, remaining_count: 0 }))
    }

    pub async fn fetch(&mut self, max_count: usize) -> Result<Vec<DeadLetter>> {
        let max_count = max_count.min(self.remaining_count as usize);
        if max_count == 0 {
            return Ok(Vec::new());
        }
        let mut deliveries = self.reader.fetch(max_count).await?;
        if deliveries.is_empty() {
            tokio::time::sleep(REQUEUE_DELAY).await;
            deliveries = self.reader.fetch(max_count).await?;
        }
        self.remaining_count = self.remaining_count.saturating_sub(deliveries.len() as u64);
        let mut dead_letters = Vec::with_capacity(deliveries.len());
        for QueueDelivery { tag, fingerprint, mut message } in deliveries {
            let mut failure = parse_failure(BrokerKind::RabbitMq, &message);
            let origin = &mut failure.origin;
            if origin.topic.is_none()
                && let Some((exchange, routing_key)) = origin.exchange.as_ref().zip(origin.routing_key.as_ref())
                && let Some(queue) = self.vhost_queues.find_bound_queue(exchange, routing_key).await
            {
                // The header keeps the origin if the message is collected.
                message.headers.push(Header::new(ORIGIN_QUEUE_HEADER, queue.clone()));
                origin.topic = Some(queue);
            }
            dead_letters.push(DeadLetter { receipt: Receipt::Delivery { tag, fingerprint }, failure, message });
        }
        Ok(dead_letters)
    }
}
