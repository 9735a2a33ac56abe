//! Describes a queue and the progress of each of its consumers, from the management API.

use anyhow::{Context, Result, bail};
use futures::future::try_join_all;
use mqwarden_core::snapshot::Member;
use serde_json::Value;

use super::{
    amqp::Connector,
    api::{Api, QUEUE_COLUMNS, Queue},
    endpoint::resolve_queue,
};
use crate::{Settings, commit_change::UnsupportedGroup};

pub struct QueueAdmin {
    pub(super) api: Api,
    pub(super) connector: Connector,
    /// The queue's name, without its virtual host.
    pub name: String,
}

/// Statistics that are up to one statistics interval old, which is 5 s by default.
#[derive(Clone, Debug, Default)]
pub struct QueueState {
    /// The ready and the unacknowledged messages.
    pub message_count: u64,
    pub acknowledged_count: u64,
    pub is_quorum: bool,
    pub is_single_active: bool,
    /// A message is deleted once it is returned more often than this. `None` if there is no limit, or if the queue
    /// dead-letters such a message.
    pub delivery_limit: Option<u32>,
    pub consumers: Vec<QueueConsumer>,
}

#[derive(Clone, Debug)]
pub struct QueueConsumer {
    /// `HOST:PORT/CHANNEL`.
    pub id: String,
    pub channel_name: String,
    pub connection_name: String,
    pub member: Member,
    /// The consumer is active, and its channel has unacknowledged messages.
    pub has_unacked_messages: bool,
    /// Its unacknowledged messages of this queue. `None` if its channel has other consumers too.
    pub unacked_count: Option<u64>,
    /// The cumulative count of its channel.
    pub acknowledged_count: u64,
    /// It has acknowledged a message in the last statistics interval.
    pub is_acknowledging: bool,
}

impl QueueAdmin {
    /// `group` is the queue's name as a scan reports it.
    pub async fn open(settings: &Settings, group: &str) -> Result<Self> {
        let queue = resolve_queue(settings, group).await?;
        Ok(Self { api: Api::from_settings(settings)?, connector: Connector::new(&queue.settings)?, name: queue.name })
    }

    /// Fails with `UnsupportedGroup` if no message can be taken from the queue safely.
    pub async fn describe_queue(&self) -> Result<QueueState> {
        let name = &self.name;
        let columns = format!("{QUEUE_COLUMNS},consumer_details");
        let json: Value = self.api.get(&["queues", &self.connector.amqp.vhost, name], &columns).await?;
        let queue: Queue = serde_json::from_value(json.clone())?;
        let details = json["consumer_details"].as_array().map(Vec::as_slice).unwrap_or_default();
        if let Some(reason) = find_unsupported_reason(&queue, details) {
            bail!(UnsupportedGroup(format!("queue {name} {reason}")));
        }
        let message_count = queue.get_depth();
        let message_count = message_count.with_context(|| format!("the broker has no statistics for queue {name}"))?;
        let is_active = |consumer: &Value| consumer["activity_status"] != "waiting";
        let has_one_active = details.iter().filter(|consumer| is_active(consumer)).count() == 1;
        let mut requests = Vec::new();
        for consumer in details {
            let unacked_count = match is_active(consumer) {
                true => queue.messages_unacknowledged.filter(|_| has_one_active),
                false => Some(0),
            };
            requests.push(self.describe_consumer(consumer, unacked_count, &queue));
        }
        Ok(QueueState {
            message_count,
            acknowledged_count: queue.message_stats.map_or(0, |stats| stats.count_acknowledged()),
            is_quorum: queue.kind.as_deref() == Some("quorum"),
            is_single_active: json["arguments"]["x-single-active-consumer"] == true,
            delivery_limit: queue.get_destructive_delivery_limit(),
            consumers: try_join_all(requests).await?,
        })
    }

    /// `unacked_count` is set if the queue's own statistics determine it.
    async fn describe_consumer(
        &self,
        consumer: &Value,
        unacked_count: Option<u64>,
        queue: &Queue,
    ) -> Result<QueueConsumer> {
        let details = &consumer["channel_details"];
        let (Some(channel_name), Some(connection_name)) =
            (details["name"].as_str(), details["connection_name"].as_str())
        else {
            bail!("the broker has no statistics for a consumer of queue {} yet; retry in a few seconds", self.name)
        };
        let columns = "consumer_count,messages_unacknowledged,message_stats";
        let channel = self.api.get_optional::<Value>(&["channels", channel_name], columns).await?.unwrap_or_default();
        let channel_unacked_count = channel["messages_unacknowledged"].as_u64();
        let host = details["peer_host"].as_str().unwrap_or_default().to_owned();
        let port = details["peer_port"].as_u64().and_then(|port| u16::try_from(port).ok());
        let client_id = consumer["consumer_tag"].as_str().unwrap_or_default().to_owned();
        let stats = &channel["message_stats"];
        Ok(QueueConsumer {
            id: format!("{host}:{}/{}", port.unwrap_or_default(), details["number"]),
            channel_name: channel_name.to_owned(),
            connection_name: connection_name.to_owned(),
            member: Member { host, port, client_id },
            has_unacked_messages: unacked_count.or(channel_unacked_count) > Some(0)
                && queue.messages_unacknowledged > Some(0),
            unacked_count: unacked_count.or(channel_unacked_count.filter(|_| channel["consumer_count"] == 1)),
            acknowledged_count: stats["ack"].as_u64().unwrap_or(0),
            is_acknowledging: stats["ack_details"]["rate"].as_f64().is_some_and(|rate| rate > 0.0),
        })
    }
}

fn find_unsupported_reason(queue: &Queue, consumers: &[Value]) -> Option<&'static str> {
    if queue.kind.as_deref() == Some("stream") {
        Some("is a stream, whose consumers keep their own offsets")
    } else if queue.auto_delete == Some(true) || queue.exclusive == Some(true) {
        Some("is auto-delete or exclusive, so closing its consumer would delete it with all its messages")
    } else if consumers.iter().any(|consumer| consumer["ack_required"] == false) {
        Some("has an auto-ack consumer, so the broker no longer has the messages that it delivered")
    } else {
        None
    }
}
