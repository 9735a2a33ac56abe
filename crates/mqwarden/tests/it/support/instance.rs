use std::{fs, path::PathBuf, process::Command};

use mqwarden_lab::process::Process;
use tempfile::TempDir;

use super::*;

pub const ADMIN_TOKEN: &str = "admin-token-of-the-tests";
pub const ADMIN_CONFIG: &str = "admin_token = \"admin-token-of-the-tests\"\n";

/// A temporary directory with a config file, in which `mqwarden serve` and other commands run.
pub struct InstanceFixture {
    pub directory: TempDir,
    pub port: u16,
    pub process: Option<Process>,
}

impl InstanceFixture {
    pub fn new(config: &str) -> Self {
        let instance = Self {
            directory: mqwarden_lab::create_temp_directory("site").unwrap(),
            port: find_free_port(),
            process: None,
        };
        instance.write_config(config);
        instance
    }

    pub fn start_new(config: &str) -> Self {
        let mut instance = Self::new(config);
        instance.start();
        instance
    }

    pub fn get_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn write_config(&self, config: &str) {
        fs::write(self.get_path("mqwarden.toml"), format!("listen = \"127.0.0.1:{}\"\n{config}", self.port)).unwrap();
    }

    pub fn build_command(&self, arguments: &[&str]) -> Command {
        let mut command = build_mqwarden_command();
        command.current_dir(&self.directory).args(arguments);
        command
    }

    pub fn run_cli(&self, arguments: &[&str]) -> CommandOutput {
        run_command(&mut self.build_command(arguments))
    }

    pub fn start(&mut self) {
        self.start_with(self.build_command(&["serve"]));
    }

    pub fn start_with(&mut self, mut serve_command: Command) {
        self.process = Some(mqwarden_lab::start_server(&mut serve_command, &self.get_path("log"), self.port).unwrap());
    }

    /// Terminates the process with SIGKILL.
    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn stop(&mut self) {
        self.send_signal(Signal::TERM);
        assert!(self.process.take().unwrap().child.wait().unwrap().success(), "{}", self.read_log());
    }

    pub fn send_signal(&self, signal: Signal) {
        self.process.as_ref().unwrap().signal(signal);
    }

    /// Writes `config`, sends SIGHUP, and waits until the reload is applied or rejected.
    pub fn reload_config(&self, config: &str) {
        let reload_count = self.read_log().matches("reloaded").count();
        self.write_config(config);
        self.send_signal(Signal::HUP);
        wait_until(|| self.read_log(), |log| log.matches("reloaded").count() > reload_count);
    }

    pub fn read_log(&self) -> String {
        fs::read_to_string(self.get_path("log")).unwrap()
    }

