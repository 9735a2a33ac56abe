//! `mqwarden job` without a server.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    process::Stdio,
    time::{Duration, Instant},
};

use mqwarden_lab::process::{Process, Signal, signal_process};

use super::JobHostFixture;
use crate::support::*;

fn create_notifying_host() -> JobHostFixture {
    let host = JobHostFixture::new("");
    host.instance.write_config(&format!("notify = \"ops\"\n{}", host.chat.format_section("ops")));
    host
}

fn is_running(host: &JobHostFixture, pid_file: &str) -> bool {
    let pid = wait_until(
        || fs::read_to_string(host.instance.get_path(pid_file)).unwrap_or_default(),
        |pid| pid.ends_with('\n'),
    );
    fs::read_to_string(format!("/proc/{}/stat", pid.trim())).is_ok_and(|stat| !stat.contains(") Z"))
}

#[test]
fn stdio_and_exit_status_pass_through_despite_reporting_errors() {
    let host = JobHostFixture::new("nonsense");
    let bytes = Vec::from_iter((0..20_000_000u32).map(|index| (index % 251) as u8));
    fs::write(host.instance.get_path("in"), &bytes).unwrap();
    let mut command = host.build_script_command(
        &["--name", "copy", "--notify", "nobody", "--server", "http://127.0.0.1:1"],
        "cat; echo oops >&2; exit 7",
    );
    let output = command.stdin(fs::File::open(host.instance.get_path("in")).unwrap()).output().unwrap();
    assert_eq!(output.status.code(), Some(7));
    assert!(output.stdout == bytes);
    assert_contains_all(
        &String::from_utf8_lossy(&output.stderr),
        &["without the config", "without --notify", "without the server", "oops\n"],
    );
    let log_metadata =
        fs::read_dir(host.instance.get_path("state/jobs/copy")).unwrap().next().unwrap().unwrap().metadata().unwrap();
    assert_eq!(log_metadata.permissions().mode() & 0o777, 0o600, "{log_metadata:?}");
    assert!((8 << 20..9 << 20).contains(&log_metadata.len()), "{log_metadata:?}");

    let host = create_notifying_host();
    run_command(&mut host.build_job_command(&["--state-dir", "/dev/null/state"], &["./absent"]))
        .assert_failure(127, &["--state-dir", "cannot run ./absent"]);
    assert_contains_all(&host.get_last_notification(), &["failed: Job absent", "could not be started"]);
    let started_at = Instant::now();
    run_command(&mut host.build_script_command(&["--name", "daemon"], "sleep 30 & echo mqwarden-job: read=12 dirty=0"))
        .assert_success();
    assert!(started_at.elapsed() < Duration::from_secs(20), "{}", host.get_last_notification());
    assert!(host.get_last_notification().contains("12 rows written"), "{}", host.get_last_notification());
}

#[test]
fn signal_reaches_process_tree_and_overlapping_run_is_rejected() {
    let host = create_notifying_host();
    // Like datax.py, the shell exits on SIGTERM without forwarding it to its child.
    let flags = ["--name", "backup", "--no-overlap"];
    let script = "setsid sh -c 'echo $$ > pid; exec sleep 90' & wait";
    let mut first_run =
        Process::start(&mut host.build_script_command(&flags, script), &host.instance.get_path("log")).unwrap();
    assert!(is_running(&host, "pid"));
    run_command(&mut host.build_script_command(&flags, "touch ran")).assert_failure(75, &["already running"]);
    assert_contains_all(&host.get_last_notification(), &["not started: Job backup", "the previous run had not ended"]);
    signal_process(first_run.child.id() as i32, Signal::TERM).unwrap();
    assert_eq!(first_run.child.wait().unwrap().code(), Some(143));
    assert!(!is_running(&host, "pid"));
    assert!(!host.instance.get_path("ran").exists());
    assert_contains_all(&host.get_last_notification(), &["killed (2 failures in a row): Job backup"]);
    run_command(&mut host.build_script_command(&flags, "true")).assert_success();
    assert_contains_all(&host.get_last_notification(), &["[Resolved] succeeded: Job backup"]);
    assert_eq!(host.chat.find_messages("").len(), 3);
}

