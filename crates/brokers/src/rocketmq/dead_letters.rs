//! Finds the `%DLQ%` topics in the masters' topic tables, including those of deleted groups.

use std::collections::BTreeSet;

use jiff::Timestamp;
use mqwarden_core::{
    dead_letter_source::{DeadLetterListing, ListedPartition, ListedTopic, parse_dead_letter_topic},
    snapshot::BrokerKind,
};

use super::master::Master;

pub fn list_topic_names(masters: &[Master]) -> BTreeSet<String> {
    let names = masters.iter().flat_map(|master| master.topics.topic_config_table.keys());
    names.filter(|name| parse_dead_letter_topic(BrokerKind::RocketMq, name).is_some()).cloned().collect()
}

/// `masters` must have read the queues of `names`.
pub fn build_listing(names: &BTreeSet<String>, masters: &[Master]) -> DeadLetterListing {
    let topics = names.iter().filter_map(|name| {
        let mut topic = ListedTopic { name: name.as_str().into(), partitions: Vec::new(), error: None };
        for queue in masters.iter().filter_map(|master| master.queues.get(name)).flatten() {
            match &queue.stats {
                Ok(stats) => topic.partitions.push(ListedPartition {
                    partition_id: queue.partition_id.clone(),
                    offsets: stats.min_offset.min(stats.max_offset)..stats.max_offset,
                    newest_at: Timestamp::from_millisecond(stats.last_update_timestamp)
                        .ok()
                        .filter(|_| stats.last_update_timestamp > 0),
                }),
                Err(reason) => topic.error = Some(reason.to_string()),
            }
        }
        // Otherwise the topic is only on a master that has failed during the scan.
        (topic.error.is_some() || !topic.partitions.is_empty()).then_some(topic)
    });
    DeadLetterListing {
        topics: topics.collect(),
        brokers: masters.iter().map(|master| master.name.clone()).collect(),
        ..DeadLetterListing::default()
    }
}
