//! Determines what each group of a topic has done with a match.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::Result;
use mqwarden_brokers::{Scanner, Settings, log::LogReader};
use mqwarden_core::{
    log::LogRecord,
    search::{Consumption, MessageCopy, MessageHistory, has_failures, is_reading_topic, list_failure_topics},
    snapshot::{Condition, Group, Scope},
};
use mqwarden_i18n::Translator;

const MAX_AGE: Duration = Duration::from_secs(5);

/// The groups of one topic, from one scan of its cluster.
pub struct GroupLookup {
    groups: Vec<Group>,
    /// Why `groups` may omit a group of the topic.
    listing_error: Option<String>,
    scanned_at: Instant,
}

impl GroupLookup {
    pub async fn scan(settings: &Settings, topic: &str) -> Result<Self> {
        let snapshot = Scanner::new(settings)?.scan(&Scope::default()).await?;
        let (groups, other_groups): (Vec<_>, Vec<_>) =
            snapshot.groups.into_iter().partition(|group| is_reading_topic(group, topic));
        let describe_unreadable = |group: &Group| {
            group.conditions.iter().find_map(|condition| match condition {
                Condition::Unreadable(reason) => Some(format!("{}: {reason}", group.name)),
                _ => None,
            })
        };
        let listing_error = snapshot.errors.into_iter().next().or(other_groups.iter().find_map(describe_unreadable));
        Ok(Self { groups, listing_error, scanned_at: Instant::now() })
    }

    pub fn is_stale(&self) -> bool {
        self.scanned_at.elapsed() > MAX_AGE
    }

    pub fn format_listing_warning(&self, translator: &Translator) -> Option<String> {
        self.listing_error.as_deref().map(|error| translator.format_unlisted_groups(error))
    }

    /// Returns the warning for a failure of `list_copies`, unless no group has had a failure.
    pub fn format_retry_warning(&self, translator: &Translator) -> Option<String> {
        let failing_groups = self.groups.iter().filter(|group| has_failures(group));
        let names = Vec::from_iter(failing_groups.map(|group| &*group.name));
        (!names.is_empty()).then(|| translator.format_failing_groups(&names))
    }

    /// Returns the copies of `record` that RocketMQ has made for the retries and dead letters of the groups.
    pub async fn list_copies(&self, reader: &LogReader, record: &LogRecord) -> Result<Vec<MessageCopy>> {
        if self.groups.is_empty() {
            return Ok(Vec::new());
        }
        let topics = Vec::from_iter(self.groups.iter().flat_map(list_failure_topics));
        reader.list_copies(&record.message.id, &topics).await
    }

    pub fn evaluate_record(
        &self,
        topic_id: u32,
        record: &LogRecord,
        history: &MessageHistory,
    ) -> BTreeMap<String, Consumption> {
        let evaluate_group = |group: &Group| (group.name.to_string(), history.evaluate_group(group, topic_id, record));
        self.groups.iter().map(evaluate_group).collect()
    }
}
