//! A route's position in a queue after a reset, a re-created topic, expiry and a broker's crash.

use std::time::SystemTime;

use mqwarden_lab::{Endpoint, rocketmq::Options};

use super::{cluster::start_cluster, fixture::*};
use crate::support::*;

fn start_route(broker: &BrokerFixture) -> (InstanceFixture, Endpoint) {
    let endpoint = Endpoint::start(|_| 200).unwrap();
    (InstanceFixture::start_new(&(format_cluster(broker) + &format_route(broker, "earliest", &endpoint))), endpoint)
}

#[test]
fn offset_reset_redelivers_only_messages_after_timestamp() {
    let mut broker = BrokerFixture::connect_shared("rocketmq");
    create_single_queue_topic(&mut broker);
    send_numbered_messages(&mut broker, "old", 100);
    // The delay is the input: it separates the store times of the two series.
    sleep(Duration::from_millis(50));
    let timestamp = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
    send_numbered_messages(&mut broker, "new", 10);
    let (instance, endpoint) = start_route(&broker);
    wait_for_deliveries(&endpoint, &[("old", 100), ("new", 10)]);
    broker.wait_for_group(json!({"lag": 0}));
    // 4.9 chooses the nearest message, which may precede the timestamp.
    let offset = broker.call("reset", json!({"timestamp": timestamp}))[0].as_u64().unwrap() as usize;
    assert!((99..=100).contains(&offset), "{offset}");
    wait_for_deliveries(&endpoint, &[("old", 200 - offset), ("new", 20)]);
    broker.wait_for_group(json!({"lag": 0}));
    assert!(!instance.read_log().contains("data loss"));
}

#[test]
fn recreated_topic_is_read_from_start_even_if_end_offset_exceeds_commit() {
    let mut broker = BrokerFixture::connect_shared("rocketmq");
    create_single_queue_topic(&mut broker);
    send_numbered_messages(&mut broker, "old", 20);
    let (instance, endpoint) = start_route(&broker);
    wait_for_deliveries(&endpoint, &[("old", 20)]);
    instance.send_signal(Signal::STOP);
    broker.call("delete_topic", json!({}));
    create_single_queue_topic(&mut broker);
    send_numbered_messages(&mut broker, "new", 60);
    instance.send_signal(Signal::CONT);
    wait_for_deliveries(&endpoint, &[("old", 20), ("new", 60)]);
    assert_contains_all(&wait_for_gap(&instance, &broker), &["the topic was re-created"]);
    broker.wait_for_group(json!({"lag": 0}));
}

#[test]
#[ignore = "restarts a private broker"]
fn broker_crash_that_loses_commits_causes_no_duplicates() {
    let settings = "flushConsumerOffsetInterval=3600000".to_owned();
    let (mut cluster, mut broker) =
        start_cluster(Options { settings, ..get_lab().versions.rocketmq_options() }, &[], &[]);
    create_single_queue_topic(&mut broker);
    let (_instance, endpoint) = start_route(&broker);
    send_numbered_messages(&mut broker, "before", 100);
    wait_for_deliveries(&endpoint, &[("before", 100)]);
    cluster.brokers[0].process = None;
    cluster.start_broker(0).unwrap();
    broker.read_messages(&broker.name.clone(), 100);
    send_numbered_messages(&mut broker, "after", 10);
    broker.wait_for_group(json!({"lag": 0, "consumers": 1}));
    wait_for_deliveries(&endpoint, &[("before", 100), ("after", 10)]);
}

