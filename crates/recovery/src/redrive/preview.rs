//! Plans a redrive.

use std::collections::{BTreeMap, BTreeSet};

use mqwarden_api::{
    ServiceError,
    redrives::{
        RedriveAction, RedriveDestination, RedrivePlan, RedriveRequest, SourceExtent, SourceKind, SourceNoteCode,
    },
};
use mqwarden_core::{
    report::ClusterReport,
    snapshot::{BrokerKind, PartitionRole},
};
use mqwarden_store::RedriveFilter;

use super::{
    DeadLetter, Redriver,
    lifecycle::{MAX_LISTED_REDRIVES, shares_source},
    origin::find_destination,
    selection::Selector,
    survey::{Survey, SurveyOptions},
};

/// The messages that a preview reads to name the destinations, where no other group can be affected.
const SAMPLE_SIZE: u64 = 200;
const MAX_DESTINATION_COUNT: usize = 100;

#[derive(Default)]
struct DestinationTotals {
    count: u64,
    /// The group of every message, if they have the same.
    failed_group: Option<String>,
}

pub(super) fn validate_request(broker_kind: BrokerKind, request: &RedriveRequest) -> Result<Selector, ServiceError> {
    let has_selection = !request.ids.is_empty() || request.filter.is_some() || request.cause.is_some();
    let (field, message) = match request.action {
        _ if request.rate == Some(0) => ("rate", "0 is not a rate; write at least 1 message a second"),
        RedriveAction::Retry if request.to.as_deref() == Some("") => ("to", "the destination is empty"),
        RedriveAction::Drop | RedriveAction::Collect if request.to.is_some() => {
            ("to", "only a retry has a destination")
        }
        RedriveAction::Collect if broker_kind != BrokerKind::RabbitMq => {
            ("action", "collect applies to RabbitMQ only; a topic is read without changing it")
        }
        RedriveAction::Collect if has_selection => ("action", "collect moves all messages, so it takes no selection"),
        _ => return Selector::from_request(request),
    };
    Err(ServiceError::invalid(field, message))
}

/// Returns the groups besides `failed_group` that read `topic`.
fn list_other_groups(report: &ClusterReport, topic: &str, failed_group: Option<&str>) -> Vec<String> {
    if report.kind == BrokerKind::RabbitMq {
        return Vec::new();
    }
    let mut names = BTreeSet::new();
    for group in report.groups.iter().filter(|group| Some(&*group.summary.name) != failed_group) {
        let mut partitions = group.partitions.iter().filter(|partition| partition.role == PartitionRole::Main);
        if partitions.any(|partition| *partition.partition_id.topic == *topic) {
            names.insert(group.summary.name.to_string());
        }
    }
    names.into_iter().collect()
}

impl Redriver {
    /// Returns the sources that `request` may change.
    pub(super) async fn resolve_request(
        &self,
        report: &ClusterReport,
        request: &RedriveRequest,
    ) -> Result<Vec<SourceExtent>, ServiceError> {
        let mut sources = self.resolve_sources(report, &request.name).await?;
        if request.action == RedriveAction::Collect {
            sources.retain(|source| source.kind == SourceKind::Queue);
            if let Some(shared) = sources.iter().find(|source| source.group.is_some()) {
                let message =
                    format!("queue {0} also holds the dead letters of other queues; collect {0}", shared.name);
                return Err(ServiceError::invalid("name", message));
            }
        }
        Ok(sources)
    }

    /// Changes no message and no delivery count.
    pub async fn preview_redrive(
        &self,
        report: &ClusterReport,
        request: RedriveRequest,
    ) -> Result<RedrivePlan, ServiceError> {
        let broker_kind = self.get_broker_kind();
        let selector = validate_request(broker_kind, &request)?;
        let previous_id = self.list_redrives(RedriveFilter::All, 1).await?.first().map_or(0, |redrive| redrive.id);
        let running_redrives = self.list_redrives(RedriveFilter::Running, MAX_LISTED_REDRIVES).await?;
        let is_retry = request.action == RedriveAction::Retry;
        let mut totals = BTreeMap::<String, DestinationTotals>::new();
        let mut unknown_origin_count = 0;
        let mut visit = |_: &SourceExtent, DeadLetter { failure, .. }: DeadLetter| match find_destination(
            broker_kind,
            &failure.origin,
            request.to.as_deref(),
        ) {
            _ if !is_retry => {}
            Some(name) if totals.len() < MAX_DESTINATION_COUNT || totals.contains_key(&name) => {
                let totals = totals.entry(name).or_default();
                let is_same_group = totals.count == 0 || totals.failed_group == failure.origin.group;
                totals.failed_group = failure.origin.group.filter(|_| is_same_group);
                totals.count += 1;
            }
            Some(_) => {}
            None => unknown_origin_count += 1,
        };
        let sample_size = match broker_kind {
            _ if !is_retry => 0,
            BrokerKind::Kafka => u64::MAX,
            _ => SAMPLE_SIZE,
        };
        let options = SurveyOptions { can_read_queues: true, is_preview: true, sample_size };
        let sources = self.resolve_request(report, &request).await?;
        let (sources, mut notes) = Survey::new(self, &selector, options, &mut visit).run(sources).await;
        let mut count = 0;
        let mut is_exact = true;
        for source in &sources {
            let unread_count =
                if source.is_complete { 0 } else { source.extent.count.saturating_sub(source.read_count) };
            let is_dense = broker_kind != BrokerKind::Kafka || source.extent.kind != SourceKind::Topic;
            count += source.match_count + unread_count;
            is_exact &= unread_count == 0 || (is_dense && selector.selects_all(&source.extent));
        }
        // A queue that is taken whole needs no collection.
        let is_planned = |name: &str| {
            sources.iter().any(|source| source.extent.kind == SourceKind::Queue && source.extent.name == name)
        };
        notes.retain(|note| note.code != SourceNoteCode::NeedsCollect || !is_planned(&note.source));
        let destinations = totals.into_iter().map(|(name, totals)| RedriveDestination {
            other_groups: list_other_groups(report, &name, totals.failed_group.as_deref()),
            count: totals.count,
            name,
        });
        let mut plan = RedrivePlan {
            destinations: destinations.collect(),
            request,
            sources: sources.into_iter().map(|source| source.extent).collect(),
            count,
            is_exact,
            unknown_origin_count,
            notes,
            previous_id,
        };
        // A server's unfinished redrive will change its sources after this preview.
        for other in running_redrives.iter().filter(|other| other.is_background) {
            if shares_source(&other.plan, &plan) {
                plan.previous_id = plan.previous_id.min(other.id - 1);
            }
        }
        Ok(plan)
    }
}
