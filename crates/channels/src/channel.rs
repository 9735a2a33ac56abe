//! Sends notifications through one channel, over HTTP or SMTP.

use anyhow::Result;
use mqwarden_core::delivery::DeliveryResult;

use crate::{
    digest, email,
    http::HttpNotifier,
    outbound::{OutboundNotification, SendResult},
    rate_limit::SlidingWindowLimiter,
    render::{RenderedMessage, Renderer},
    settings::ChannelSettings,
};

pub enum Channel {
    Http(HttpNotifier),
    Email(Box<email::Mailer>),
}

impl Channel {
    pub fn new(settings: &ChannelSettings) -> Result<Self> {
        Ok(match settings {
            ChannelSettings::DingTalk(settings) => Self::Http(HttpNotifier::new(settings.clone())?),
            ChannelSettings::Feishu(settings) => Self::Http(HttpNotifier::new(settings.clone())?),
            ChannelSettings::WeCom(settings) => Self::Http(HttpNotifier::new(settings.clone())?),
            ChannelSettings::Slack(settings) => Self::Http(HttpNotifier::new(settings.clone())?),
            ChannelSettings::Teams(settings) => Self::Http(HttpNotifier::new(settings.clone())?),
            ChannelSettings::PagerDuty(settings) => Self::Http(HttpNotifier::new(settings.clone())?),
            ChannelSettings::Webhook(settings) => Self::Http(HttpNotifier::new(settings.clone())?),
            ChannelSettings::Alertmanager(settings) => Self::Http(HttpNotifier::new(settings.clone())?),
            ChannelSettings::Email(smtp) => Self::Email(email::Mailer::new(smtp.clone())?.into()),
        })
    }

    /// Returns the interval at which open incidents must be reposted, for a service that expires them.
    pub fn get_repost_interval(&self) -> Option<std::time::Duration> {
        if let Self::Http(notifier) = self { notifier.get_repost_interval() } else { None }
    }

    /// Returns the service's rate limiter, which all senders with the same token share.
    pub fn get_rate_limiter(&self) -> Option<SlidingWindowLimiter> {
        match self {
            Self::Http(notifier) => notifier.get_rate_limiter(),
            Self::Email(_) => None,
        }
    }

    /// Sends one message that covers the first notification of `batch` and as many others as fit. Returns their
    /// indexes in `batch`. `force_digest` selects a digest even for two or three notifications.
    pub async fn send_notifications(
        &mut self,
        batch: &[&OutboundNotification],
        renderer: &Renderer,
        force_digest: bool,
    ) -> (Vec<usize>, SendResult) {
        let batch_size = match self {
            Self::Http(notifier) => batch.len().min(notifier.max_batch_size()),
            Self::Email(_) => batch.len(),
        };
        let (indexes, result) = self.send_batch(&batch[..batch_size], renderer, force_digest).await;
        if let Self::Http(notifier) = self
            && indexes.len() == batch.len()
            && matches!(result.outcome, DeliveryResult::Delivered | DeliveryResult::Rejected(_))
        {
            notifier.reset_batch_size();
        }
        (indexes, result)
    }

    async fn send_batch(
        &mut self,
        batch: &[&OutboundNotification],
        renderer: &Renderer,
        force_digest: bool,
    ) -> (Vec<usize>, SendResult) {
        if let Self::Http(notifier) = self
            && let Some((count, result)) = notifier.post_records(batch, renderer).await
        {
            return (Vec::from_iter(0..count), result);
        }
        let mut indexes: Vec<_> = (0..batch.len()).filter(|index| batch[*index].address == batch[0].address).collect();
        let notifications: Vec<_> = indexes.iter().map(|index| &batch[*index].notification).collect();
        let (message, count) =
            digest::compose_message(&notifications, renderer, force_digest, &|message| match &*self {
                Self::Http(notifier) => notifier.is_within_size_limit(message),
                Self::Email(_) => email::is_within_size_limit(message),
            });
        indexes.truncate(count);
        let id = format!("{}.{count}", batch[0].id);
        (indexes, self.dispatch_message(&message, &batch[0].address, &id, count).await)
    }

    /// Sends the test `message`, and resolves it on a service where it would otherwise stay open.
    pub async fn send_message(&mut self, message: &RenderedMessage, address: &str, id: &str) -> SendResult {
        let result = self.dispatch_message(message, address, id, 1).await;
        match self {
            Self::Http(notifier) if matches!(result.outcome, DeliveryResult::Delivered) => {
                notifier.post_test_cleanup(id).await.unwrap_or(result)
            }
            _ => result,
        }
    }

    async fn dispatch_message(
        &mut self,
        message: &RenderedMessage,
        address: &str,
        id: &str,
        batch_size: usize,
    ) -> SendResult {
        match self {
            Self::Http(notifier) => notifier.post_message(message, id, batch_size).await,
            Self::Email(mailer) => mailer.send(message, address, id).await,
        }
    }
}
