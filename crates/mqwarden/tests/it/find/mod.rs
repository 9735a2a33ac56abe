//! `mqwarden find` and `mqwarden tail`, directly and through a server, on messages from stock producers.

mod console;
mod kafka;
mod rocketmq;
mod server;

use crate::support::*;

/// Runs `subcommand` on the topic of `broker`, with a new state directory unless `flags` name one.
fn run_on_topic(broker: &BrokerFixture, subcommand: &str, flags: &[&str]) -> CommandOutput {
    let state_directory = mqwarden_lab::create_temp_directory("find").unwrap();
    let mut command = broker.target.build_command(subcommand);
    run_command(command.args(["--topic", &broker.name]).args(flags).env("MQWARDEN_STATE_DIR", state_directory.path()))
}

/// Returns the document that a successful `find --output json` prints.
#[track_caller]
fn find_messages(broker: &BrokerFixture, flags: &[&str]) -> Value {
    let output = run_on_topic(broker, "find", &[flags, &["--output", "json"]].concat());
    serde_json::from_str(&output.assert_success()).unwrap()
}

fn parse_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Returns the partition and offset of each of `messages`, sorted.
fn list_positions(messages: &[Value]) -> Vec<(i64, i64)> {
    let get_position = |message: &Value| (message["partition"].as_i64().unwrap(), message["offset"].as_i64().unwrap());
    let mut positions = Vec::from_iter(messages.iter().map(get_position));
    positions.sort_unstable();
    positions
}

fn list_found_positions(result: &Value) -> Vec<(i64, i64)> {
    list_positions(result["messages"].as_array().unwrap())
}

fn list_tail_positions(broker: &BrokerFixture, flags: &[&str]) -> Vec<(i64, i64)> {
    list_positions(&parse_lines(&run_on_topic(broker, "tail", flags).assert_success()))
}

#[track_caller]
fn assert_summary_contains(result: &Value, parts: &[&str]) {
    assert_contains_all(&result["summary"].to_string(), parts);
}

/// Commits `offsets` on the topic of `broker` for a new group, and returns the group's name.
fn commit_new_group(broker: &mut BrokerFixture, offsets: &[i64]) -> String {
    let group = make_unique_name("g");
    if broker.target.kind == "rocketmq" {
        broker.call("group", json!({"group": group}));
    }
    let topic = broker.name.clone();
    broker.call("commit", json!({"group": group, "offsets": offsets, "groups": {&group: {topic: offsets}}}));
    group
}

/// Skips the message at offset 0 of partition 0, which must have `key`, for a new group, and then drops it.
#[track_caller]
fn assert_skip_is_reported(broker: &mut BrokerFixture, key: &str) {
    let group = commit_new_group(broker, &[0]);
    let state_directory = mqwarden_lab::create_temp_directory("find").unwrap();
    let state_flags = ["--state-dir", state_directory.path().to_str().unwrap()];
    let mut skip = build_mqwarden_command();
    skip.args(["group", "skip", &group, &format!("--{}", broker.target.kind), &broker.target.address]);
    run_command(skip.args(["--partition", "0", "--execute"]).args(state_flags)).assert_success();
    let result = find_messages(broker, &[&["--key", key, "--all-partitions"][..], &state_flags].concat());
    let is_skipped = |message: &&Value| message["groups"][&group] == "skipped";
    let skipped = Vec::from_iter(result["messages"].as_array().unwrap().iter().filter(is_skipped).cloned());
    assert_eq!(list_positions(&skipped), [(0, 0)], "{result:#}");
    assert_matches_json(&result["stored"], json!([{"kind": "group", "name": group, "state": "skipped"}]));

    let mut drop_command = broker.target.build_command("dead");
    run_command(drop_command.args(["drop", &group, "--all"]).args(state_flags)).assert_success();
    let result = find_messages(broker, &[&["--key", key, "--all-partitions"][..], &state_flags].concat());
    let is_dropped = |message: &&Value| message["groups"][&group] == "dropped";
    let dropped = Vec::from_iter(result["messages"].as_array().unwrap().iter().filter(is_dropped).cloned());
    assert_eq!(list_positions(&dropped), [(0, 0)], "{result:#}");
}
