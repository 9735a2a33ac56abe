//! The broker operations that a redrive needs besides reading a log and publishing.

pub use crate::{
    rabbitmq::{
        queue_reader::{QueueAcknowledger, QueueDelivery, QueueReader, RequeueEffect},
        vhost_queues::VhostQueues,
    },
    rocketmq::{names::RETRY_PREFIX, retry_topic::find_retry_topic_error},
};
