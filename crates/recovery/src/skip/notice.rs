//! Describes a finished skip for the supervisors and the `on_stall` task of its group.

use std::sync::Arc;

use jiff::Timestamp;
use mqwarden_api::skips::{OwnerView, SkipResult};
use mqwarden_core::{
    log::LogPartition,
    restart::{SkipKind, SkipNotice},
    snapshot::{Member, PartitionId},
};

/// Returns the notice of a manual skip.
pub fn build_skip_notice(group: &str, result: &SkipResult, actor: &str) -> SkipNotice {
    let partition = result.partition.as_deref().and_then(|text| text.parse::<LogPartition>().ok());
    let build_member = |OwnerView { host, port, client_id }| Arc::new(Member { host, port, client_id });
    SkipNotice {
        kind: SkipKind::Manual,
        group: group.into(),
        partition_id: Arc::new(PartitionId {
            topic: result.topic.as_str().into(),
            index: partition.as_ref().map(|partition| partition.index),
            broker: partition.and_then(|partition| partition.broker),
            topic_id: 0,
        }),
        offsets: result.from.zip(result.to).map(|(from, to)| from..to),
        message_count: result.numbers.len() as u64,
        progress: result.to,
        owner: result.owner.clone().map(build_member),
        actor: actor.to_owned(),
        created_at: Timestamp::now(),
        is_target: false,
    }
}
