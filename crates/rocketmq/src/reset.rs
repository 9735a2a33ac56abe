//! The requests that reset a group's offsets while its consumers run.

use std::collections::HashMap;

use serde::Deserialize;

use crate::{Command, Connection, Result, admin::Queue, json, request_code};

/// The `timestamp` that selects the end of each queue.
const END_TIMESTAMP: i64 = -1;

/// Without `isForce`, a broker that resets through its clients moves no queue forward.
fn build_reset_request(group: &str, topic: &str, queue_id: i32, offset: i64) -> Command {
    Command::request(request_code::INVOKE_BROKER_TO_RESET_OFFSET)
        .with_field("group", group)
        .with_field("topic", topic)
        .with_field("queueId", queue_id)
        .with_field("offset", offset)
        .with_field("timestamp", END_TIMESTAMP)
        .with_field("isForce", false)
}

impl Connection {
    /// Resets one queue on a broker with `useServerSideResetOffset`. The broker ignores the group's commits to that
    /// queue until the next pull, which it answers with `offset`.
    pub async fn reset_queue(&self, group: &str, topic: &str, queue_id: i32, offset: i64) -> Result<()> {
        self.call(build_reset_request(group, topic, queue_id, offset), self.timeout).await.map(drop)
    }

    /// On a broker without `useServerSideResetOffset`, makes the online clients of `group` resume each queue of `topic`
    /// from its commit. Returns those commits by queue id.
    ///
    /// Such a broker ignores `queue_id` and `offset`. They are sent because any other broker would move every queue to
    /// its end without them.
    pub async fn reset_clients_to_commits(
        &self,
        group: &str,
        topic: &str,
        queue_id: i32,
        offset: i64,
    ) -> Result<HashMap<i32, i64>> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Reset {
            offset_table: HashMap<Queue, i64>,
        }
        let response = self.call(build_reset_request(group, topic, queue_id, offset), self.timeout).await?;
        let offsets = json::parse::<Reset>(&response.body)?.offset_table;
        Ok(offsets.into_iter().map(|(queue, offset)| (queue.id, offset)).collect())
    }
}
