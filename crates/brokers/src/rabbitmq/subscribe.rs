//! Starts the sessions of a subscription to one queue or to several.

use std::sync::Arc;

use anyhow::Result;

use super::{
    frames::ChannelClosed, queue_check, queue_claim::QueueClaim, queue_consumer::consume_queue,
    queue_set::consume_queues, session::Session, subscription_context::SubscriptionContext,
};

pub struct Member {
    context: Arc<SubscriptionContext>,
    /// Present if the subscription is one queue without a pattern. Each session then consumes that queue until it fails.
    single_claim: Option<QueueClaim>,
}

impl Member {
    pub(crate) fn new(context: SubscriptionContext) -> Result<Self> {
        let context = Arc::new(context);
        let single_claim = context.selector.as_single_name().map(|name| QueueClaim::new(context.clone(), name));
        Ok(Self { single_claim: single_claim.transpose()?, context })
    }

    /// Sets an upper bound for the prefetch count of each queue in later sessions.
    pub fn limit_prefetch(&mut self, max_count: u16) {
        self.context.prefetch.lock().set_max_count(max_count);
    }

    /// Declares and binds the named queues as configured. The session reports the error of one among several queues.
    pub async fn declare_queues(&mut self) -> Result<()> {
        if let Some(claim) = &mut self.single_claim {
            return claim.declare_queue().await;
        }
        if !self.context.declares_queues {
            return Ok(());
        }
        for name in &self.context.select_queues([]) {
            match QueueClaim::new(self.context.clone(), name)?.declare_queue().await {
                Err(error) if error.is::<ChannelClosed>() || self.context.is_isolated(name) => {}
                result => result?,
            }
        }
        Ok(())
    }

    /// Returns `None` while the only queue has another consumer. Several queues are each claimed during the session.
    pub async fn join(&mut self) -> Result<Option<Session>> {
        let context = self.context.clone();
        let prefetch_count = context.prefetch.lock().get_count();
        let Some(claim) = &mut self.single_claim else {
            context.route_pool.open_channel().await?;
            let consume = |inbox| consume_queues(context.clone(), inbox, prefetch_count);
            return Ok(Some(Session::start(self.context.clone(), prefetch_count, consume)));
        };
        let Some(consumer) = claim.start_consumer(prefetch_count).await? else { return Ok(None) };
        Ok(Some(Session::start(self.context.clone(), prefetch_count, |inbox| async move {
            let error = consume_queue(&context, &inbox, consumer, prefetch_count).await;
            inbox.record_failure(error);
        })))
    }

    pub async fn check_subscription(&self) -> Result<Vec<String>> {
        queue_check::check_subscription(&self.context).await
    }

    pub async fn check_loop(&self, exchange: &str, key: Option<&str>) -> Result<()> {
        queue_check::check_loop(&self.context, exchange, key).await
    }
}
