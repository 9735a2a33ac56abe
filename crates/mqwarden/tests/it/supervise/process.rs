//! Process management of `supervise`, without a broker.

use std::io::Read;

use super::*;

fn build_command(instance: &InstanceFixture, flags: &[&str], script: &str) -> Command {
    let mut command =
        instance.build_command(&["supervise", "--name", "app", "--state-dir", "state", "--scan-every", "200ms"]);
    command.env("PATH", "/usr/bin:/bin").args(["--stop-timeout", "1s"]).args(flags).args(["--", "sh", "-c", script]);
    command
}

fn start_supervisor(instance: &InstanceFixture, flags: &[&str], script: &str) -> Supervisor {
    Supervisor::start(&mut build_command(instance, flags, script), &instance.get_path("log")).unwrap()
}

fn start_observed_supervisor(instance: &InstanceFixture, flags: &[&str], script: &str) -> ObservedSupervisor {
    ObservedSupervisor::start(&mut build_command(instance, flags, script), &instance.get_path("log"))
}
fn wait_for_pids(instance: &InstanceFixture, count: usize) -> Vec<i32> {
    let read_pids = || {
        fs::read_to_string(instance.get_path("pids"))
            .unwrap_or_default()
            .lines()
            .map(|pid| pid.parse().unwrap())
            .collect()
    };
    wait_until(read_pids, |pids: &Vec<i32>| pids.len() >= count)
}

const NO_IDLE_RESTART_FLAGS: &[&str] = &["--heartbeat-file", "none", "--idle-after", "1h"];

/// Starts a shell, a child that ignores SIGTERM, and an orphaned daemon in a new session. Each appends its pid to `pids`.
const PROCESS_TREE_SCRIPT: &str = "echo $$ >>pids; (trap '' TERM; exec sleep 600) & echo $! >>pids; \
                     (setsid sh -c 'echo $$ >>pids; exec sleep 600' &); wait";

#[test]
fn missing_heartbeat_restarts_process_and_reaps_every_descendant() {
    let instance = InstanceFixture::new("");
    let supervisor = start_observed_supervisor(
        &instance,
        &["--heartbeat-pattern", "^处理 \\d+$", "--idle-after", "2s"],
        &format!(
            "if mkdir first; then for n in 1 2 3 4 5 6 7 8; do echo 处理 $n; sleep 0.5; done; touch worked; {PROCESS_TREE_SCRIPT}; fi; \
         while echo 处理 9; do sleep 0.2; done"
        ),
    );
    let descendant_pids = wait_for_pids(&instance, 3);
    wait_for_log(&supervisor, &["no heartbeat for 2s"]);
    wait_until(|| supervisor.list_child_pids(), |children| children.len() == 2);
    assert!(instance.get_path("worked").exists(), "{}", supervisor.read_log());
    assert!(descendant_pids.iter().all(|pid| has_exited(*pid)), "{}", supervisor.read_log());
    let evidence = fs::read_dir(instance.get_path("state/processes/app")).unwrap().flatten().map(|file| file.path());
    assert!(evidence.filter_map(|file| fs::read_to_string(file).ok()).any(|text| text.contains("处理 8\n")));
    // Twice `--idle-after`.
    supervisor.wait_for_observed_seconds(4.0);
    assert_eq!(supervisor.list_child_pids().len(), 2);
}

#[test]
fn heartbeat_file_change_counts_as_heartbeat() {
    let instance = InstanceFixture::new("");
    let script = "while [ ! -e hang ]; do touch -d 2001-01-01 beat; sleep 0.1; touch beat; sleep 0.13; done; sleep 600";
    let supervisor = start_observed_supervisor(&instance, &["--heartbeat-file", "beat", "--idle-after", "2s"], script);
    // More than twice `--idle-after`.
    supervisor.wait_for_observed_seconds(5.0);
    assert_eq!(supervisor.list_child_pids().len(), 1);
    fs::write(instance.get_path("hang"), "").unwrap();
    wait_for_log(&supervisor, &["no heartbeat"]);
}

#[test]
fn zero_exit_status_is_restarted_with_backoff() {
    let instance = InstanceFixture::new("");
    let start_time = std::time::Instant::now();
    let supervisor = start_supervisor(&instance, NO_IDLE_RESTART_FLAGS, "true");
    wait_until(|| supervisor.list_child_pids(), |children| children.len() == 4);
    assert!(start_time.elapsed().as_secs() >= 1 + 2 + 4);
    assert_contains_all(&supervisor.read_log(), &["exited with status 0"]);
}

