//! A skip restarts the consumer that was hung.

use super::*;

/// Only a skip can cause a restart.
const LONG_STALL_FLAGS: &[&str] = &["--stall-after", "1h"];

#[derive(Clone, Copy, PartialEq)]
enum Backend {
    Api,
    Store,
    StateDirectory,
}

/// Repeats `group skip` until the broker's statistics show the hung consumer, and returns its output.
fn run_skip(fixture: &SupervisorFixture, server: Option<&InstanceFixture>, backend: Backend) -> String {
    let target = &fixture.broker.target;
    let mut command = build_mqwarden_command();
    command.args(["group", "skip", &fixture.broker.name, "--execute", "--state-dir", "state"]);
    match (server, backend) {
        (Some(server), Backend::Api) => {
            command.args(["--server", &server.get_url(""), "--cluster", "trade"]).env("MQWARDEN_TOKEN", ADMIN_TOKEN)
        }
        (Some(server), _) => command.current_dir(&server.directory).args(["--config", "mqwarden.toml"]),
        (None, _) => {
            command.current_dir(&fixture.instance.directory).args(list_write_flags(target.kind));
            command.args([&format!("--{}", target.kind), &target.address])
        }
    };
    let output = wait_until(|| run_command(&mut command), |output| output.status == 0);
    output.stdout + &output.stderr
}

fn skip_restarts_only_the_hung_replica(kind: &'static str, backend: Backend) {
    let mut fixture = SupervisorFixture::new(BrokerFixture::connect_shared(kind), json!({}));
    let server = (backend != Backend::StateDirectory).then(|| fixture.start_server(""));
    let server_url = server.as_ref().map(|server| server.get_url(""));
    let replicas = ["one", "two"].map(|id| {
        let mut flags = LONG_STALL_FLAGS.to_vec();
        flags.extend(["--client-id", id].into_iter().filter(|_| kind == "kafka"));
        flags.extend(server_url.iter().flat_map(|url| ["--server", url]));
        // A RocketMQ client that shuts down interrupts its hung listener, and sends a copy to its retry topic.
        (
            id,
            fixture.start_supervisor(
                id,
                &flags,
                json!({"blocks": true, "instance": id, "ignores_term": kind == "rocketmq"}),
            ),
        )
    });
    fixture.broker.wait_for_group(json!({"consumers": 2}));
    fixture.assert_messages_are_consumed();
    for (id, _) in &replicas {
        let path = fixture.instance.get_path(&format!("state/processes/{id}/report.json"));
        wait_until(|| fs::read_to_string(&path).unwrap(), |report| report.contains("\"local_members\":[{"));
    }
    fixture.broker.call("send", json!({"partition": 1, "body": "once"}));
    let hung_id =
        wait_until(|| fs::read_to_string(fixture.instance.get_path("hung")).unwrap_or_default(), |id| !id.is_empty());
    let (hung, healthy) =
        if hung_id.trim() == "one" { (&replicas[0], &replicas[1]) } else { (&replicas[1], &replicas[0]) };

    let output = run_skip(&fixture, server.as_ref(), backend);
    assert!(output.contains(&format!("process {}@", hung.0)), "{output}");
    assert!(!output.contains(&format!("process {}@", healthy.0)), "{output}");
    wait_for_log(&hung.1, &["restarting the child process", " skipped "]);
    wait_until(|| hung.1.list_child_pids().len(), |child_count| *child_count == 2);
    fixture.assert_messages_are_consumed();
    assert_eq!(healthy.1.list_child_pids().len(), 1, "{}", healthy.1.read_log());
}

#[test]
fn kafka_skip_through_the_api_restarts_only_the_hung_replica() {
    skip_restarts_only_the_hung_replica("kafka", Backend::Api);
}

#[test]
#[ignore = "starts four JVMs and waits for RabbitMQ's statistics"]
fn rabbitmq_skip_through_the_state_directory_restarts_only_the_hung_replica() {
    skip_restarts_only_the_hung_replica("rabbitmq", Backend::StateDirectory);
}

#[test]
#[ignore = "starts four JVMs and waits for RocketMQ's first commits"]
fn rocketmq_skip_through_the_store_restarts_only_the_hung_replica() {
    skip_restarts_only_the_hung_replica("rocketmq", Backend::Store);
}

#[test]
fn kafka_skip_runs_on_stall_with_the_owner() {
    let mut fixture = SupervisorFixture::new(BrokerFixture::connect_shared("kafka"), json!({}));
    let name = fixture.broker.name.clone();
    let command = r#"["/bin/sh", "-c", "echo $MQWARDEN_OWNER_CLIENT_ID $MQWARDEN_EVIDENCE >>ran"]"#;
    let server =
        fixture.start_server(&format!("[[rules]]\ngroups = \"{name}\"\nstall_after = \"1h\"\non_stall = {command}"));
    fixture.broker.call("consume", json!({"settings": {"client.id": "worker"}}));
    fixture.broker.call("send", json!({"partition": 0}));
    fixture.broker.wait_for_group(json!({"consumers": 1, "lag": 0}));
    fixture.broker.call("send", json!({"partition": 0, "body": "hang"}));
    assert_contains_all(&run_skip(&fixture, Some(&server), Backend::Api), &["the on_stall command"]);
    let output = wait_until(|| fs::read_to_string(server.get_path("ran")).unwrap_or_default(), |text| !text.is_empty());
    assert_contains_all(&output, &["worker ", &format!("skipped {name}[0] offset 1 in group {name}")]);
}
