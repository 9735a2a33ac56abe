//! The state of a cluster's dead-letter topics and queues between scans.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    DeadLetterListing, DeadLetterQuery, DeadLetterReport, DeadLetterSource, queues::QueueTracker, topics::TopicTracker,
};
use crate::{Tick, glob::Glob, report::ClusterReport, rules::Rules, snapshot::BrokerKind};

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct DeadLetterTracker {
    topics: TopicTracker,
    queues: QueueTracker,
}

/// One scan, whose groups have been evaluated.
pub(super) struct ScanContext<'a> {
    pub report: &'a ClusterReport,
    pub rules: &'a Rules,
    /// See `DeadLetterQuery::patterns`.
    pub patterns: Vec<Glob>,
    pub tick: Tick,
}

impl ScanContext<'_> {
    pub fn get_stall_after(&self, source: &DeadLetterSource) -> Duration {
        self.rules.match_dead_letter_source(self.report, source).get_stall_after()
    }
}

impl DeadLetterTracker {
    pub fn build_query(&self, cluster: &str, rules: &Rules) -> DeadLetterQuery {
        DeadLetterQuery { patterns: rules.list_dead_letter_patterns(cluster), known_topics: self.topics.list_names() }
    }

    /// Returns the dead letters of the scan that produced `report`. `listing` is `None` if that scan has failed.
    pub fn observe_listing(
        &mut self,
        listing: Option<DeadLetterListing>,
        report: &ClusterReport,
        rules: &Rules,
        tick: Tick,
    ) -> DeadLetterReport {
        let context = ScanContext { report, rules, patterns: rules.list_dead_letter_patterns(&report.name), tick };
        let listing = listing.unwrap_or(DeadLetterListing { is_stale: true, ..DeadLetterListing::default() });
        let error = listing.error.clone().or_else(|| report.error.clone());
        let mut dead_letters = if report.kind == BrokerKind::RabbitMq {
            self.queues.observe_listing(listing, &context)
        } else {
            self.topics.observe_listing(listing, &context)
        };
        dead_letters.sources.sort_unstable_by(|left, right| left.name.cmp(&right.name));
        dead_letters.deleted_names.sort_unstable();
        DeadLetterReport { error, ..dead_letters }
    }
}