#[test]
fn concurrent_start_is_rejected_and_start_after_sigkill_terminates_orphans() {
    let instance = InstanceFixture::new("");
    let mut first_supervisor = start_supervisor(&instance, NO_IDLE_RESTART_FLAGS, PROCESS_TREE_SCRIPT);
    let descendant_pids = wait_for_pids(&instance, 3);
    run_command(&mut build_command(&instance, NO_IDLE_RESTART_FLAGS, "touch second"))
        .assert_failure(75, &["app is already running", &format!("process {} on ", first_supervisor.0.child.id())]);
    assert!(!instance.get_path("second").exists());

    first_supervisor.0.child.kill().unwrap();
    first_supervisor.0.child.wait().unwrap();
    assert!(descendant_pids.iter().all(|pid| !has_exited(*pid)));
    let _second_supervisor = start_supervisor(
        &instance,
        NO_IDLE_RESTART_FLAGS,
        "for pid in $(cat pids); do grep -s 'State:.[^Z]' /proc/$pid/status; done >beside; touch ran; sleep 600",
    );
    wait_until(|| instance.get_path("ran").exists(), |has_run| *has_run);
    assert_eq!(fs::read_to_string(instance.get_path("beside")).unwrap(), "");
}

#[test]
fn output_and_signals_are_forwarded_and_secrets_are_not_inherited() {
    let instance =
        InstanceFixture::new("[channels.ops]\nkind = \"webhook\"\nurl = \"${HOOK}\"\n[[rules]]\ngroups = \"${TEAM}\"");
    let script = "trap 'echo hup >&2' HUP; trap 'exit 7' TERM; env >env; printf 'a\\377\\r\\0b'; echo $$ >pids; while :; do sleep 0.1; done";
    let mut command = build_command(&instance, NO_IDLE_RESTART_FLAGS, script);
    command.envs([
        ("HOOK", "http://127.0.0.1:1/secret"),
        ("MQWARDEN_PASSWORD", "secret"),
        ("TEAM", "sms"),
        ("OWN", "kept"),
    ]);
    let process = mqwarden_lab::process::Process::start_piped(
        command.stdout(std::process::Stdio::piped()),
        &instance.get_path("log"),
    );
    let mut supervisor = Supervisor(process.unwrap());
    wait_for_pids(&instance, 1);
    supervisor.0.signal(Signal::HUP);
    instance.wait_for_log("hup\n");
    supervisor.0.signal(Signal::TERM);
    let mut output = Vec::new();
    supervisor.0.child.stdout.take().unwrap().read_to_end(&mut output).unwrap();
    assert_eq!(&output[..], &b"a\xff\r\0b"[..]);
    assert_eq!(supervisor.0.child.wait().unwrap().code(), Some(7));
    let environment = fs::read_to_string(instance.get_path("env")).unwrap();
    assert!(!environment.contains("secret"), "{environment}");
    assert!(environment.contains("OWN=kept"), "{environment}");
    assert!(environment.contains("TEAM=sms"), "{environment}");
}

#[test]
fn supervisor_as_pid_1_reaps_zombies_and_handles_sigterm() {
    let instance = InstanceFixture::new("");
    // The script polls until its orphan has been reaped. A zombie would stay in /proc.
    let script = "echo $PPID >parent; orphan=$(sleep 0.2 >/dev/null & echo $!); \
        for _ in $(seq 600); do [ -e /proc/$orphan ] || break; sleep 0.1; done; \
        cat /proc/*/stat >table; kill -TERM 1; sleep 600";
    let supervise_command = build_command(&instance, NO_IDLE_RESTART_FLAGS, script);
    let mut container = Command::new("unshare");
    container.current_dir(&instance.directory).args([
        "--map-root-user",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
    ]);
    assert_eq!(
        run_command(container.arg(supervise_command.get_program()).args(supervise_command.get_args())).status,
        128 + 15
    );
    let read_file = |file| fs::read_to_string(instance.get_path(file)).unwrap();
    assert_eq!(read_file("parent"), "1\n", "{}", read_file("table"));
    assert!(read_file("table").contains("(mqwarden)"), "{}", read_file("table"));
    assert!(!read_file("table").contains(") Z "), "{}", read_file("table"));
}

#[test]
fn usage_errors_are_reported_before_process_starts() {
    let instance = InstanceFixture::new("");
    let run_supervise = |arguments: &str| {
        instance.run_cli(&Vec::from_iter(format!("supervise --state-dir state {arguments}").split(' ')))
    };
    run_supervise("--heartbeat-file x -- /no/such").assert_failure(64, &["cannot run /no/such"]);
    run_supervise("--group sms -- true").assert_failure(64, &["no broker is given"]);
    run_supervise("--heartbeat-file x --notify ops -- true").assert_failure(64, &["channel \"ops\" is not defined"]);
    run_supervise("--heartbeat-file x --name .. -- true").assert_failure(64, &["a name has"]);
    run_supervise("--heartbeat-pattern ( -- true").assert_failure(64, &["unclosed group"]);
}