#[test]
fn stall_notifies_during_run_and_timeouts_terminate_job() {
    let host = create_notifying_host();
    let stalled_script = "while [ ! -e go ]; do echo 'Total 70 records, 9 bytes | Speed 0B/s, 0 records/s | Error 0 records, 0 bytes'; sleep 0.1; done";
    let mut job = Process::start(
        &mut host.build_script_command(&["--name", "a", "--stall-after", "1s"], stalled_script),
        &host.instance.get_path("log"),
    )
    .unwrap();
    assert_contains_all(&host.chat.wait_for_messages("[Alert] stalled: Job a", 1)[0], &["Rows read: 70"]);
    run_command(
        &mut host.build_script_command(&["--name", "b", "--stall-after", "1s", "--stop-stalled"], stalled_script),
    )
    .assert_failure(124, &["stalled"]);
    assert_contains_all(&host.get_last_notification(), &["stalled: Job b", "Ended"]);
    let sigterm_ignoring_script = "trap '' TERM; echo 'password=hunter2 then'; sleep 90";
    run_command(&mut host.build_script_command(
        &["--name", "c", "--timeout", "1s", "--stop-timeout", "1s", "--send-output", "5"],
        sigterm_ignoring_script,
    ))
    .assert_failure(124, &[]);
    assert_contains_all(&host.get_last_notification(), &["timed out (", "): Job c", "> password=*** then"]);
    fs::write(host.instance.get_path("go"), "").unwrap();
    assert!(job.child.wait().unwrap().success());
    assert_contains_all(&host.get_last_notification(), &["[Resolved] succeeded (70 rows written): Job a"]);
}

#[test]
fn unsent_report_does_not_block_job_and_is_sent_by_next_run() {
    let host = JobHostFixture::new("");
    let proxy = FaultProxy::start(host.chat.port).unwrap();
    host.instance.write_config(&format!("notify = \"ops\"\n{}", format_dingtalk_section("ops", proxy.port)));
    proxy.set_disconnected(true);
    let started_at = Instant::now();
    run_command(&mut host.build_script_command(&["--name", "first"], "echo 'ERROR: disk full' >&2; exit 3"))
        .assert_failure(3, &["sending the report failed", "saved for the next run"]);
    assert!(started_at.elapsed() < Duration::from_secs(10));
    proxy.set_disconnected(false);
    run_command(&mut host.build_script_command(&["--name", "second"], "true")).assert_success();
    assert_contains_all(&host.chat.find_messages("failed: Job first")[0], &["ERROR: disk full", "status 3"]);
    assert_eq!(host.chat.find_messages("").len(), 2);
}

#[test]
fn thirty_concurrent_jobs_respect_robot_rate_limit() {
    let host = create_notifying_host();
    let start_job = |index| {
        let mut command = host.build_script_command(
            &["--name", &format!("table-{index}-")],
            "touch $$.up; while [ ! -e go ]; do sleep 0.2; done",
        );
        command.stderr(Stdio::piped()).spawn().unwrap()
    };
    let jobs = Vec::from_iter((0..30).map(start_job));
    let count_started_jobs = || {
        fs::read_dir(host.instance.get_path(""))
            .unwrap()
            .flatten()
            .filter(|entry| entry.path().extension().is_some_and(|extension| extension == "up"))
            .count()
    };
    wait_until(count_started_jobs, |count| *count == 30);
    fs::write(host.instance.get_path("go"), "").unwrap();
    let outputs = Vec::from_iter(jobs.into_iter().map(|job| job.wait_with_output().unwrap()));
    // Under load some reports time out. Such a run must log that its report is saved, and the next run must send it.
    for (index, output) in outputs.iter().enumerate() {
        assert!(output.status.success(), "{output:?}");
        let name = format!("table-{index}-");
        let is_reported = || !host.chat.find_messages(&name).is_empty();
        if String::from_utf8_lossy(&output.stderr).contains("saved for the next run") && !is_reported() {
            // The repeated runs can exhaust the rate limit, which defers a report to a further run.
            let run_again = || {
                run_command(&mut host.build_script_command(&["--name", &name], "true")).assert_success();
                is_reported()
            };
            wait_until(run_again, |is_reported| *is_reported);
        }
    }
    let all_notifications = host.chat.find_messages("").concat();
    assert!((0..30).all(|index| all_notifications.contains(&format!("table-{index}-"))), "{all_notifications}");
    assert_eq!(host.chat.lock_state().error_codes, [0; 0]);
}
