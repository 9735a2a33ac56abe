//! Applies the server's silences to a supervised process. A supervisor may have another name for its cluster, or none,
//! so the cluster is inferred from the groups and the members that it reports.

use jiff::Timestamp;
use mqwarden_alerting::process::find_silence_end;
use mqwarden_core::{
    incident::Silence,
    report::ClusterReport,
    restart::{Membership, ProcessReport},
    snapshot::BrokerKind,
};

use super::ClusterStatus;

/// Returns the latest end of the active `silences` that cover `process`, or one of its groups on a cluster that it may
/// consume from. If no cluster has its groups, the silences of every cluster apply.
pub fn find_process_silence_end(
    silences: &[Silence],
    process: &ProcessReport,
    clusters: &[ClusterStatus],
) -> Option<Timestamp> {
    let any_cluster_end = find_silence_end(silences, process, None)?;
    let candidates = list_candidate_clusters(process, clusters);
    if candidates.is_empty() {
        return Some(any_cluster_end);
    }
    candidates.into_iter().filter_map(|cluster| find_silence_end(silences, process, Some(cluster))).max()
}

/// Returns the names of `clusters`, except those whose report shows that `process` does not consume from them.
fn list_candidate_clusters<'a>(process: &ProcessReport, clusters: &'a [ClusterStatus]) -> Vec<&'a str> {
    let mut reports = clusters.iter().filter_map(|cluster| cluster.report.as_deref());
    let is_identified = reports.any(|report| has_process_member(report, process));
    let is_candidate = |cluster: &&ClusterStatus| {
        let Some(report) = cluster.report.as_deref() else { return true };
        let mut groups = process.groups.iter().filter_map(|name| report.find_group(name));
        (report.error.is_some() && report.groups.is_empty())
            || has_process_member(report, process)
            || groups.any(|group| !is_identified || group.summary.consumer_count.is_none())
    };
    let broker_clusters = clusters.iter().filter(|cluster| cluster.kind != BrokerKind::Outbox);
    broker_clusters.filter(is_candidate).map(|cluster| &*cluster.name).collect()
}

/// Returns whether `report` lists a member that the supervisor of `process` has seen on its own cluster.
fn has_process_member(report: &ClusterReport, process: &ProcessReport) -> bool {
    let is_listed = |membership: &Membership| {
        let mut members = membership.local_members.iter().chain(&membership.ambiguous_members);
        report.find_group(&membership.group).is_some_and(|group| members.any(|member| group.members.contains(member)))
    };
    process.memberships.iter().any(is_listed)
}

#[cfg(test)]
mod tests {
    use std::{sync::Arc, time::Duration};

    use mqwarden_core::{
        glob::Glob,
        report::{GroupReport, GroupSummary},
        snapshot::Member,
    };

    use super::*;

    fn build_member(client_id: &str) -> Arc<Member> {
        Arc::new(Member { host: "10.0.0.7".into(), port: None, client_id: client_id.into() })
    }

    /// Returns a cluster with one group. `client_id` is that of its member, or `None` if its members are unreadable.
    fn build_cluster(name: &str, group_name: &str, client_id: Option<&str>) -> ClusterStatus {
        let consumer_count = client_id.map(|_| 1);
        let group = GroupReport {
            summary: GroupSummary { name: group_name.into(), consumer_count, ..GroupSummary::default() },
            timeline: Default::default(),
            members: Vec::from_iter(client_id.map(build_member)),
            partitions: Vec::new(),
            dead_letters: Vec::new(),
        };
        let report = ClusterReport {
            name: name.into(),
            kind: BrokerKind::Kafka,
            scanned_at: Timestamp::UNIX_EPOCH,
            scan_duration: Duration::ZERO,
            error: None,
            brokers: Vec::new(),
            groups: vec![group],
            dead_letters: Default::default(),
        };
        ClusterStatus { name: name.into(), kind: BrokerKind::Kafka, report: Some(Arc::new(report)), is_stale: false }
    }

    #[test]
    fn silence_of_one_cluster_covers_only_processes_that_may_consume_from_it() {
        let silence = Silence {
            cluster: Glob::new("staging"),
            group: Glob::new("*"),
            until: Timestamp::MAX,
            comment: String::new(),
            author: String::new(),
        };
        let is_silenced = |client_id: &str, staging: ClusterStatus, trade_group: &str| {
            let local_members = vec![build_member(client_id)];
            let process = ProcessReport {
                groups: vec!["billing".into()],
                memberships: vec![Membership { group: "billing".into(), local_members, ..Membership::default() }],
                ..ProcessReport::default()
            };
            let clusters = [staging, build_cluster("trade", trade_group, Some("trade-1"))];
            find_process_silence_end(std::slice::from_ref(&silence), &process, &clusters).is_some()
        };
        let build_staging = |group_name: &str| build_cluster("staging", group_name, Some("staging-1"));
        assert!(is_silenced("staging-1", build_staging("billing"), "billing"));
        assert!(!is_silenced("trade-1", build_staging("billing"), "billing"));
        assert!(!is_silenced("unlisted", build_staging("audit"), "billing"));

        assert!(is_silenced("unlisted", build_staging("billing"), "billing"));
        assert!(is_silenced("unlisted", build_staging("audit"), "audit"));
        assert!(is_silenced("trade-1", build_cluster("staging", "billing", None), "billing"));
        assert!(is_silenced("trade-1", ClusterStatus { report: None, ..build_staging("audit") }, "billing"));
    }
}
