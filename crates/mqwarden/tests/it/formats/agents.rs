//! The protocol between a server and its agents: `supervise`, `job` and the DataX hook. Either side may be the
//! released one. The round trips of the message types are in `json.rs`.

use std::{fs, process::Command};

use mqwarden_lab::process::Process;
use tiny_http::{Response, Server};

use super::{
    comparison::assert_same_shape, compute_sha256, database::TestDatabase, read_first_sample, read_fixture,
    read_json_fixture,
};
use crate::support::*;

/// A mock of a released server, which receives one request at a time.
pub struct MockServer {
    server: Server,
    pub instance: InstanceFixture,
}

impl MockServer {
    pub fn start() -> Self {
        Self { server: Server::http(("127.0.0.1", find_free_port())).unwrap(), instance: InstanceFixture::new("") }
    }

    /// Returns an agent's `subcommand` that reports to this server, with the state directory `state`.
    pub fn build_agent_command(&self, subcommand: &str) -> Command {
        let url = format!("http://{}", self.server.server_addr());
        let mut command = self.instance.build_command(&[subcommand, "--server", &url, "--state-dir", "state"]);
        command.env("MQWARDEN_TOKEN", "fixture-token");
        command
    }

    pub fn start_agent(&self, command: &mut Command) -> Process {
        Process::start(command, &self.instance.get_path("log")).unwrap()
    }

    /// Waits for an authenticated POST to `expected_path`, sends `response`, and returns the request's body.
    #[track_caller]
    pub fn receive_report(&self, expected_path: &str, response: &Value) -> Value {
        let mut request = self.server.recv_timeout(WAIT_TIMEOUT).unwrap().expect("the agent sent no request");
        assert_eq!(format!("{} {}", request.method(), request.url()), format!("POST {expected_path}"));
        let authorization = request.headers().iter().find(|header| header.field.equiv("authorization"));
        assert_eq!(authorization.map(|header| header.value.as_str()), Some("Bearer fixture-token"));
        let body = serde_json::from_reader(request.as_reader()).unwrap();
        request.respond(Response::from_string(response.to_string())).ok();
        body
    }
}

#[test]
fn server_accepts_reports_of_released_agents() {
    let instance = InstanceFixture::start_new(&format!("{ADMIN_CONFIG}store = \"sqlite://server.db\"\n"));
    for exchange in read_json_fixture("agents/exchanges.json").as_array().unwrap() {
        let method = exchange["method"].as_str().unwrap();
        let path = exchange["path"].as_str().unwrap();
        assert_matches_json(
            &instance.call_admin_api(method, path, exchange["request"].clone()),
            exchange["response"].clone(),
        );
    }
    // Instances of both releases must count a group's restart permits in the same row.
    let rate_limit_name = format!("turn:{}", &compute_sha256("billing")[..32]);
    let database = TestDatabase::Sqlite { path: instance.get_path("server.db") };
    let permits = database.execute(&format!("SELECT sends FROM mqwarden_budgets WHERE name = '{rate_limit_name}'"));
    assert_eq!(serde_json::from_str::<Vec<i64>>(&permits).unwrap().len(), 1);
    // A later report of the same run must replace the row that a released server wrote.
    let run_key = database.execute("SELECT id FROM mqwarden_runs WHERE job = 'backup'");
    assert_eq!(run_key, "f03fafdb3bd13637:20270107T230054499Z-cd49731f");
}

#[test]
fn supervisor_reports_to_released_server_and_applies_its_reply() {
    let server = MockServer::start();
    let mut command = server.build_agent_command("supervise");
    command.args(["--name", "worker", "--scan-every", "500ms", "--heartbeat-pattern", "alive"]);
    let _supervisor = server.start_agent(command.args(["--", "/bin/sleep", "600"]));
    let idle_reply = json!({"paused": false, "silenced": false, "restart_by": null, "turn": false});
    let receive_report = |reply: &Value| server.receive_report("/api/v1/processes/reports", reply);

    let report = wait_until(|| receive_report(&idle_reply), |report| report["pid"].is_number());
    assert_same_shape("process", &read_json_fixture("agents/supervise.json"), &report);
    receive_report(&json!({"paused": false, "silenced": false, "restart_by": "operator", "turn": false}));
    wait_until(
        || receive_report(&idle_reply),
        |next_report| next_report["pid"].is_number() && next_report["pid"] != report["pid"],
    );
}

#[test]
fn job_reports_to_released_server() {
    let server = MockServer::start();
    let _job = server.start_agent(server.build_agent_command("job").args(["--name", "backup", "--", "/bin/false"]));
    let receive_report = || server.receive_report("/api/v1/job-reports", &json!({"job": "backup"}));
    let report = wait_until(receive_report, |report| report["run"]["outcome"] == "failed");
    assert_same_shape("report", &read_json_fixture("agents/job.json"), &report);
    assert_eq!(report["run"]["exit"], json!({"status": 1}));
}

#[test]
fn input_of_released_datax_hook_is_forwarded() {
    let server = MockServer::start();
    let input_path = server.instance.get_path("input.json");
    fs::write(&input_path, read_fixture("agents/datax-hook-input.json")).unwrap();
    let mut command = server.build_agent_command("datax-hook");
    command.stdin(fs::File::open(input_path).unwrap());
    let _hook = Process::start_piped(&mut command, &server.instance.get_path("log")).unwrap();
    let report = server.receive_report("/api/v1/job-reports", &json!({"job": "orders-sync"}));
    assert_matches_json(&report, read_json_fixture("agents/datax-hook-report.json"));
}

/// Runs in-process, because an agent or a server would send a request to the robot in the input.
#[test]
fn robot_in_input_of_released_datax_hook_is_read() {
    let robot = read_first_sample("job_report")["robot"].take();
    let input = json!({"robot": robot});
    let report: mqwarden_api::hook::HookReport = serde_json::from_value(input).unwrap();
    assert_matches_json(&json!(report.robot), robot);
}
