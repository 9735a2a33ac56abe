//! Empties destination queues (see `NotificationQueue::with_destination_queues`). A queue's lease is held only while
//! the queue has a backlog, so that the processes that share a state directory can all send.

use std::time::Duration;

use futures::future::join_all;
use mqwarden_channels::{ChannelSettings, QueueName, render::Renderer};
use mqwarden_config::Config;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::{queue::NotificationQueue, sender};

const FAST_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// After this many polls, a queue that still has a backlog is polled at `SLOW_POLL_INTERVAL`.
const MAX_FAST_POLLS: u32 = 50;
const SLOW_POLL_INTERVAL: Duration = Duration::from_secs(2);
/// The maximum wait for another process to empty a queue, before its lease is requested again.
const LEASE_RETRY_INTERVAL: Duration = Duration::from_millis(300);

/// Sends the pending notifications for the channels of `config`, including those of other processes, until none is
/// left or `stop` is cancelled.
pub async fn drain_all_queues(queue: &NotificationQueue, config: &Config, stop: &CancellationToken) {
    let renderer = &build_renderer(config);
    let senders = config.list_queues().into_iter().map(|(_, settings)| async move {
        drain_queue(queue, &QueueName::from_destination(&settings), &settings, renderer, stop).await;
    });
    join_all(senders).await;
}

/// Sends notifications as they are stored, until `stop` is cancelled. An unavailable channel delays no other.
pub async fn drain_continuously(queue: &NotificationQueue, config: &Config, stop: &CancellationToken) {
    let renderer = &build_renderer(config);
    let senders = config.list_queues().into_iter().map(|(_, settings)| async move {
        let name = QueueName::from_destination(&settings);
        let mut commits = queue.subscribe_to_commits();
        while !stop.is_cancelled() {
            drain_queue(queue, &name, &settings, renderer, stop).await;
            // The timeout picks up notifications that another process has stored and left unsent.
            stop.run_until_cancelled(timeout(SLOW_POLL_INTERVAL, commits.changed())).await;
        }
    });
    join_all(senders).await;
    // `join_all` returns immediately if `config` has no channels.
    stop.cancelled().await;
}

fn build_renderer(config: &Config) -> Renderer {
    // This process may not serve a console, so links require an explicit `public_url`.
    Renderer { include_links: config.public_url.is_some(), ..config.build_style() }
}

/// Sends the pending notifications of the queue `name`, until none is left or `stop` is cancelled.
#[tracing::instrument(name = "notifications", skip_all, fields(channel = %name))]
pub(crate) async fn drain_queue(
    queue: &NotificationQueue,
    name: &QueueName,
    settings: &ChannelSettings,
    renderer: &Renderer,
    stop: &CancellationToken,
) {
    while !stop.is_cancelled() {
        if is_queue_empty(queue, name).await {
            return;
        }
        let shutdown = stop.run_until_cancelled(wait_until_empty(queue, name));
        match sender::deliver_with_lease(queue, name, settings, renderer.clone(), shutdown).await {
            Ok(true) => {}
            Ok(false) => {
                stop.run_until_cancelled(timeout(LEASE_RETRY_INTERVAL, wait_until_empty(queue, name))).await;
            }
            Err(error) => {
                tracing::warn!(error = format!("{error:#}"), "creating the channel failed");
                return;
            }
        }
    }
}

async fn is_queue_empty(queue: &NotificationQueue, name: &QueueName) -> bool {
    queue.count_pending(Some(name)).await.is_ok_and(|count| count == 0)
}

async fn wait_until_empty(queue: &NotificationQueue, name: &QueueName) {
    for poll_count in 0.. {
        if is_queue_empty(queue, name).await {
            return;
        }
        sleep(if poll_count < MAX_FAST_POLLS { FAST_POLL_INTERVAL } else { SLOW_POLL_INTERVAL }).await;
    }
}
