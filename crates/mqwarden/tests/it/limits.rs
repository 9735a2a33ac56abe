//! Input at and past the limits in docs/reliability.md, with 256 MiB of memory.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    process::Command,
    time::{Duration, Instant},
};

use crate::support::*;

fn build_memory_limited_command(instance: &InstanceFixture, arguments: &[&str]) -> Command {
    let mut command = Command::new("prlimit");
    command.args(["--data=268435456", get_binary_path()]).args(arguments);
    command.current_dir(instance.get_path("")).env("MQWARDEN_STATE_DIR", "state");
    command
}

#[test]
fn oversized_or_deeply_nested_files_are_rejected() {
    let instance = InstanceFixture::new("");
    let nested_brackets = "[".repeat(200_000);
    let write_file = |name: &str, text: String| fs::write(instance.get_path(name), text).unwrap();
    write_file("deep.toml", format!("a = {nested_brackets}"));
    write_file("deep.json", format!("{{\"dingTalkReporter\": {nested_brackets}"));
    write_file("huge.json", "\"password\": '".repeat(400_000));
    write_file("long.js", " ".repeat(70_000));
    let long_expression = "a".repeat(70_000);
    let cases: [(&[&str], _, _); 7] = [
        (&["check", "--config", "/dev/zero"], 78, "16 MiB"),
        (&["check", "--config", "deep.toml"], 78, "deep.toml:1"),
        (&["import", "dashboard", "/dev/zero"], 64, "16 MiB"),
        (&["import", "dashboard", "deep.json"], 64, "deep.json"),
        (&["filter", "test", "TRUE"], 64, "24 MiB"),
        (&["filter", "test", &long_expression], 64, "64 KiB"),
        (&["filter", "test", "--script", "long.js"], 64, "64 KiB"),
    ];
    for (arguments, status, expected_error) in cases {
        let started_at = Instant::now();
        run_command(build_memory_limited_command(&instance, arguments).stdin(fs::File::open("/dev/zero").unwrap()))
            .assert_failure(status, &[expected_error]);
        assert!(started_at.elapsed() < WAIT_TIMEOUT / 3, "{expected_error}");
    }
    let job = ["job", "--", "sh", "-c", "head -c 400M /dev/zero; exit 3", "deep.json", "huge.json"];
    assert_eq!(
        build_memory_limited_command(&instance, &job).stdout(std::process::Stdio::null()).status().unwrap().code(),
        Some(3)
    );
}

#[test]
fn oversized_or_deeply_nested_requests_are_rejected() {
    let cluster = format!("[clusters.trade]\nkind = \"kafka\"\naddress = \"127.0.0.1:{}\"\n", find_free_port());
    let mut instance =
        InstanceFixture::new(&format!("{ADMIN_CONFIG}{cluster}[outboxes.web]\ncluster = \"trade\"\ntopic = \"t\""));
    instance.start_with(build_memory_limited_command(&instance, &["serve"]));
    let build_batch =
        |count: usize, size: usize| json!({"messages": vec![json!({"body": "x".repeat(size)}); count]}).to_string();
    for (path, body, status) in [
        ("rules", " ".repeat(5 << 20), "413"),
        ("rules", format!("{{\"groups\": {}", "[".repeat(1 << 20)), "400"),
        ("job-reports", json!({"run": {"job": "a", "id": "a", "cause": "x".repeat(70_000)}}).to_string(), "422"),
        ("outboxes/web/messages", "x".repeat(1_000_001), "413"),
        ("outboxes/web/batches", build_batch(1001, 1), "422"),
        ("outboxes/web/batches", build_batch(26, 1_000_000), "413"),
        ("outboxes/web/batches", build_batch(24, 1_000_000), "202"),
    ] {
        fs::write(instance.get_path("body"), body).unwrap();
        let mut curl = Command::new(mqwarden_lab::install::install_program("curl", &["curl"]).unwrap());
        curl.args([
            "--noproxy",
            "*",
            "-so",
            "/dev/null",
            "-w",
            "%{http_code}",
            "--json",
            "@body",
            "--oauth2-bearer",
            ADMIN_TOKEN,
        ]);
        assert_eq!(
            run_command(curl.arg(instance.get_url(&format!("/api/v1/{path}"))).current_dir(instance.get_path("")))
                .stdout,
            status,
            "{path}"
        );
    }
    instance.wait_for_metric("mqwarden_group_lag", &["web"], 24.0);
}

#[test]
#[ignore = "takes several minutes"]
fn idle_connection_is_closed() {
    let instance = InstanceFixture::start_new("");
    let started_at = Instant::now();
    let connections = ["", "GET / HTTP/1.1\r\n"].map(|request_prefix| {
        let mut connection = TcpStream::connect(("127.0.0.1", instance.port)).unwrap();
        connection.set_read_timeout(Some(Duration::from_secs(150))).unwrap();
        connection.write_all(request_prefix.as_bytes()).unwrap();
        connection
    });
    for mut connection in connections {
        connection.read_to_end(&mut Vec::new()).unwrap();
    }
    assert!(started_at.elapsed().as_secs() >= 120);
}
