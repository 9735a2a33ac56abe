//! Runs the delivery loop of one notification queue under its lease.

use std::{sync::Arc, time::Duration};

use mqwarden_channels::{Channel, ChannelSettings, QueueName, render::Renderer};
use mqwarden_config::Config;
use mqwarden_core::delivery::{Backoff, DeliveryPolicy};
use mqwarden_runtime::{delivery::run_delivery, error_log::DeduplicatedErrorLog, lease};
use mqwarden_store::LeaseName;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::{destination::ChannelDestination, queue::NotificationQueue, source::QueueSource};

/// A temporarily rejected address is retried for about three days, as mail servers do.
const DELIVERY_POLICY: DeliveryPolicy = DeliveryPolicy {
    max_attempts: 900,
    retry_backoff: Backoff { initial_delay: Duration::from_secs(5), max_delay: Duration::from_secs(300) },
    outage_backoff: Backoff { initial_delay: Duration::from_secs(1), max_delay: Duration::from_secs(30) },
    offloads_failures: false,
};

/// Sends the notifications of the queue `name` until `stop` is cancelled or the config no longer has that queue.
#[tracing::instrument(name = "notifications", skip_all, fields(channel = %name))]
pub async fn run_queue(
    queue: NotificationQueue,
    mut configs: watch::Receiver<Arc<Config>>,
    name: QueueName,
    stop: CancellationToken,
) {
    let error_log = DeduplicatedErrorLog::default();
    while !stop.is_cancelled() {
        let config = configs.borrow_and_update().clone();
        let Some((_, settings)) = config.list_queues().into_iter().find(|(other, _)| *other == name) else { return };
        let shutdown = stop.run_until_cancelled(wait_for_restart(&queue, &name, &config, &mut configs));
        let result = deliver_with_lease(&queue, &name, &settings, config.build_style(), shutdown).await;
        error_log.record_result("creating the channel", result.as_ref().err().map(|error| format!("{error:#}")));
        let was_leader = result.unwrap_or(false);
        if !was_leader {
            stop.run_until_cancelled(tokio::time::sleep(lease::STANDBY_INTERVAL)).await;
        }
    }
}

/// Returns after a reload that changes the settings of the queue `name` from those in `config`, or that finds a
/// backlog in it. The restart cancels the backoff, since the operator may have fixed the service.
async fn wait_for_restart(
    queue: &NotificationQueue,
    name: &QueueName,
    config: &Config,
    configs: &mut watch::Receiver<Arc<Config>>,
) {
    let fingerprint = config.get_queue_fingerprint(name);
    loop {
        if configs.changed().await.is_err() {
            return;
        }
        let has_changed = configs.borrow().get_queue_fingerprint(name) != fingerprint;
        if has_changed || queue.count_pending(Some(name)).await.is_ok_and(|count| count > 0) {
            return;
        }
    }
}

/// Sends the notifications of the queue `name` until `shutdown` completes. Returns `Ok(false)` if the queue's lease
/// could not be acquired.
pub(crate) async fn deliver_with_lease(
    queue: &NotificationQueue,
    name: &QueueName,
    settings: &ChannelSettings,
    renderer: Renderer,
    shutdown: impl Future,
) -> anyhow::Result<bool> {
    let channel = Channel::new(settings)?;
    let deliver = move |lease| async move {
        let source = QueueSource::new(queue, name, lease);
        let destination = ChannelDestination::new(&queue.store, name, channel, renderer);
        tokio::select! {
            _ = run_delivery(&source, &destination, DELIVERY_POLICY, shutdown) => {}
            () = destination.run_repost_loop() => {}
        }
    };
    let lease_name = LeaseName::Notifications { queue: name.as_str() }.to_string();
    Ok(lease::run_with_lease(&queue.store, &lease_name, deliver).await.unwrap_or(false))
}
