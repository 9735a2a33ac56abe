//! Reads how many messages each channel that consumes a scanned queue has been given.

use std::sync::Arc;

use anyhow::Result;
use foldhash::HashMap;
use futures::future::try_join_all;
use mqwarden_core::{Name, restart::ChannelDeliveries, snapshot::Member};

use super::api::{Api, Channel, Consumer};

const DELIVERY_COLUMNS: &str = "name,consumer_count,message_stats.deliver,message_stats.deliver_no_ack";

/// A consumer of a queue in the last scan.
pub struct ChannelConsumer {
    group: Name,
    channel: Name,
    owner: Arc<Member>,
}

impl ChannelConsumer {
    pub fn from_consumer(group: &Name, consumer: &Consumer, owner: &Arc<Member>) -> Option<Self> {
        let channel = consumer.channel_details.as_ref()?.name.as_str().into();
        Some(Self { group: group.clone(), channel, owner: owner.clone() })
    }
}

/// Requests only the channels of `members`.
pub async fn fetch_deliveries(
    api: &Api,
    consumers: &[ChannelConsumer],
    members: &[Arc<Member>],
) -> Result<Vec<ChannelDeliveries>> {
    let mut consumers_by_channel = HashMap::<&str, Vec<&ChannelConsumer>>::default();
    for consumer in consumers.iter().filter(|consumer| members.contains(&consumer.owner)) {
        consumers_by_channel.entry(&*consumer.channel).or_default().push(consumer);
    }
    let requests = Vec::from_iter(consumers_by_channel.into_values().map(|consumers| fetch_channel(api, consumers)));
    try_join_all(requests).await
}

async fn fetch_channel(api: &Api, consumers: Vec<&ChannelConsumer>) -> Result<ChannelDeliveries> {
    let ChannelConsumer { group, channel, owner } = consumers[0];
    let details: Option<Channel> = api.get_optional(&["channels", channel], DELIVERY_COLUMNS).await?;
    // The counters appear with the first delivery, and include those from every queue that the channel consumes.
    let details = details.filter(|details| details.consumer_count == Some(consumers.len()));
    let delivery_count = details.map(|details| details.message_stats.map_or(0, |stats| stats.count_pushes()));
    Ok(ChannelDeliveries { group: group.clone(), channel: channel.clone(), owner: owner.clone(), delivery_count })
}
