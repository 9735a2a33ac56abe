//! Lists, retries and drops the dead letters of a group, a dead-letter topic or a dead-letter queue.
//!
//! A name resolves to sources. A preview records the end of each in a plan, and a redrive executes that plan while it
//! holds a lease on each source.

mod executor;
mod leases;
mod lifecycle;
mod listing;
mod origin;
mod preview;
mod readers;
mod selection;
mod settlement;
mod sources;
mod survey;

pub use executor::ProgressCallback;
pub use leases::SourceLeases;
pub use lifecycle::MAX_LISTED_REDRIVES;
pub use listing::Visibility;
use mqwarden_api::redrives::{SourceExtent, SourceKind};
use mqwarden_config::Cluster;
use mqwarden_core::{Name, log::LogPartition, message::Message, redrive::Failure, snapshot::BrokerKind};
use mqwarden_store::Store;

/// The dead letters of one cluster.
#[derive(Clone)]
pub struct Redriver {
    pub cluster: Cluster,
    /// The name of `cluster` in `store`.
    pub cluster_key: Name,
    pub store: Store,
}

impl Redriver {
    fn get_broker_kind(&self) -> BrokerKind {
        self.cluster.settings.kind()
    }
}

/// Identifies a dead letter within its source.
#[derive(Clone, Debug)]
enum Receipt {
    Offset { partition: LogPartition, offset: i64 },
    Number(i64),
    Delivery { tag: u64, fingerprint: u64 },
}

#[derive(Clone, Debug)]
struct DeadLetter {
    receipt: Receipt,
    failure: Failure,
    message: Message,
}

/// Returns the part of an id that precedes the offset.
fn format_id_prefix(topic: &str, partition: &LogPartition) -> String {
    // A name resolves to one RocketMQ topic at most, and to any number of Kafka topics.
    if partition.broker.is_some() { format!("{partition}@") } else { format!("{topic}:{partition}@") }
}

impl DeadLetter {
    fn format_id(&self, source: &SourceExtent) -> String {
        match &self.receipt {
            Receipt::Offset { partition, offset } => format!("{}{offset}", format_id_prefix(&source.name, partition)),
            Receipt::Number(number) if source.kind == SourceKind::Skipped => number.to_string(),
            Receipt::Number(number) => format!("c{number}"),
            Receipt::Delivery { fingerprint, .. } => format!("q{fingerprint:016x}"),
        }
    }
}
