//! The released state directory of `supervise` and `job`.

use std::{fs, path::Path};

use mqwarden_lab::Endpoint;

use super::{
    agents::MockServer, comparison::assert_same_shape, compute_sha256, database::TestDatabase, read_fixture,
    read_json_fixture,
};
use crate::support::*;

/// Copies `relative_path` of the released state directory to the same path under `state` in `site`.
fn copy_state_file(instance: &InstanceFixture, relative_path: &str) {
    let destination = instance.get_path("state").join(relative_path);
    fs::create_dir_all(destination.parent().unwrap()).unwrap();
    fs::write(destination, read_fixture(&format!("state/{relative_path}"))).unwrap();
}

fn read_json_file(path: &Path) -> Option<Value> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

#[test]
fn supervisor_resumes_its_restart_history() {
    let server = MockServer::start();
    copy_state_file(&server.instance, "processes/worker/memory.json");
    let mut command = server.build_agent_command("supervise");
    command.args(["--name", "worker", "--max-restarts", "9", "--scan-every", "500ms", "--heartbeat-pattern", "alive"]);
    let _supervisor = server.start_agent(command.args(["--", "/bin/sleep", "600"]));
    let receive_report = || server.receive_report("/api/v1/processes/reports", &json!({}));
    let report = wait_until(receive_report, |report| report["pid"].is_number());
    assert_eq!(report["status"]["restarts"], read_json_fixture("state/processes/worker/memory.json")["futile"]);

    // The file identifies a live process, so the fixture cannot be replayed. One type both reads and writes it.
    let identity_path = server.instance.get_path("state/processes/worker/child");
    let identity = wait_until(|| read_json_file(&identity_path), Option::is_some).unwrap();
    assert_same_shape("child", &read_json_fixture("state/processes/worker/child"), &identity);
}

#[test]
fn job_uploads_unsent_run() {
    let server = MockServer::start();
    copy_state_file(&server.instance, "jobs/backup/released.unsent");
    let _job = server.start_agent(server.build_agent_command("job").args(["--name", "backup", "--", "/bin/true"]));
    let released_run = read_json_fixture("state/jobs/backup/released.unsent");
    let receive_report = || server.receive_report("/api/v1/job-reports", &json!({"job": "backup"}));
    let report = wait_until(receive_report, |report| report["run"]["id"] == released_run["id"]);
    assert_matches_json(&report["run"], released_run);
}

/// Loads the released SQLite file, whose pending notification is in `queue`, and runs jobs until `is_delivered`.
fn run_jobs_until_delivered(instance: &InstanceFixture, queue: &str, is_delivered: impl Fn() -> bool) -> TestDatabase {
    fs::create_dir(instance.get_path("state")).unwrap();
    let database = TestDatabase::Sqlite { path: instance.get_path("state/mqwarden.db") };
    database.load_fixture("state");
    database.execute(&format!("UPDATE mqwarden_notices SET queue = '{queue}'"));
    let run_job = || instance.run_cli(&["job", "--name", "other", "--state-dir", "state", "--", "/bin/true"]);
    wait_until(run_job, |_| is_delivered());
    database
}

/// A queue's name holds the hash of its URL, whose port differs in each test run.
#[test]
fn job_sends_pending_webhook_notification() {
    let webhook = Endpoint::start(|_| 200).unwrap();
    let instance = InstanceFixture::new(&format!(
        "notify = \"ops\"\n[channels.ops]\nkind = \"webhook\"\nurl = \"{}\"\n",
        webhook.url
    ));
    let queue = format!("webhook:{}", &compute_sha256(&webhook.url)[..16]);
    run_jobs_until_delivered(&instance, &queue, || {
        webhook.get_accepted_requests().iter().any(|request| request.body.contains("backup"))
    });
}

#[test]
fn job_sends_pending_chat_notification_under_released_rate_limit_name() {
    let chat = MockDingTalk::start();
    let instance = InstanceFixture::new(&format!("notify = \"ops\"\n{}", chat.format_section("ops")));
    let url_digest = compute_sha256(&format!("http://127.0.0.1:{}/robot/send?access_token={TOKEN}", chat.port));
    let queue = format!("dingtalk:{}", &url_digest[..16]);
    let database = run_jobs_until_delivered(&instance, &queue, || !chat.find_messages("backup").is_empty());
    let permits = database.execute(&format!("SELECT sends FROM mqwarden_budgets WHERE name = '{}'", &url_digest[..32]));
    assert!(!serde_json::from_str::<Vec<i64>>(&permits).unwrap().is_empty());
}
