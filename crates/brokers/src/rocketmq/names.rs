//! RocketMQ's naming conventions for groups and topics.

use mqwarden_core::dead_letter_source::ROCKETMQ_DEAD_LETTER_PREFIX;

pub const RETRY_PREFIX: &str = "%RETRY%";
pub const DEAD_LETTER_PREFIX: &str = ROCKETMQ_DEAD_LETTER_PREFIX;
/// Every proxy joins this group, which is the only way to detect a proxy from a broker.
pub const PROXY_GROUP: &str = "CID_DefaultHeartBeatSyncerTopic";

const SYSTEM_GROUPS: [&str; 10] = [
    "TOOLS_CONSUMER",
    "FILTERSRV_CONSUMER",
    "SELF_TEST_C_GROUP",
    "SCHEDULE_CONSUMER",
    "__MONITOR_CONSUMER",
    "CID_ONS-HTTP-PROXY",
    "CID_ONSAPI_PULL",
    "CID_ONSAPI_PERMISSION",
    "CID_ONSAPI_OWNER",
    PROXY_GROUP,
];

/// Returns whether `name` is a light message queue (LMQ) or a group for those. A broker's tables list neither.
/// Lite topics, whose names continue with `$`, are subscribed to through a parent topic and are not included.
pub fn is_lmq(name: &str) -> bool {
    name.strip_prefix("%LMQ%").is_some_and(|suffix| !suffix.starts_with('$'))
}

pub fn is_system_group(group: &str) -> bool {
    SYSTEM_GROUPS.contains(&group) || group.starts_with("CID_RMQ_SYS_")
}

/// Returns the possible retry topics of `group`: one for push consumers, and both POP forms for each of `topics`.
pub fn list_retry_topics<'a>(group: &'a str, topics: impl Iterator<Item = &'a str>) -> impl Iterator<Item = String> {
    let pop_topics =
        topics.flat_map(move |topic| ['_', '+'].map(|separator| format!("{RETRY_PREFIX}{group}{separator}{topic}")));
    [format!("{RETRY_PREFIX}{group}")].into_iter().chain(pop_topics)
}
