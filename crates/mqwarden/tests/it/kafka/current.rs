//! The group protocols of Kafka 4.

use crate::support::*;

#[test]
fn kip_848_group_reports_members_owners_and_stalls() {
    let mut broker = BrokerFixture::connect_shared("kafka");
    start_healthy_consumer(&mut broker, 1, json!({"settings": {"group.protocol": "consumer"}}));
    broker.call("send", json!({"body": "hang"}));
    broker.wait_for_group(json!({"consumers": 1, "lag": 1, "partitions": [{"owner": "127.0.0.1"}]}));
    broker.start_watch().wait_for_report(json!({"verdict": "stalled"}));
}

#[test]
fn share_and_streams_groups_report_lag() {
    let mut broker = BrokerFixture::connect_shared("kafka");
    for mode in ["share", "streams"] {
        broker.generate_name();
        broker.call("create", json!({}));
        broker.call("send", json!({}));
        broker.call("consume", json!({"mode": mode}));
        broker.wait_for_group(json!({"verdict": "ok", "consumers": 1, "lag": 0}));
        broker.call("send", json!({"body": "hang", "count": 4}));
        broker
            .wait_for_group(json!({"verdict": "ok", "consumers": 1, "lag": 4, "partitions": [{"owner": "127.0.0.1"}]}));
        broker.start_watch().wait_for_report(json!({"verdict": "stalled"}));
    }
}
