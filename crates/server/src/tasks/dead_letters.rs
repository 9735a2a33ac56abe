//! Loads what the store knows of a cluster's dead letters and skipped messages. `ScanTask` calls it.

use mqwarden_core::{
    dead_letter_source::DeadLetterLedger,
    incident::{Incident, SkippedGroup},
    records::SkippedFilter,
    report::ClusterReport,
    snapshot::BrokerKind,
};
use mqwarden_store::{Result, Store};

/// The skipped messages of one group that one scan announces at most.
const MAX_ANNOUNCED_MESSAGES: u64 = 1000;

pub async fn load_ledger(store: &Store, report: &ClusterReport) -> Result<DeadLetterLedger> {
    let mut ledger = DeadLetterLedger::default();
    if report.kind == BrokerKind::RabbitMq {
        let counts = store.count_collected_messages(&report.name).await?;
        ledger.stored_counts = counts.into_iter().map(|(queue, collected)| (queue.into(), collected.count)).collect();
    } else if report.dead_letters.sources.iter().any(|source| !source.partitions.is_empty()) {
        ledger.topics = store.load_ledgers(&report.name).await?;
    }
    Ok(ledger)
}

pub async fn load_skipped_groups(store: &Store, cluster: &str) -> Result<Vec<SkippedGroup>> {
    let mut groups = Vec::new();
    for summary in store.summarize_skipped_messages(Some(cluster)).await? {
        let group = summary.newest.group;
        let incidents = store.list_open_incidents(cluster, Some(&group)).await?;
        let after_number = incidents.iter().find_map(Incident::get_announced_skip_number);
        let filter =
            SkippedFilter { cluster: Some(cluster), group: Some(&group), after_number, ..SkippedFilter::default() };
        let unannounced = if after_number < Some(summary.newest.number) {
            store.list_skipped_messages(&filter, 0, MAX_ANNOUNCED_MESSAGES).await?
        } else {
            Vec::new()
        };
        groups.push(SkippedGroup { group, stored_count: summary.count, unannounced });
    }
    Ok(groups)
}
