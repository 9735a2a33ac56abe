//! `mqwarden job` with DataX and other commands, and the DataX hook.

mod quartz;
mod scripts;
mod server;
mod wrapper;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use crate::support::*;

fn get_fixture_directory() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/it/jobs/datax")
}

/// A directory with DataX job files and their robot. Without `DATAX_HOME`, recorded logs are replayed instead of DataX.
struct JobHostFixture {
    instance: InstanceFixture,
    chat: MockDingTalk,
}

impl JobHostFixture {
    fn new(config: &str) -> Self {
        let host = Self { instance: InstanceFixture::new(config), chat: MockDingTalk::start() };
        for entry in fs::read_dir(get_fixture_directory()).unwrap().flatten() {
            let text = fs::read_to_string(entry.path()).unwrap().replace("\"mqwarden ", "\"监控 ");
            fs::write(host.instance.get_path(entry.file_name().to_str().unwrap()), text).unwrap();
        }
        fs::create_dir(host.instance.get_path("home")).unwrap();
        if let Some(home) = std::env::var_os("DATAX_HOME") {
            run_command(Command::new("cp").arg("-rT").arg(home).arg(host.instance.get_path("home"))).assert_success();
        }
        host
    }

    fn with_hook(self) -> Self {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../integrations/datax-hook");
        run_command(Command::new(source.join("build")).arg(self.instance.get_path("home/hook/mqwarden")))
            .assert_success();
        let mut javac = Command::new("javac");
        javac.args(["-Xlint:all", "-Werror", "-d", ".", "Replay.java", "-sourcepath"]).arg(source.join("declared"));
        run_command(javac.current_dir(self.instance.get_path(""))).assert_success();
        self
    }

    /// Returns the command line that runs the job file `{job}.json`.
    fn build_datax_argv(&self, job: &str) -> Vec<String> {
        let parameters = format!("-Dtoken={TOKEN} -Dsecret={SECRET}");
        let hook_script = match self.instance.get_path("Replay.class").exists() {
            true => format!("java Replay {job}.json {TOKEN} {SECRET}"),
            false => "true".into(),
        };
        let replay_script = format!("cat {job}.log; ! grep -q 智能分析 {job}.log && {hook_script}");
        let launcher = match std::env::var_os("DATAX_HOME") {
            Some(_) => vec!["python3", "home/bin/datax.py"],
            None => vec!["sh", "-c", &replay_script],
        };
        launcher.into_iter().chain(["-p", &parameters, &format!("{job}.json")]).map(str::to_owned).collect()
    }

    fn configure_command(&self, mut command: Command) -> Command {
        command
            .current_dir(self.instance.get_path(""))
            .env("MQWARDEN_STATE_DIR", "state")
            .env("PATH", std::env::var_os("PATH").unwrap());
        command.env("MQWARDEN_DINGTALK_BASE_URL", format!("http://127.0.0.1:{}", self.chat.port));
        command
    }

    fn build_job_command<S: AsRef<std::ffi::OsStr>>(&self, flags: &[&str], argv: &[S]) -> Command {
        let mut command = self.configure_command(self.instance.build_command(&["job"]));
        command.args(flags).arg("--").args(argv);
        command
    }

    fn build_script_command(&self, flags: &[&str], script: &str) -> Command {
        self.build_job_command(flags, &["sh", "-c", script])
    }

    /// Returns a command that runs DataX without `mqwarden job`.
    fn build_unwrapped_command(&self, job: &str) -> Command {
        let mut command = self.configure_command(Command::new("env"));
        // The hook reads this variable too, and it would override the hook's properties file.
        command.env_remove("MQWARDEN_BINARY").args(self.build_datax_argv(job));
        command
    }

    fn get_last_notification(&self) -> String {
        self.chat.find_messages("").pop().unwrap_or_default()
    }
}

#[test]
fn every_datax_outcome_is_reported_with_only_job_file() {
    let host = JobHostFixture::new("");
    fs::remove_file(host.instance.get_path("mqwarden.toml")).unwrap();
    let cases: [(_, _, &[&str]); 5] = [
        (
            "clean",
            0,
            &[
                "【运行报告】成功（写入 3,000 行）：监控 夜间备份",
                "读取行数：3,000",
                "数据量：17.58 KB",
                "等待读取端",
                "耗时",
                "行/秒",
                "B/秒",
            ],
        ),
        ("dirty", 0, &["【告警】成功，但有脏数据（6 行）：监控 脏数据", "读取行数：6", "写入行数：0"]),
        ("empty", 0, &["成功，但没有数据：监控 空表"]),
        ("failed", 1, &["失败：监控 失败", "Code:[Framework-14]", "实际上捕获了[6]条", "读取行数：6", "至多 0"]),
        ("malformed", 1, &["失败：监控 格式错误", "Code:[Common-00]"]),
    ];
    for (index, (job, status, parts)) in cases.into_iter().enumerate() {
        let output = run_command(&mut host.build_job_command(&[], &host.build_datax_argv(job)));
        assert_eq!(output.status, status, "{output:?}");
        assert_eq!(output.stdout.contains("JobContainer"), (job != "malformed"), "{output:?}");
        assert_eq!(host.chat.find_messages("").len(), index + 1, "{output:?}");
        assert_contains_all(&host.get_last_notification(), parts);
    }
    let all_notifications = host.chat.find_messages("").concat();
    assert!(
        ["lychee", "orchard-password", TOKEN, SECRET, "at com.", "http"]
            .iter()
            .all(|secret| !all_notifications.contains(secret)),
        "{all_notifications}"
    );
}

#[test]
fn hook_reports_once_via_binary_or_server_and_never_fails_job() {
    let mut host = JobHostFixture::new(ADMIN_CONFIG).with_hook();
    let binary = get_binary_path();
    run_command(host.build_unwrapped_command("clean").env("MQWARDEN_BINARY", binary)).assert_success();
    assert_contains_all(&host.get_last_notification(), &["成功（写入 3,000 行）：监控 夜间备份", "耗时"]);

    // The job file is not in the wrapper's arguments here, so the wrapper gets the robot from the hook.
    fs::write(
        host.instance.get_path("nightly"),
        Vec::from_iter(host.build_datax_argv("clean").iter().map(|argument| format!("'{argument}'"))).join(" "),
    )
    .unwrap();
    run_command(&mut host.build_job_command(&[], &["sh", "nightly"])).assert_success();
    run_command(&mut host.build_job_command(&[], &host.build_datax_argv("clean"))).assert_success();
    assert_eq!(host.chat.find_messages("写入 3,000 行").len(), 3);

    let settings = format!(
        "\u{feff}MQWARDEN_BINARY=/absent\r\nMQWARDEN_SERVER={}\r\nMQWARDEN_TOKEN={ADMIN_TOKEN}\r\n",
        host.instance.get_url("/")
    );
    fs::write(host.instance.get_path("home/hook/mqwarden/mqwarden.properties"), settings).unwrap();
    let output = run_command(&mut host.build_unwrapped_command("clean"));
    assert_eq!(output.status, 0, "{output:?}");
    assert!(output.stderr.contains("the run was not reported"), "{output:?}");
    let serve = host.configure_command(host.instance.build_command(&["serve"]));
    host.instance.start_with(serve);
    run_command(&mut host.build_unwrapped_command("clean")).assert_success();
    host.chat.wait_for_messages("3,000 rows written", 1);
    assert_matches_json(
        &host.instance.call_admin_api("GET", "jobs", Value::Null),
        json!({"items": [{"name": "监控_夜间备份", "last": {"written": 3000}}]}),
    );
    assert_eq!(host.chat.find_messages("").len(), 4);
}
