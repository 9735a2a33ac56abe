//! Detects the configurations in which a restart could lose messages.

use super::DataLossRisk;
use crate::{
    report::GroupReport,
    snapshot::{BrokerKind, Condition, PartitionRole},
    verdict::VerdictReason,
};

/// `redelivery_count` is how often the backlog will have been redelivered after all remaining restarts.
pub(super) fn find_risk(
    kind: BrokerKind,
    group: &GroupReport,
    redelivery_count: u32,
    allows_auto_ack: bool,
) -> Option<DataLossRisk> {
    let condition_risk = group.summary.reasons.iter().find_map(|verdict_reason| match verdict_reason {
        VerdictReason::Condition(Condition::Temporary) => Some(DataLossRisk::Temporary),
        VerdictReason::Condition(Condition::AutoAck) if !allows_auto_ack => Some(DataLossRisk::AutoAck),
        VerdictReason::Condition(Condition::DeliveryLimit(limit)) if redelivery_count >= *limit => {
            (group.summary.lag != Some(0)).then_some(DataLossRisk::DeliveryLimit(*limit))
        }
        _ => None,
    });
    // A client without a valid commit starts at its configured position, by default the log end. A RocketMQ broker
    // corrects an out-of-range commit itself, and starts a queue whose first message still exists at offset 0.
    let mut partitions = group.partitions.iter().filter(|partition| partition.role == PartitionRole::Main);
    condition_risk.or(partitions.find_map(|partition| {
        let partition_id = partition.partition_id.clone();
        let end = partition.end?;
        match (kind, partition.committed) {
            (BrokerKind::Kafka, Some(committed)) if partition.is_trimmed || committed > end => {
                Some(DataLossRisk::OutOfRange(partition_id))
            }
            (_, None) if partition.lag != Some(0) && (kind == BrokerKind::Kafka || partition.is_trimmed) => {
                Some(DataLossRisk::NoCommit(partition_id))
            }
            _ => None,
        }
    }))
}