    pub fn get_url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.port)
    }

    pub fn http_get(&self, path: &str) -> (u16, String) {
        let mut response = mqwarden_lab::build_http_client().get(self.get_url(path)).call().unwrap();
        (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
    }

    /// Calls `/api/v1/PATH`, with no credentials when `token` is empty.
    pub fn call_api(&self, token: &str, method: &str, path: &str, body: Value) -> (u16, Value) {
        let mut request = ureq::http::Request::builder().method(method).uri(self.get_url(&format!("/api/v1/{path}")));
        if !token.is_empty() {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let mut response = match method {
            "POST" | "PUT" => mqwarden_lab::build_http_client()
                .run(request.header("content-type", "application/json").body(body.to_string()).unwrap()),
            _ => mqwarden_lab::build_http_client().run(request.body(()).unwrap()),
        }
        .unwrap();
        (
            response.status().as_u16(),
            serde_json::from_str(&response.body_mut().read_to_string().unwrap()).unwrap_or_default(),
        )
    }

    /// Calls `/api/v1/PATH` with `ADMIN_TOKEN`, and asserts success. The config must start with `ADMIN_CONFIG`.
    #[track_caller]
    pub fn call_admin_api(&self, method: &str, path: &str, body: Value) -> Value {
        let (status, response) = self.call_api(ADMIN_TOKEN, method, path, body);
        assert!(status < 300, "{method} {path}: {status} {response}");
        response
    }

    /// With `public_url` set, the config must include `ADMIN_CONFIG`.
    #[track_caller]
    pub fn get_metrics(&self) -> String {
        let request = mqwarden_lab::build_http_client().get(self.get_url("/metrics"));
        let mut response = request.header("authorization", format!("Bearer {ADMIN_TOKEN}")).call().unwrap();
        let text = response.body_mut().read_to_string().unwrap();
        assert_eq!(response.status().as_u16(), 200, "{text}");
        text
    }

    /// Returns the value of the only sample of `name` that has every label value in `labels`.
    pub fn get_metric(&self, name: &str, labels: &[&str]) -> Option<f64> {
        let text = self.get_metrics();
        let samples = text.lines().filter(|line| line.split(['{', ' ']).next() == Some(name));
        let matching_samples: Vec<_> =
            samples.filter(|line| labels.iter().all(|label| line.contains(&format!("\"{label}\"")))).collect();
        assert!(matching_samples.len() <= 1, "{matching_samples:?}");
        matching_samples.first().map(|line| line.rsplit(' ').next().unwrap().parse().unwrap())
    }

    #[track_caller]
    pub fn wait_for_metric(&self, name: &str, labels: &[&str], value: f64) {
        wait_until(|| self.get_metric(name, labels), |actual| *actual == Some(value));
    }

    #[track_caller]
    pub fn wait_for_log(&self, expected: &str) {
        wait_until(|| self.read_log(), |log| log.contains(expected));
    }

    /// Waits until the status of the route `name` matches `expected`.
    #[track_caller]
    pub fn wait_for_route(&self, name: &str, expected: Value) {
        let get_status = || {
            let page = self.call_admin_api("GET", "routes", Value::Null);
            page["items"].as_array().unwrap().iter().find(|route| route["name"] == name).unwrap().clone()
        };
        wait_until(get_status, |status| matches_json(status, &expected));
    }

    /// Waits until the status of the first outbox matches `expected`, and returns it.
    #[track_caller]
    pub fn wait_for_outbox(&self, expected: Value) -> Value {
        let get_status = || self.call_admin_api("GET", "outboxes", Value::Null)["items"][0].take();
        wait_until(get_status, |status| matches_json(status, &expected))
    }

    /// Returns a value that changes with each scan of `cluster`. The timestamp alone has only whole seconds.
    fn get_last_scan_id(&self, cluster: &str) -> Option<String> {
        let label = format!("\"{cluster}\"");
        let metrics = self.get_metrics();
        let samples =
            metrics.lines().filter(|line| line.starts_with("mqwarden_cluster_scan_") && line.contains(&label));
        Some(String::from_iter(samples)).filter(|scan_id| !scan_id.is_empty())
    }

    /// Waits until `scan_count` more scans of `cluster` have finished. All but the last of them have been stored.
    #[track_caller]
    pub fn wait_for_scans(&self, cluster: &str, scan_count: usize) {
        wait_for_scans(|| self.get_last_scan_id(cluster), scan_count);
    }

    /// Waits until the scans of `cluster` have covered `seconds` more seconds.
    #[track_caller]
    pub fn wait_for_observed_seconds(&self, cluster: &str, seconds: f64) {
        wait_for_observed_seconds(|| self.get_last_scan_id(cluster), seconds);
    }

    /// Waits until the only route has read some messages, and none between two scans of `cluster`. Returns its count.
    ///
    /// The scan interval of `cluster` must exceed the interval of 1 s at which a route's status is updated.
    #[track_caller]
    pub fn wait_for_stable_read_count(&self, cluster: &str) -> u64 {
        let mut previous_count = 0;
        let sample_after_scan = || {
            self.wait_for_scans(cluster, 1);
            let read_count = self.call_admin_api("GET", "routes", Value::Null)["items"][0]["read"].as_u64().unwrap();
            [std::mem::replace(&mut previous_count, read_count), read_count]
        };
        wait_until(sample_after_scan, |[previous, current]| *current > 0 && previous == current)[1]
    }

    /// Returns `field` of the process's `/proc/PID/status`, such as `VmHWM`.
    pub fn read_memory_kib(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.as_ref().unwrap().child.id())).unwrap();
        let (_, remainder) = status.split_once(&format!("{field}:")).unwrap();
        remainder.split_whitespace().next().unwrap().parse().unwrap()
    }

    /// Creates an API account with a unique name, and returns its token.
    pub fn create_token(&self, role: &str, scope: &str) -> String {
        let request = json!({"name": make_unique_name("t"), "role": role, "scope": scope});
        self.call_admin_api("POST", "accounts", request)["token"].as_str().unwrap().to_owned()
    }

    /// Runs a command with `--server` set to this instance, as the admin.
    pub fn run_through_server(&self, arguments: &[&str]) -> CommandOutput {
        let mut command = self.build_command(arguments);
        run_command(command.args(["--server", &self.get_url("")]).env("MQWARDEN_TOKEN", ADMIN_TOKEN))
    }
}

impl Drop for InstanceFixture {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = fs::read_to_string(self.get_path("log")).unwrap_or_default();
            eprintln!("the end of serve's log:\n{}", &log[log.ceil_char_boundary(log.len().saturating_sub(3000))..]);
        }
    }
}
