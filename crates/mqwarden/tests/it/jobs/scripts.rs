//! Scripts around DataX, and job files, that obscure a run's result. DataX is replaced by its recorded output.

use std::fs;

use mqwarden_lab::Endpoint;

use super::JobHostFixture;
use crate::support::*;

struct WebhookFixture {
    host: JobHostFixture,
    endpoint: Endpoint,
}

impl WebhookFixture {
    fn new() -> Self {
        let endpoint = Endpoint::start(|_| 200).unwrap();
        let config = format!("notify = \"hook\"\n[channels.hook]\nkind = \"webhook\"\nurl = \"{}\"\n", endpoint.url);
        Self { host: JobHostFixture::new(&config), endpoint }
    }

    fn read_log(&self, name: &str) -> String {
        fs::read_to_string(self.host.instance.get_path(name)).unwrap()
    }

    /// Runs `script`, which must exit with 0, as the job `job_name`, and returns its notification.
    fn run_script(&self, job_name: &str, script: &str) -> Value {
        let find_notification = || {
            let output = self.host.build_script_command(&["--name", job_name], script).output().unwrap();
            assert!(output.status.success(), "{output:?}");
            let bodies = self
                .endpoint
                .get_accepted_requests()
                .into_iter()
                .map(|request| serde_json::from_str(&request.body).unwrap());
            let mut notifications = bodies.flat_map(|body: Value| body["notices"].as_array().unwrap().clone());
            notifications.find(|notification| notification["group"] == job_name)
        };
        // Under load the wrapper's reporting can time out, and the next run sends the report.
        wait_until(find_notification, Option::is_some).unwrap()
    }
}

/// Returns `log` as a JVM with an ASCII locale writes it.
fn replace_non_ascii(log: &str) -> String {
    log.replace(|character: char| !character.is_ascii(), "?")
}

#[test]
fn row_counts_of_parallel_engines_are_summed() {
    let fixture = WebhookFixture::new();
    let log = fixture.read_log("clean.log");
    for row_count in [5000, 300, 20, 0] {
        let log = log.replace("3000", &row_count.to_string());
        fs::write(
            fixture.host.instance.get_path(&format!("{row_count}.log")),
            if row_count == 300 { replace_non_ascii(&log) } else { log },
        )
        .unwrap();
    }
    // All engines start before any ends, and the one with 0 rows ends last.
    let script = "for rows in 5000 300 20 0; do head -n 1 $rows.log; done; \
                  for rows in 5000 300 20; do tail -n 12 $rows.log & done; wait; tail -n 12 0.log";
    assert_matches_json(&fixture.run_script("parallel", script), json!({"outcome": "succeeded", "rows_written": 5320}));
}

#[test]
fn engine_failure_is_reported_despite_zero_exit_status() {
    let fixture = WebhookFixture::new();
    let addax_log = "2027-01-05 19:37:55.418 [        main] INFO  JobContainer         - The jobContainer begins to process the job.\n\
                     2027-01-05 19:37:55.994 [       job-0] ERROR Engine               - \
                     com.wgzhao.addax.core.exception.AddaxException: the table orders does not exist\n";
    let killed_log = String::from_iter(fixture.read_log("clean.log").split_inclusive('\n').take(20));
    for (job_name, log, expected_cause) in [
        ("datax", replace_non_ascii(&fixture.read_log("failed.log")), "Code:[Framework-14]"),
        ("malformed", replace_non_ascii(&fixture.read_log("malformed.log")), "Code:[Common-00]"),
        ("addax", addax_log.to_owned(), "the table orders does not exist"),
        ("killed", killed_log, "without a summary"),
    ] {
        fs::write(fixture.host.instance.get_path("engine.log"), log).unwrap();
        let notification = fixture.run_script(job_name, "cat engine.log; echo done");
        assert_matches_json(&notification, json!({"outcome": "failed"}));
        assert_contains_all(&notification.to_string(), &[expected_cause]);
    }
}

#[test]
fn gbk_job_file_logs_warning_and_uses_fallback_title() {
    let host = JobHostFixture::new("");
    let gbk_title = b"\xd2\xb9\xbc\xe4\xb1\xb8\xb7\xdd";
    let prefix =
        format!(r#"{{"job": {{"dingTalkReporter": {{"accessToken": "{TOKEN}", "secret": "{SECRET}", "title": ""#);
    // The robot accepts only messages with its keyword, so the file name has it.
    let file_name = format!("{KEYWORD}-orders.json");
    fs::write(host.instance.get_path(&file_name), [prefix.as_bytes(), gbk_title, b"\"}}}"].concat()).unwrap();
    let run_job = || {
        let output = run_command(&mut host.build_job_command(&[], &["true", file_name.as_str()]));
        assert_contains_all(&output.stderr, &["the job file is not UTF-8", "orders.json", "save it as UTF-8"]);
        host.get_last_notification()
    };
    let message = wait_until(run_job, |message| !message.is_empty());
    assert!(message.contains("-orders"), "{message}");
    assert!(!message.contains(char::REPLACEMENT_CHARACTER), "{message}");
}
