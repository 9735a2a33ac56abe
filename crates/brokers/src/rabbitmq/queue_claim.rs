//! Declares a queue, and becomes its only active consumer.

use std::sync::Arc;

use amq_protocol::{
    protocol::{AMQPClass, basic, queue},
    types::{AMQPValue, FieldTable, ShortString},
};
use anyhow::{Context, Result, bail};

use super::{
    channel::{Channel, build_qos},
    frames::ChannelClosed,
    limits::ConsumerLimits,
    standby::Standby,
    subscription_context::SubscriptionContext,
};

const ACCESS_REFUSED: u16 = 403;
/// The prefetch count on a shared connection, which has no read budget. Two lets single messages pass without filling
/// the window.
const SHARED_PREFETCH_COUNT: u16 = 2;

pub struct QueueClaim {
    context: Arc<SubscriptionContext>,
    queue: ShortString,
    /// The channel that is reused while this instance is on standby.
    channel: Option<Channel>,
    standby: Standby,
}

/// A consumer that the broker has registered.
pub struct ActiveConsumer {
    pub channel: Channel,
    pub consumer_tag: ShortString,
    pub options: ConsumerOptions,
}

#[derive(Clone)]
pub struct ConsumerOptions {
    pub queue: ShortString,
    pub limits: ConsumerLimits,
    pub prefetch_count: u16,
    pub is_exclusive: bool,
    /// The channel is on a connection that other routes use too.
    pub is_shared: bool,
}

impl ActiveConsumer {
    /// `channel` must have the prefetch count of `options`.
    pub async fn start(mut channel: Channel, options: ConsumerOptions) -> Result<Self> {
        let consume =
            basic::Consume { queue: options.queue.clone(), exclusive: options.is_exclusive, ..Default::default() };
        let response = channel.call(AMQPClass::Basic(basic::AMQPMethod::Consume(consume))).await?;
        let AMQPClass::Basic(basic::AMQPMethod::ConsumeOk(response)) = response else {
            bail!("expected basic.consume-ok for queue {}, received another method", options.queue)
        };
        Ok(Self { channel, consumer_tag: response.consumer_tag, options })
    }
}

fn build_quorum_arguments() -> FieldTable {
    let mut arguments = FieldTable::default();
    arguments.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
    arguments.insert("x-single-active-consumer".into(), AMQPValue::Boolean(true));
    // The default limit of RabbitMQ 4 would drop a message after 20 restarts. Older versions have no value for
    // "unlimited".
    arguments.insert("x-delivery-limit".into(), AMQPValue::LongInt(i32::MAX));
    arguments
}

impl QueueClaim {
    pub fn new(context: Arc<SubscriptionContext>, name: &str) -> Result<Self> {
        let queue = ShortString::try_new(name.to_owned()).context("the queue name exceeds the maximum of 255 bytes")?;
        Ok(Self { context, queue, channel: None, standby: Standby::default() })
    }

    /// Declares and binds the queue as configured.
    pub async fn declare_queue(&mut self) -> Result<()> {
        let channel = self.take_channel(true).await?;
        let result = self.send_declarations(channel).await;
        self.channel = Some(self.isolate_on_failure(result)?.0);
        Ok(())
    }

