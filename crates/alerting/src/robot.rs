//! The DingTalk robots that job files define.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use mqwarden_channels::{ChannelSettings, Endpoint, QueueName, dingtalk, render::Renderer};
use mqwarden_config::parse::parse_http_url;
use mqwarden_core::job::RobotConfig;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::{drain::drain_queue, queue::NotificationQueue};

const BASE_URL_VARIABLE: &str = "MQWARDEN_DINGTALK_BASE_URL";
const DEFAULT_BASE_URL: &str = "https://oapi.dingtalk.com";
const MAX_AD_HOC_CHANNELS: usize = 100;
/// A server stops sending to an unreachable robot after this time, until a report names the robot again.
const AD_HOC_SEND_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

/// Returns the channel settings for a job file's `job.dingTalkReporter` block, or a message for the user.
pub fn build_robot_settings(robot: &RobotConfig) -> Result<ChannelSettings, String> {
    let token = robot.access_token.as_deref().map(str::trim).filter(|token| !token.is_empty());
    let token =
        token.ok_or("job.dingTalkReporter has no accessToken; copy it from the end of the robot's webhook URL")?;
    if token.contains('$') {
        return Err("job.dingTalkReporter.accessToken is a placeholder with no matching -Dname=value argument".into());
    }
    // Users also paste the entire webhook URL.
    let token = token.rsplit_once("access_token=").map_or(token, |(_, token)| token);

    let custom_base_url = std::env::var(BASE_URL_VARIABLE).ok().filter(|url| !url.trim().is_empty());
    let base_url = custom_base_url.as_deref().unwrap_or(DEFAULT_BASE_URL);
    let base_url = base_url.trim().trim_end_matches('/').trim_end_matches("/robot/send");
    let mut url =
        parse_http_url(&format!("{base_url}/robot/send")).map_err(|error| format!("{BASE_URL_VARIABLE}: {error}"))?;
    url.query_pairs_mut().append_pair("access_token", token);

    let secret = robot.secret.as_deref().map(str::trim).filter(|secret| !secret.is_empty()).map(Into::into);
    let endpoint = Endpoint { url: url.as_str().into(), secret, proxy: None };
    Ok(ChannelSettings::DingTalk(dingtalk::Settings { endpoint, keyword: None }))
}

/// The senders for robots that a server knows only from job reports. Their secrets are never stored.
#[derive(Clone, Default)]
pub struct AdHocChannels {
    active_queues: Arc<Mutex<BTreeSet<QueueName>>>,
}

impl AdHocChannels {
    pub fn has_capacity_for(&self, name: &QueueName) -> bool {
        let active_queues = self.active_queues.lock();
        active_queues.len() < MAX_AD_HOC_CHANNELS || active_queues.contains(name)
    }

    /// Spawns a task that drains the queue `name`, unless one is running.
    pub fn spawn_sender(
        &self,
        queue: NotificationQueue,
        renderer: Renderer,
        name: QueueName,
        settings: ChannelSettings,
    ) {
        if !self.active_queues.lock().insert(name.clone()) {
            return;
        }
        let channels = self.clone();
        tokio::spawn(async move {
            let stop = CancellationToken::new();
            let drain = drain_queue(&queue, &name, &settings, &renderer, &stop);
            let is_drained = tokio::time::timeout(AD_HOC_SEND_TIMEOUT, drain).await.is_ok();
            channels.active_queues.lock().remove(&name);
            // A report that arrived after the last poll, and before the removal, has not spawned a sender.
            if is_drained && queue.count_pending(Some(&name)).await.is_ok_and(|count| count > 0) {
                channels.spawn_sender(queue, renderer, name, settings);
            }
        });
    }
}
