//! The discovery of the brokers' dead letters, and their incidents.

mod console;
mod kafka;
mod rabbitmq;
mod rocketmq;

use crate::support::*;

/// Returns a config that watches only the groups of `broker`, and notifies `chat`. `rule` extends their rule.
fn format_config(broker: &BrokerFixture, chat: &MockDingTalk, rule: &str) -> String {
    let cluster = broker.format_section("trade").replace("\"2s\"", "\"500ms\"");
    let rules = format_isolation_rules(&broker.name);
    format!(
        "{ADMIN_CONFIG}{cluster}allow_writes = true\n{}{rules}notify = \"ops\"\n{rule}\n",
        chat.format_section("ops")
    )
}

/// Waits until the source `name` in the API matches `expected`.
#[track_caller]
fn wait_for_source(instance: &InstanceFixture, name: &str, expected: Value) {
    let get_source = || {
        let page = instance.call_admin_api("GET", &format!("dead-letter-sources?all=true&q={name}"), Value::Null);
        page["items"].as_array().unwrap().iter().find(|source| source["name"] == name).unwrap_or(&page).clone()
    };
    wait_until(get_source, |source| matches_json(source, &expected));
}
