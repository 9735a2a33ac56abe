//! Finds the groups that a dead-letter topic belongs to, and how far other groups have consumed it.

use foldhash::HashMap;

use super::{DeadLetterSource, MAX_OWNER_COUNT, tracker::ScanContext};
use crate::{
    Name,
    report::{GroupReport, PartitionReport},
    rules::Rule,
    snapshot::BrokerKind,
};

/// Kafka Connect names a sink's group with this prefix and the connector's name.
const CONNECT_GROUP_PREFIX: &str = "connect-";

pub(super) struct GroupIndex<'a> {
    context: &'a ScanContext<'a>,
    /// By topic, for the dead-letter topics that have had a message and for their origins.
    readers: HashMap<Name, Vec<&'a GroupReport>>,
    /// Each rule with `dead_letter_topics`, and its groups once they were needed.
    naming_rules: Vec<(&'a Rule, Option<Vec<Name>>)>,
}

impl<'a> GroupIndex<'a> {
    pub fn new<'b>(context: &'a ScanContext<'a>, sources: impl Iterator<Item = &'b DeadLetterSource>) -> Self {
        let used_sources = sources.filter(|source| !source.partitions.is_empty());
        let topics = used_sources.flat_map(|source| source.origin.iter().chain([&source.topic]));
        let mut readers: HashMap<Name, Vec<&GroupReport>> = topics.map(|topic| (topic.clone(), Vec::new())).collect();
        if !readers.is_empty() {
            for group in &context.report.groups {
                for topic in &group.summary.topics {
                    if let Some(groups) = readers.get_mut(topic) {
                        groups.push(group);
                    }
                }
            }
        }
        let naming_rules = context.rules.iter_dead_letter_rules(&context.report.name).map(|rule| (rule, None));
        Self { context, readers, naming_rules: naming_rules.collect() }
    }

    /// Sets the `groups` of a Kafka `source`, and adds the consumed offsets to its partitions.
    pub fn fill_source(&mut self, source: &mut DeadLetterSource) {
        if source.partitions.is_empty() {
            return;
        }
        if self.context.report.kind == BrokerKind::Kafka {
            source.groups =
                Some(self.find_owners(source)).filter(|owners| owners.len() <= MAX_OWNER_COUNT).unwrap_or_default();
        }
        let readers = self.readers.get(&source.topic).map(Vec::as_slice).unwrap_or_default();
        for partition in &mut source.partitions {
            let positions = readers.iter().flat_map(|group| &group.partitions);
            let positions = positions.filter(|position| position.partition_id == partition.partition_id);
            let consumed_end = positions.filter_map(|position| get_consumed_end(position, partition.start)).max();
            partition.handled_ranges.extend(consumed_end.map(|end| 0..end));
        }
    }

    /// Returns the groups of the rules that name `source`, or else those that read its origin.
    fn find_owners(&mut self, source: &DeadLetterSource) -> Vec<Name> {
        let report = self.context.report;
        let mut owners = Vec::new();
        for (rule, groups) in
            self.naming_rules.iter_mut().filter(|(rule, _)| rule.names_dead_letter_topic(&source.topic))
        {
            let groups = groups.get_or_insert_with(|| {
                let names = report.groups.iter().map(|group| &group.summary.name);
                let matching = names.filter(|name| rule.groups.iter().any(|pattern| pattern.matches(name)));
                matching.take(MAX_OWNER_COUNT + 1).cloned().collect()
            });
            owners.extend_from_slice(groups);
        }
        if let Some(origin) = source.origin.as_ref().filter(|_| owners.is_empty()) {
            let connector = report.find_group(&format!("{CONNECT_GROUP_PREFIX}{origin}"));
            let readers = self.readers.get(origin).into_iter().flatten().copied().chain(connector);
            owners.extend(readers.map(|group| group.summary.name.clone()));
        }
        owners.sort_unstable();
        owners.dedup();
        owners
    }
}

/// Returns the offset before which a group has read every message of a partition whose log begins at `start`.
fn get_consumed_end(position: &PartitionReport, start: i64) -> Option<i64> {
    let committed = position.committed?;
    let end = position.end?;
    // The lag excludes transaction markers, but it is also 0 after retention has deleted unread messages.
    let has_only_markers = position.lag == Some(0) && committed >= start;
    (committed <= end).then_some(if has_only_markers { end } else { committed })
}
