use std::{
    fs,
    io::{BufRead, BufReader, Read},
    process::Stdio,
};

use mqwarden_lab::kafka::{self, Kafka, Options};

use super::*;

#[test]
fn key_id_filter_and_time_range_are_searched_with_exact_coverage() {
    let mut broker = BrokerFixture::connect_shared("kafka");
    broker.create_topic(&broker.name.clone());
    broker.call("send", json!({"partition": [0, 1, 2], "count": 20, "key": "filler-#", "body": r#"{"order": #}"#}));
    broker.call("publish", json!({"messages": [{"key": "order-1042", "body": r#"{"\u006frder": "1042"}"#}]}));
    let billing = commit_new_group(&mut broker, &[20, 20, 20]);
    let audit = commit_new_group(&mut broker, &[3]);

    // The stock partitioner has chosen the partition, so no other is read.
    let result = find_messages(&broker, &["--key", "order-1042"]);
    let key_partition = result["messages"][0]["partition"].as_i64().unwrap();
    assert_matches_json(
        &result,
        json!({"complete": false, "messages": [{"offset": 20, "groups": {&billing: "waiting"}}]}),
    );
    assert_summary_contains(&result, &["Read 21 message(s), and finished 1 of 3", "not read", "--all-partitions"]);
    let by_filter = find_messages(&broker, &["--filter", "body.order = 1042"]);
    assert_matches_json(&by_filter, json!({"complete": true, "messages": [{"key": "order-1042"}]}));
    let by_id = find_messages(&broker, &["--id", result["messages"][0]["id"].as_str().unwrap()]);
    assert_eq!(list_found_positions(&by_id), [(key_partition, 20)]);

    let result = find_messages(&broker, &["--key", "filler-2", "--all-partitions"]);
    assert_eq!(list_found_positions(&result), [(0, 2), (1, 2), (2, 2)]);
    for message in result["messages"].as_array().unwrap() {
        let audit_state = if message["partition"] == 0 { "consumed" } else { "unknown" };
        assert_eq!(message["groups"], json!({&billing: "consumed", &audit: audit_state}));
    }

    assert_skip_is_reported(&mut broker, "filler-0");

    // After the partition count has changed, a key can be outside its partition. These are in every old partition.
    broker.call("add_partitions", json!({"partitions": 16}));
    let is_in_new_partition = |result: &Value| result["coverage"]["key_partition"]["partition"].as_i64() > Some(2);
    let mut key_indexes = (0..20).cycle();
    let result = wait_until(
        || {
            run_on_topic(&broker, "find", &["--key", &format!("filler-{}", key_indexes.next().unwrap()), "-o", "json"])
                .parse_json()
        },
        |result| is_in_new_partition(result) && result["complete"] == true,
    );
    assert_eq!(list_found_positions(&result).len(), 3);

    // Timestamps are not ordered: the old message follows a new one.
    broker.generate_name();
    broker.create_topic(&broker.name.clone());
    for age_hours in [5, 0, 3, 5, 0] {
        broker.call("send", json!({"key": "k", "age_ms": age_hours * 3_600_000}));
    }
    let result = find_messages(&broker, &["--key", "k", "--since", "4h", "--until", "2h"]);
    assert_eq!(list_found_positions(&result), [(0, 2)]);
    assert_eq!(list_tail_positions(&broker, &["--since", "4h"]), [(0, 1), (0, 2), (0, 3), (0, 4)]);
    broker.call("truncate", json!({"before": 2}));
    let result = find_messages(&broker, &["--key", "absent"]);
    assert_summary_contains(&result, &["Found 0", "0 [2..4]", "Retention has deleted earlier messages", "0 [2] (20"]);
    let result = find_messages(&broker, &["--key", "k", "--limit", "1"]);
    assert_matches_json(&result, json!({"complete": false, "messages": [{"offset": 2}]}));
    assert_summary_contains(&result, &["not read, by partition: 0 [3..4]", "limit of 1"]);

    let output = run_on_topic(&broker, "tail", &["--partition", "0", "--offset", "1"]);
    assert_contains_all(&output.stderr, &["offsets 1 to 1 have been deleted", "3 of 3 message(s)"]);
    run_on_topic(&broker, "tail", &["--offset", "1"]).assert_failure(64, &["--partition 0"]);
    run_on_topic(&broker, "tail", &["--partition", "0", "--offset", "9"]).assert_failure(64, &["past the end"]);
    let printed = output.stdout + &run_on_topic(&broker, "find", &["--key", "k"]).assert_success();
    assert_lines_are_valid_input(&broker, &printed, 6);
    run_disrupted_search(&mut broker, |pid| mqwarden_lab::process::signal_process(pid, Signal::INT).unwrap())
        .assert_failure(130, &["cancelled"]);

    broker.generate_name();
    run_on_topic(&broker, "find", &["--key", "k"]).assert_failure(69, &["could not be read", "does not exist"]);
}

fn assert_lines_are_valid_input(broker: &BrokerFixture, printed: &str, line_count: usize) {
    let instance = InstanceFixture::new(&(broker.format_section("trade") + "[outboxes.web]\ncluster = \"trade\"\n"));
    fs::write(instance.get_path("lines.jsonl"), printed).unwrap();
    let sent = instance.run_cli(&["send", "web", "--file", "lines.jsonl"]).assert_success();
    assert_contains_all(&sent, &[&format!("{line_count} message(s) sent")]);
    let input = fs::File::open(instance.get_path("lines.jsonl")).unwrap();
    let output = run_command(instance.build_command(&["filter", "test", "key = 'k'"]).stdin(input));
    assert_eq!(output.assert_success(), printed);
}

/// Searches for 6,000 messages in partition 1, and calls `disrupt` with the process id during the search. The first
/// page exceeds the pipe's capacity, so the search cannot end earlier. Asserts that the unread offsets are reported.
fn run_disrupted_search(broker: &mut BrokerFixture, disrupt: impl FnOnce(i32)) -> CommandOutput {
    broker.call("send", json!({"partition": 1, "count": 6000, "key": "bulk", "size": 200}));
    let state_directory = mqwarden_lab::create_temp_directory("find").unwrap();
    let mut command = broker.target.build_command("find");
    command.args(["--topic", &broker.name, "--key", "bulk", "--limit", "6000"]);
    command.env("MQWARDEN_STATE_DIR", state_directory.path());
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut reader = BufReader::new(child.stdout.take().unwrap());
    let mut stdout = String::new();
    reader.read_line(&mut stdout).unwrap();
    disrupt(child.id() as i32);
    reader.read_to_string(&mut stdout).unwrap();
    let output = child.wait_with_output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    let unread_line = stderr.lines().find(|line| line.starts_with("Offsets not read")).unwrap_or(&stderr);
    assert_contains_all(unread_line, &[&format!("1 [{}..5999]", stdout.lines().count())]);
    CommandOutput { status: output.status.code().unwrap(), stdout, stderr }
}

#[test]
#[ignore = "starts a broker, and waits for two request timeouts"]
fn leader_that_stops_responding_ends_the_search_with_its_coverage() {
    let port = find_free_port();
    let proxy = FaultProxy::start(port).unwrap();
    let options = Options { proxy_ports: Some((port, proxy.port)), ..get_lab().versions.kafka_options() };
    let cluster = Kafka::start(options).unwrap();
    let client = kafka::start_client(cluster.port).unwrap();
    let mut broker = BrokerFixture::new(client, BrokerTarget::new("kafka", proxy.port));
    broker.create_topic(&broker.name.clone());
    run_disrupted_search(&mut broker, |_| proxy.set_blackhole(true))
        .assert_failure(69, &["Partition(s) 1 could not be read", "timed out"]);
}