    /// Starts consuming, or returns `None` while the queue has another consumer. The broker enforces exclusivity for a
    /// single-active-consumer queue and for a classic queue. For other quorum queues, only the consumer count does.
    pub async fn start_consumer(&mut self, prefetch_count: u16) -> Result<Option<ActiveConsumer>> {
        let Some(ready_count) = self.count_ready_if_unclaimed(true).await? else { return Ok(None) };
        let name = self.queue.as_str();
        let limits = self.context.fetch_limits(name).await;
        let can_share = self.context.has_shared_pool() && !self.context.is_isolated(name);
        let is_shared = can_share && limits.survives_cancellation && ready_count == 0;
        if can_share && !is_shared {
            self.channel = None;
        }
        let prefetch_count = if is_shared { prefetch_count.min(SHARED_PREFETCH_COUNT) } else { prefetch_count };
        for is_exclusive in [true, false] {
            // Checked again, since another instance may have started to consume during the request above.
            if self.count_ready_if_unclaimed(is_shared).await?.is_none() {
                self.channel = None;
                return Ok(None);
            }
            let mut channel = self.take_channel(is_shared).await?;
            let options =
                ConsumerOptions { queue: self.queue.clone(), limits, prefetch_count, is_exclusive, is_shared };
            let start = async move {
                channel.call(build_qos(prefetch_count)).await?;
                ActiveConsumer::start(channel, options).await
            };
            let result = start.await;
            let closed = result.as_ref().err().and_then(|error| error.downcast_ref::<ChannelClosed>());
            if is_exclusive && closed.is_some_and(|closed| closed.code == ACCESS_REFUSED) {
                continue;
            }
            self.standby = Standby::default();
            let consumer = self.isolate_on_failure(result)?;
            self.context.isolated_queues.lock().remove(self.queue.as_str());
            return Ok(Some(consumer));
        }
        unreachable!("the non-exclusive attempt always returns")
    }

    async fn take_channel(&mut self, prefers_shared_pool: bool) -> Result<Channel> {
        match self.channel.take().filter(|channel| !channel.is_closed()) {
            Some(channel) => Ok(channel),
            None => self.context.open_channel(self.queue.as_str(), prefers_shared_pool).await,
        }
    }

    fn isolate_on_failure<T>(&self, result: Result<T>) -> Result<T> {
        if result.as_ref().is_err_and(|error| !error.is::<ChannelClosed>()) {
            self.context.isolated_queues.lock().insert(self.queue.as_str().to_owned());
        }
        result
    }

    /// Declares the queue, and returns the number of its ready messages unless it has a live consumer.
    async fn count_ready_if_unclaimed(&mut self, prefers_shared_pool: bool) -> Result<Option<u32>> {
        let channel = self.take_channel(prefers_shared_pool).await?;
        let result = self.send_declarations(channel).await;
        let (channel, counts) = self.isolate_on_failure(result)?;
        self.channel = Some(channel);
        let context = &self.context;
        let has_consumer = self.standby.has_live_consumer(
            counts.consumer_count,
            &context.settings,
            context.vhost(),
            self.queue.as_str(),
        );
        Ok((!has_consumer.await).then_some(counts.message_count))
    }

    async fn send_declarations(&self, mut channel: Channel) -> Result<(Channel, queue::DeclareOk)> {
        let build_declare = |passive, arguments| {
            let declare =
                queue::Declare { queue: self.queue.clone(), passive, durable: true, arguments, ..Default::default() };
            AMQPClass::Queue(queue::AMQPMethod::Declare(declare))
        };
        let is_named = self.context.selector.has_name(self.queue.as_str());
        // Declare passively first, so that an existing queue is used with its current arguments.
        let response = match channel.call(build_declare(true, FieldTable::default())).await {
            Err(error) if is_named && error.is::<ChannelClosed>() => {
                if !self.context.declares_queues {
                    return Err(error.context("create the queue, or set declare = true"));
                }
                channel = channel.reopen().await?;
                channel.call(build_declare(false, build_quorum_arguments())).await?
            }
            response => response?,
        };
        for (exchange, routing_keys) in &self.context.bindings {
            for routing_key in routing_keys {
                let exchange = ShortString::truncated(exchange);
                let routing_key = ShortString::truncated(routing_key);
                let bind = queue::Bind { queue: self.queue.clone(), exchange, routing_key, ..Default::default() };
                channel.call(AMQPClass::Queue(queue::AMQPMethod::Bind(bind))).await?;
            }
        }
        let AMQPClass::Queue(queue::AMQPMethod::DeclareOk(counts)) = response else {
            bail!("expected queue.declare-ok for queue {}, received another method", self.queue)
        };
        Ok((channel, counts))
    }
}
