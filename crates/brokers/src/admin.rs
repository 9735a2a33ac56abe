//! The administration API: moves a group's commits on Kafka and RocketMQ, and takes a message from a RabbitMQ queue.

use anyhow::{Result, bail};
use mqwarden_core::log::LogPartition;

use crate::{Broker, Settings, kafka, rocketmq};
pub use crate::{
    commit_change::{CommitChange, CommitCondition, CommitResult, ResetMethod, UnsupportedGroup},
    rabbitmq::{
        admin::{QueueAdmin, QueueConsumer, QueueState},
        holding_channel::HeldMessage,
        takeover::{MAX_READY_COUNT, StuckMessage, Takeover},
    },
};

pub enum GroupAdmin {
    Kafka(Box<kafka::admin::GroupAdmin>),
    RocketMq(Box<rocketmq::admin::GroupAdmin>),
}

impl GroupAdmin {
    /// Opens no connection.
    pub fn new(settings: &Settings, group: &str) -> Result<Self> {
        Ok(match &settings.broker {
            Broker::Kafka { .. } => Self::Kafka(kafka::admin::GroupAdmin::new(settings, group)?.into()),
            Broker::RocketMq { name_servers, .. } => {
                Self::RocketMq(rocketmq::admin::GroupAdmin::new(name_servers, settings, group)?.into())
            }
            Broker::RabbitMq { .. } => bail!(UnsupportedGroup("a RabbitMQ queue has no offsets".into())),
        })
    }

    pub async fn read_commit(&mut self, topic: &str, partition: &LogPartition) -> Result<Option<i64>> {
        match self {
            Self::Kafka(admin) => admin.read_commit(topic, partition.index).await,
            Self::RocketMq(admin) => admin.read_commit(topic, partition).await,
        }
    }

    /// Returns how a change to `partition` would be applied. Fails with `UnsupportedGroup` if it cannot be.
    pub async fn get_reset_method(&mut self, topic: &str, partition: &LogPartition) -> Result<ResetMethod> {
        match self {
            Self::Kafka(_) => Ok(ResetMethod::RemoveMembers),
            Self::RocketMq(admin) => admin.get_reset_method(topic, partition).await,
        }
    }

    /// Applies those of `changes` whose condition holds, while the consumers run, and returns a result for each. It
    /// writes no other commit. After an error, some changes may have been applied.
    pub async fn change_commits(&mut self, changes: &[CommitChange]) -> Result<Vec<CommitResult>> {
        match self {
            Self::Kafka(admin) => admin.change_commits(changes).await,
            Self::RocketMq(admin) => admin.change_commits(changes).await,
        }
    }
}

/// Returns Kafka's cluster id. The other brokers have no unique id, so their sorted addresses are returned.
pub async fn identify_cluster(settings: &Settings) -> Result<String> {
    let mut addresses = match &settings.broker {
        Broker::Kafka { .. } => return kafka::admin::fetch_cluster_id(settings).await,
        Broker::RocketMq { name_servers, .. } => name_servers.clone(),
        Broker::RabbitMq { management, .. } => management.iter().map(|url| url.authority().to_owned()).collect(),
    };
    addresses.sort_unstable();
    Ok(addresses.join(","))
}
