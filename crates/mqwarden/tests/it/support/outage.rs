//! Incidents that need no broker: the outage of an unreachable cluster, and the failed run of a job.

use super::*;

/// Returns the section of a cluster on a closed loopback port. Its outage notifies the top-level `notify`, or else the
/// recipients of all rules.
pub fn format_unreachable_cluster(name: &str) -> String {
    let port = find_free_port();
    format!("[clusters.{name}]\nkind = \"kafka\"\naddress = \"127.0.0.1:{port}\"\nscan_every = \"200ms\"\n")
}

/// Returns the report of a failed run of `job`, whose job file names the robot of `MockDingTalk` with `secret`.
pub fn build_failed_run_report(job: &str, secret: &str) -> Value {
    let now = jiff::Timestamp::now();
    let run = json!({
        "id": make_unique_name("run"), "job": job, "title": format!("{KEYWORD} {job}"), "outcome": "failed",
        "started_at": now, "seen_at": now, "ended_at": now,
    });
    json!({"run": run, "robot": {"accessToken": TOKEN, "secret": secret}})
}

impl InstanceFixture {
    /// Starts a server that sends to `chat` what job files address to DingTalk.
    pub fn start_with_robot_service(&mut self, chat: &MockDingTalk) {
        let mut command = self.build_command(&["serve"]);
        command.env("MQWARDEN_DINGTALK_BASE_URL", format!("http://127.0.0.1:{}", chat.port));
        self.start_with(command);
    }
}
