//! The consuming API. Instances share a subscription through the broker's group mechanism, so each key is consumed by
//! one instance at a time.
//!
//! A session lasts until its assignment changes. A message is acknowledged or committed only after `Session::ack` has
//! been called for it, and a commit never passes an unacknowledged message.

use anyhow::{Result, bail};

pub use crate::consumer::{
    Checkpoint, FetchResult, MessagePredicate, Receipt, StartOffset, Subscription, TopicErrors, TopicSelector,
};
use crate::{
    Broker, Settings,
    consumer::offsets,
    kafka,
    rabbitmq::{self, subscription_context::SubscriptionContext},
    rocketmq,
};

pub enum Subscriber {
    Kafka(Box<kafka::subscribe::Member>),
    RocketMq(Box<rocketmq::subscribe::Member>),
    RabbitMq(Box<rabbitmq::subscribe::Member>),
}

pub enum Session {
    Offsets(Box<offsets::Session>),
    Queue(Box<rabbitmq::session::Session>),
}

impl Subscriber {
    /// Opens no connection. `client_id` must be unique among instances, and should be stable across restarts.
    /// A RocketMQ broker filters out most messages that have none of `tags`.
    pub fn new(settings: &Settings, subscription: &Subscription, client_id: &str, tags: &[String]) -> Result<Self> {
        Ok(match (&settings.broker, subscription.clone()) {
            (Broker::Kafka { .. }, Subscription::Topic { topics, group, start }) => {
                Self::Kafka(kafka::subscribe::Member::new(settings, topics, group, start)?.into())
            }
            (Broker::RocketMq { .. }, Subscription::Topic { topics, group, start }) => {
                let member = rocketmq::subscribe::Member::new(settings, topics, group, start, client_id, tags)?;
                Self::RocketMq(member.into())
            }
            (Broker::RabbitMq { .. }, Subscription::Queue { queues, declare, bindings }) => {
                let context = SubscriptionContext::new(settings, queues, declare, bindings)?;
                Self::RabbitMq(rabbitmq::subscribe::Member::new(context)?.into())
            }
            _ => {
                bail!("a RabbitMQ subscription requires a queue, and a Kafka or RocketMQ subscription requires a topic")
            }
        })
    }

    /// Fails unless the topic or queue exists or will be declared. Changes nothing, and returns warnings.
    pub async fn check_subscription(&mut self) -> Result<Vec<String>> {
        match self {
            Self::Kafka(member) => member.check_topics().await,
            Self::RocketMq(member) => member.check_topics().await,
            Self::RabbitMq(member) => member.check_subscription().await,
        }
    }

    /// Fails if the subscription would receive what is sent to `exchange` with `key` on its cluster. Only RabbitMQ's
    /// bindings can form a loop that the config does not show.
    pub async fn check_loop(&mut self, exchange: &str, key: Option<&str>) -> Result<()> {
        match self {
            Self::Kafka(_) | Self::RocketMq(_) => Ok(()),
            Self::RabbitMq(member) => member.check_loop(exchange, key).await,
        }
    }

    /// Commits a new group's start offsets or declares the queue, so that no later message is missed.
    ///
    /// Returns a checkpoint for the caller to store and pass as `previous` after a restart. A broker
    /// deletes a topic's commits with it, so only the checkpoint distinguishes a re-created topic from a new group.
    pub async fn prepare_with_checkpoint(&mut self, previous: Option<&str>) -> Result<Option<String>> {
        match self {
            Self::Kafka(member) => member.prepare_with_checkpoint(previous).await.map(Some),
            Self::RocketMq(member) => member.prepare_with_checkpoint(previous).await.map(Some),
            Self::RabbitMq(member) => member.declare_queues().await.map(|()| None),
        }
    }

    /// Keeps the commits of a group without members from expiring. Reads no message, and moves no commit.
    pub async fn renew_commits(&mut self) -> Result<()> {
        match self {
            Self::Kafka(member) => member.renew_commits().await,
            Self::RocketMq(_) | Self::RabbitMq(_) => Ok(()),
        }
    }

    /// Starts a session. Returns `None` while another instance is the active consumer; the caller retries later.
    pub async fn join(&mut self) -> Result<Option<Session>> {
        Ok(match self {
            Self::Kafka(member) => Some(Session::Offsets(member.join().await?.into())),
            Self::RocketMq(member) => Some(Session::Offsets(member.join().await?.into())),
            Self::RabbitMq(member) => member.join().await?.map(|session| Session::Queue(session.into())),
        })
    }

    /// Sends the heartbeats and commits of `session`. Returns `Ok` when its assignment changes, and an error if it is
    /// lost.
    pub async fn keep_alive(&mut self, session: &Session) -> Result<()> {
        match (self, session) {
            (Self::Kafka(member), Session::Offsets(_)) => member.keep_alive().await,
            (Self::RocketMq(member), Session::Offsets(session)) => member.keep_alive(session).await,
            (_, Session::Queue(session)) => session.keep_alive().await,
            _ => unreachable!("the session belongs to another subscriber"),
        }
    }

    /// Commits the acknowledged offsets and releases the assignment. With `is_leaving`, also leaves the group.
    /// Errors are ignored, because the broker expires the locks and the membership.
    pub async fn end_session(&mut self, session: Session, is_leaving: bool) {
        match (self, session) {
            (Self::Kafka(member), Session::Offsets(session)) => member.end_session(*session, is_leaving).await,
            (Self::RocketMq(member), Session::Offsets(session)) => member.end_session(*session).await,
            (_, Session::Queue(session)) => session.close().await,
            _ => unreachable!("the session belongs to another subscriber"),
        }
    }
}

impl Session {
    /// Waits for messages.
    pub async fn fetch(&self, filter: MessagePredicate<'_>) -> Result<FetchResult> {
        match self {
            Self::Offsets(session) => session.fetch(filter).await,
            Self::Queue(session) => session.fetch(filter).await,
        }
    }

    /// Returns the errors that block a part of the session's topics or queues. `fetch` returns when they change.
    pub fn describe_errors(&self) -> Option<String> {
        match self {
            Self::Offsets(session) => session.describe_errors(),
            Self::Queue(session) => session.describe_errors(),
        }
    }

    pub async fn ack(&self, receipts: Vec<Receipt>) {
        match self {
            Self::Offsets(session) => session.ack(receipts),
            Self::Queue(session) => session.ack(receipts),
        }
    }

    /// Waits until the broker has received all acknowledgements. After a failure it never returns, so the caller must
    /// cancel it when `keep_alive` returns.
    pub async fn flush(&self) {
        match self {
            Self::Offsets(session) => session.commit_barrier.wait_for_commit().await,
            Self::Queue(session) => session.flush_acknowledgements().await,
        }
    }

    /// Returns whether a redelivery counts toward the broker's delivery limit.
    pub fn counts_redeliveries(&self) -> bool {
        matches!(self, Self::Queue(_))
    }
}