#[test]
#[ignore = "a broker deletes no file in its first minute"]
fn messages_that_expired_unread_are_reported_with_their_count() {
    let hours = Vec::from_iter((0..24).map(|hour| format!("{hour:02}"))).join(";");
    let settings =
        format!("mappedFileSizeCommitLog=1048576\nfileReservedTime=0\ncleanResourceInterval=1000\ndeleteWhen={hours}");
    let (_cluster, mut broker) = start_cluster(Options { settings, ..get_lab().versions.rocketmq_options() }, &[], &[]);
    create_single_queue_topic(&mut broker);
    broker.call("send", json!({"body": "m-#", "count": 400, "size": 3000}));
    broker.commit_offsets(&[10]);
    let list_readable_numbers = || {
        let messages = broker.call("read", json!({}));
        let bodies = messages.as_array().unwrap().iter().map(|message| message["body"].as_str().unwrap());
        Vec::from_iter(bodies.map(|body| body.trim()["m-".len()..].parse::<usize>().unwrap()))
    };
    // A read that overlaps the deletion returns some deleted messages, so wait for one that starts after it.
    let mut numbers = wait_until(list_readable_numbers, |numbers| numbers.first() > Some(&0));
    // Until it corrects the queue's minimum offset, the broker returns the first remaining message for offset 0 too.
    numbers.dedup();
    let remaining_count = numbers.len();
    assert_eq!(numbers, Vec::from_iter(400 - remaining_count..400));
    let (instance, endpoint) = start_route(&broker);
    wait_for_deliveries(&endpoint, &[("m", remaining_count)]);
    assert_contains_all(
        &wait_for_gap(&instance, &broker),
        &["expected offset 10,", &format!("lost: {}", 390 - remaining_count)],
    );
    broker.wait_for_group(json!({"lag": 0}));
}

#[test]
#[ignore = "sends and reads 300 MB"]
fn backlog_of_highly_compressed_messages_takes_bounded_memory() {
    let mut broker = BrokerFixture::connect_shared("rocketmq");
    create_single_queue_topic(&mut broker);
    // The client compresses each to about 3 kB, so that one read inflates to 300 MB.
    broker.call("send", json!({"key": "k", "count": 100, "size": 3_000_000}));
    let destination = format!("to = {{ url = \"http://127.0.0.1:{}/\" }}", find_free_port());
    let source = crate::routes::format_source(&broker, &broker.name, "earliest");
    let instance =
        InstanceFixture::start_new(&format!("{}[routes.hook]\n{source}{destination}", format_cluster(&broker)));
    instance.wait_for_stable_read_count("rocketmq");
    let peak_kib = instance.read_memory_kib("VmHWM");
    println!("peak resident size: {peak_kib} KiB");
    assert!(peak_kib < 200_000, "peak resident size is {peak_kib} KiB");
}

#[test]
fn every_queue_is_read_when_there_are_more_queues_than_buffers() {
    let mut broker = BrokerFixture::connect_shared("rocketmq");
    broker.call("create", json!({"partitions": 64}));
    broker.read_messages(&broker.name.clone(), 0);
    let (_instance, endpoint) = start_route(&broker);
    broker.wait_for_group(json!({"consumers": 1, "lag": 0}));
    // One batch for each queue, sent concurrently.
    let messages = Vec::from_iter((0..640).map(|index| json!({"key": format!("k{index}"), "body": "m"})));
    broker.call("publish", json!({"messages": messages}));
    wait_for_deliveries(&endpoint, &[("m", 640)]);
    broker.wait_for_group(json!({"lag": 0}));
}

#[test]
fn topic_recreated_during_stop_is_not_skipped_by_route_that_starts_at_latest() {
    let mut broker = BrokerFixture::connect_shared("rocketmq");
    create_single_queue_topic(&mut broker);
    let endpoint = Endpoint::start(|_| 200).unwrap();
    let mut instance =
        InstanceFixture::start_new(&(format_cluster(&broker) + &format_route(&broker, "latest", &endpoint)));
    broker.wait_for_group(json!({"consumers": 1, "lag": 0}));
    send_numbered_messages(&mut broker, "old", 20);
    wait_for_deliveries(&endpoint, &[("old", 20)]);
    instance.stop();
    broker.call("delete_topic", json!({}));
    create_single_queue_topic(&mut broker);
    send_numbered_messages(&mut broker, "new", 10);
    instance.start();
    wait_for_deliveries(&endpoint, &[("old", 20), ("new", 10)]);
    // 4.9 retains the commit of a deleted topic, so there the gap is reported as a truncation.
    wait_for_gap(&instance, &broker);
}
