//! Detects that a queue's only consumers are on a node that has failed.
//!
//! A quorum queue requeues the messages of such a consumer, but counts it until its node returns. An instance that
//! waits for a consumer count of zero would therefore wait for as long as the node is down.

use std::time::Duration;

use anyhow::Result;
use serde_json::Value;
use tokio::time::{Instant, timeout};

use super::api::Api;
use crate::Settings;

const POLL_INTERVAL: Duration = Duration::from_secs(5);
/// The polls span two default statistics intervals, within which a new consumer appears in the management API.
const REQUIRED_POLL_COUNT: u32 = 3;
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Standby {
    consumer_count: u32,
    /// Consecutive polls that showed a failed node and no live consumer, while `consumer_count` did not change.
    failed_poll_count: u32,
    polled_at: Option<Instant>,
}

impl Standby {
    /// Whether any of the `consumer_count` consumers that `queue.declare` reported may be alive.
    pub async fn has_live_consumer(
        &mut self,
        consumer_count: u32,
        settings: &Settings,
        vhost: &str,
        queue: &str,
    ) -> bool {
        if consumer_count != self.consumer_count {
            *self = Self { consumer_count, ..Self::default() };
        }
        if consumer_count == 0 {
            return false;
        }
        if self.polled_at.is_none_or(|polled_at| polled_at.elapsed() >= POLL_INTERVAL) {
            let lookup = timeout(LOOKUP_TIMEOUT, are_consumers_on_failed_nodes(settings, vhost, queue)).await;
            self.failed_poll_count = if matches!(lookup, Ok(Ok(true))) { self.failed_poll_count + 1 } else { 0 };
            self.polled_at = Some(Instant::now());
        }
        self.failed_poll_count < REQUIRED_POLL_COUNT
    }
}

async fn are_consumers_on_failed_nodes(settings: &Settings, vhost: &str, queue: &str) -> Result<bool> {
    let api = Api::from_settings(settings)?;
    let queue = api.get::<Value>(&["queues", vhost, queue], "consumer_details").await?;
    let is_suspected = |consumer: &Value| consumer["activity_status"] == "suspected_down";
    if !queue["consumer_details"].as_array().is_some_and(|consumers| consumers.iter().all(is_suspected)) {
        return Ok(false);
    }
    let nodes = api.get::<Vec<Value>>(&["nodes"], "running").await?;
    Ok(nodes.iter().any(|node| node["running"] == false))
}
