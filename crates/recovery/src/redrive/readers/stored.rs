//! Reads skipped and collected messages from the store.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use mqwarden_api::redrives::{SourceExtent, SourceKind};
use mqwarden_core::{
    Name, get_elapsed,
    records::{SkipState, SkippedFilter, SkippedMessage},
    redrive::{Cause, Failure, Origin, find_text_header, parse_failure},
    snapshot::BrokerKind,
};
use mqwarden_store::{CollectedCount, Store};

use super::MAX_BATCH_BYTES;
use crate::redrive::{DeadLetter, Receipt, Redriver};

/// A skip that is pending for longer has been interrupted. Until then it may still move the group past its message,
/// which a drop would lose.
const MAX_SKIP_DURATION: Duration = Duration::from_secs(120);

pub(in crate::redrive) struct StoredSource {
    store: Store,
    cluster_key: Name,
    broker_kind: BrokerKind,
    kind: SourceKind,
    name: String,
    after_number: i64,
    pub last_number: i64,
}

impl StoredSource {
    pub fn new(redriver: &Redriver, source: &SourceExtent) -> Self {
        Self {
            store: redriver.store.clone(),
            cluster_key: redriver.cluster_key.clone(),
            broker_kind: redriver.get_broker_kind(),
            kind: source.kind,
            name: source.name.clone(),
            after_number: 0,
            last_number: 0,
        }
    }

    fn build_filter(&self) -> SkippedFilter<'_> {
        let after_number = Some(self.after_number);
        SkippedFilter { cluster: Some(&self.cluster_key), group: Some(&self.name), after_number, ..Default::default() }
    }

    pub async fn count_messages(&self) -> Result<CollectedCount> {
        if self.kind == SourceKind::Collected {
            return Ok(self
                .store
                .count_collected_messages(&self.cluster_key)
                .await?
                .remove(&self.name)
                .unwrap_or_default());
        }
        let newest = self.store.list_newest_skipped_messages(&self.build_filter(), 1).await?;
        let count = self.store.count_skipped_messages(&self.build_filter()).await?;
        Ok(CollectedCount { count, last_number: newest.first().map_or(0, |skipped| skipped.number) })
    }

    pub async fn fetch(&mut self, max_count: usize) -> Result<Vec<DeadLetter>> {
        if self.kind == SourceKind::Skipped {
            return self.fetch_skipped(max_count).await;
        }
        let rows = self
            .store
            .list_collected_messages(&self.cluster_key, &self.name, self.after_number, max_count as u64)
            .await?;
        self.after_number = rows.last().map_or(self.after_number, |(number, _)| *number);
        let dead_letters =
            rows.into_iter().filter(|(number, _)| *number <= self.last_number).map(|(number, message)| DeadLetter {
                receipt: Receipt::Number(number),
                failure: parse_failure(self.broker_kind, &message),
                message,
            });
        Ok(dead_letters.collect())
    }

    async fn fetch_skipped(&mut self, max_count: usize) -> Result<Vec<DeadLetter>> {
        let mut dead_letters = Vec::new();
        let mut byte_count = 0;
        while dead_letters.is_empty() && self.after_number < self.last_number {
            let rows = self.store.list_skipped_messages(&self.build_filter(), 0, max_count as u64).await?;
            if rows.is_empty() {
                break;
            }
            for row in rows {
                self.after_number = row.number;
                let is_in_progress = row.state == SkipState::Pending
                    && get_elapsed(row.skipped_at, Timestamp::now()) < MAX_SKIP_DURATION;
                if row.number > self.last_number || is_in_progress {
                    continue;
                }
                let Some(skipped) = self.store.get_skipped_message(row.number).await? else { continue };
                byte_count += skipped.message.estimate_size();
                dead_letters.push(convert_skipped_message(self.broker_kind, skipped));
                if byte_count >= MAX_BATCH_BYTES {
                    break;
                }
            }
        }
        Ok(dead_letters)
    }
}

fn convert_skipped_message(broker_kind: BrokerKind, skipped: SkippedMessage) -> DeadLetter {
    let position = skipped.get_log_position();
    let mut origin = Origin {
        topic: Some(skipped.topic.to_string()),
        partition: position.map(|(partition, _)| partition.index),
        offset: position.map(|(_, offset)| offset),
        group: Some(skipped.group.to_string()),
        ..Origin::default()
    };
    match broker_kind {
        BrokerKind::RocketMq if let Some(topic) = find_text_header(&skipped.message, "RETRY_TOPIC") => {
            origin = Origin { topic: Some(topic), partition: None, offset: None, ..origin };
        }
        BrokerKind::RabbitMq => origin.routing_key = Some(skipped.message.tag.clone().unwrap_or_default()),
        _ => {}
    }
    let reason = match skipped.state {
        SkipState::Skipped => "skipped",
        SkipState::Pending | SkipState::Unconfirmed => "interrupted skip; the group may have processed the message",
    };
    DeadLetter {
        receipt: Receipt::Number(skipped.number),
        failure: Failure { origin, cause: Cause::new(reason, ""), attempts: None, failed_at: Some(skipped.skipped_at) },
        message: skipped.message,
    }
}
