//! Selects the topics or queues that a route reads.

use std::fmt;

use mqwarden_core::{glob::Glob, pattern_list::format_patterns, snapshot::BrokerKind};

use super::reserved_names::{ReservedName, classify_name};

#[derive(Clone, Debug, PartialEq)]
pub struct TopicSelector {
    kind: BrokerKind,
    patterns: Vec<Glob>,
    /// Applies only to the matches of wildcards.
    excluded: Vec<Glob>,
}

impl TopicSelector {
    /// Repeated `patterns` are removed.
    pub fn new(kind: BrokerKind, patterns: Vec<Glob>) -> Self {
        let mut selector = Self { kind, patterns: Vec::new(), excluded: Vec::new() };
        for pattern in patterns {
            if !selector.patterns.contains(&pattern) {
                selector.patterns.push(pattern);
            }
        }
        selector
    }

    pub fn from_name(kind: BrokerKind, name: &str) -> Self {
        Self::new(kind, vec![Glob::from_name(name)])
    }

    pub fn exclude(&mut self, pattern: Glob) {
        self.excluded.push(pattern);
    }

    pub fn patterns(&self) -> &[Glob] {
        &self.patterns
    }

    pub fn excluded(&self) -> &[Glob] {
        &self.excluded
    }

    /// Returns the names and patterns that are spelled like internal, retry or dead-letter topics.
    pub fn list_reserved_patterns(&self) -> Vec<Glob> {
        let is_reserved = |pattern: &&Glob| classify_name(self.kind, &pattern.to_string()).is_some();
        self.patterns.iter().filter(is_reserved).cloned().collect()
    }

    /// Returns the name if the selector consists of one name without a wildcard.
    pub fn as_single_name(&self) -> Option<&str> {
        match &self.patterns[..] {
            [pattern] => pattern.as_literal(),
            _ => None,
        }
    }

    /// Returns the patterns that have no wildcard.
    pub fn iter_names(&self) -> impl Iterator<Item = &str> {
        self.patterns.iter().filter_map(Glob::as_literal)
    }

    pub fn has_name(&self, topic: &str) -> bool {
        self.iter_names().any(|name| name == topic)
    }

    pub fn has_wildcard(&self) -> bool {
        self.patterns.iter().any(|pattern| pattern.as_literal().is_none())
    }

    pub fn matches(&self, topic: &str) -> bool {
        self.patterns.iter().any(|pattern| self.is_selected_by(pattern, topic))
    }

    /// A wildcard matches a retry or dead-letter topic only if the pattern is itself spelled like one, as `*.DLT` is.
    fn is_selected_by(&self, pattern: &Glob, topic: &str) -> bool {
        if !pattern.matches(topic) {
            return false;
        }
        let is_intended =
            |class| class != ReservedName::Internal && classify_name(self.kind, &pattern.to_string()) == Some(class);
        pattern.as_literal().is_some()
            || (classify_name(self.kind, topic).is_none_or(is_intended)
                && !self.excluded.iter().any(|excluded| excluded.matches(topic)))
    }

    /// Returns a warning for each wildcard pattern that selects none of `existing`.
    pub fn list_unmatched_warnings(&self, existing: &[&str]) -> Vec<String> {
        let noun = if self.kind == BrokerKind::RabbitMq { "queue" } else { "topic" };
        let is_unmatched = |pattern: &&Glob| {
            pattern.as_literal().is_none() && !existing.iter().any(|topic| self.is_selected_by(pattern, topic))
        };
        let describe_pattern = |pattern: &Glob| match existing.iter().find(|topic| pattern.matches(topic)) {
            Some(topic) => format!(
                "pattern {pattern} selects no {noun} yet: it skips {topic}, which is excluded, is the route's target, \
                 or has an internal, retry or dead-letter name"
            ),
            None => format!("pattern {pattern} matches no {noun} yet"),
        };
        self.patterns.iter().filter(is_unmatched).map(describe_pattern).collect()
    }
}

impl fmt::Display for TopicSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.as_single_name() {
            Some(name) => f.write_str(name),
            None => f.write_str(&format_patterns(&self.patterns)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_selector(kind: BrokerKind, patterns: &[&str]) -> TopicSelector {
        TopicSelector::new(kind, patterns.iter().map(|pattern| Glob::new(pattern)).collect())
    }

    #[test]
    fn wildcard_selects_a_reserved_name_only_if_it_is_spelled_like_one() {
        let cases = [
            (BrokerKind::Kafka, "order-*", "order-paid", true),
            (BrokerKind::Kafka, "order-*", "order-paid.DLT", false),
            (BrokerKind::Kafka, "order-*", "order-paid-retry-1000", false),
            (BrokerKind::Kafka, "order-*", "order-retry-policy", true),
            (BrokerKind::Kafka, "order-*", "order-app-totals-changelog", false),
            (BrokerKind::Kafka, "order-*.DLT", "order-paid.DLT", true),
            (BrokerKind::Kafka, "order-*-retry*", "order-paid-retry-0", true),
            (BrokerKind::Kafka, "*", "__consumer_offsets", false),
            (BrokerKind::Kafka, "_*", "_schemas", false),
            (BrokerKind::Kafka, "_schemas", "_schemas", true),
            (BrokerKind::RocketMq, "*", "%RETRY%billing", false),
            (BrokerKind::RocketMq, "*", "%DLQ%billing", false),
            (BrokerKind::RocketMq, "*", "TBW102", false),
            (BrokerKind::RocketMq, "%DLQ%*", "%DLQ%billing", true),
            (BrokerKind::RabbitMq, "*", "amq.gen-Jz", false),
            (BrokerKind::RabbitMq, "order*", "orders.dlq", false),
        ];
        for (kind, pattern, topic, expected) in cases {
            assert_eq!(build_selector(kind, &[pattern]).matches(topic), expected, "{pattern} on {topic}");
        }
    }

    #[test]
    fn exclusion_applies_only_to_wildcards() {
        let mut selector = build_selector(BrokerKind::Kafka, &["order-*", "order-test-2", "audit-*"]);
        selector.exclude(Glob::new("order-test-*"));
        assert!(selector.matches("order-test-2") && !selector.matches("order-test-1"));
        let warnings = selector.list_unmatched_warnings(&["order-test-1"]);
        assert!(warnings[0].contains("it skips order-test-1"), "{warnings:?}");
        assert_eq!(warnings[1..], ["pattern audit-* matches no topic yet"]);
    }
}
