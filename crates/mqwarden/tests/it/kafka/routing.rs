//! Routes on the shared broker: record fidelity, truncated and re-created topics, and memory use.

use mqwarden_lab::Endpoint;

use super::fixture::*;
use crate::support::*;

const HOUR_MS: i64 = 3_600_000;

fn build_endpoint_instance(broker: &BrokerFixture, start: &str, endpoint: &Endpoint) -> InstanceFixture {
    let route = format_route("copy", &broker.name, start, &format_url_destination(endpoint));
    InstanceFixture::new(&format!("{ADMIN_CONFIG}{}{route}", broker.format_section("source")))
}

#[test]
fn record_timestamp_headers_and_size_are_preserved() {
    let mut broker = BrokerFixture::connect_shared("kafka");
    let mut config = format!("{ADMIN_CONFIG}{}", broker.format_section("source"));
    let headers = json!({
        "null": null, "empty": "", "mqwarden-priority": "7", "mqwarden-expiration": "60000", "mqwarden-group": "g",
    });
    // Each target's configuration, and whether its records can hold a current and a day-old timestamp.
    let cases = [
        (json!({}), [true, true]),
        (json!({get_max_age_config(): HOUR_MS}), [true, false]),
        (json!({"retention.ms": HOUR_MS}), [true, false]),
        (json!({"message.timestamp.type": "LogAppendTime"}), [false, false]),
    ]
    .map(|(configs, holds_timestamps)| {
        (make_unique_name("source"), make_unique_name("target"), configs, holds_timestamps)
    });
    for (source, target, configs, _) in &cases {
        create_topic(&mut broker, source, json!({}));
        create_topic(&mut broker, target, json!({"configs": configs}));
        for age_ms in [1000, 24 * HOUR_MS] {
            broker.call("send", json!({"topic": source, "age_ms": age_ms, "headers": headers}));
        }
        config += &format_route(source, source, "earliest", &format_topic_destination("source", target));
    }
    let settings = json!({"compression.type": "zstd", "max.request.size": 5_000_000});
    broker.call("send", json!({"topic": cases[0].0, "size": 3_000_000, "random_bytes": 300_000, "settings": settings}));
    let _instance = InstanceFixture::start_new(&config);

    for (source, target, configs, holds_timestamps) in &cases {
        let originals = read_records(&mut broker, source, 2);
        let copies = read_records(&mut broker, target, 2);
        for (index, holds_timestamp) in holds_timestamps.iter().enumerate() {
            let timestamp = &originals[index]["properties"]["(timestamp)"];
            let copy = &copies[index]["properties"];
            let mut expected = headers.clone();
            expected["null"] = "(null)".into();
            assert_matches_json(copy, expected);
            assert_eq!(copy["(timestamp)"] == *timestamp, *holds_timestamp, "{configs}: {copy}");
            assert_eq!(copy.get("mqwarden-timestamp"), (!holds_timestamp).then_some(timestamp), "{configs}: {copy}");
        }
    }
    assert_eq!(read_records(&mut broker, &cases[0].1, 3)[2]["size"], 3_000_000);
}

#[test]
fn recreated_topic_is_read_from_its_start() {
    let mut broker = BrokerFixture::connect_shared("kafka");
    let topic = broker.name.clone();
    let endpoint = Endpoint::start(|_| 200).unwrap();
    create_topic(&mut broker, &topic, json!({}));
    let mut instance = build_endpoint_instance(&broker, "latest", &endpoint);
    instance.start();
    broker.wait_for_group(json!({"consumers": 1, "lag": 0}));
    send_series(&mut broker, &topic, "first", 100);
    broker.wait_for_group(json!({"partitions": [{"committed": 100}]}));

    // The instance is suspended until the new topic has grown past the old offset.
    instance.send_signal(Signal::STOP);
    broker.call("delete_topic", json!({}));
    create_topic(&mut broker, &topic, json!({}));
    send_series(&mut broker, &topic, "second", 300);
    instance.send_signal(Signal::CONT);
    assert_eq!(wait_for_bodies(&endpoint, 400), [build_series("first", 100), build_series("second", 300)].concat());
    instance.wait_for_log("the topic was re-created; expected offset 100, resumed at 0");
    broker.wait_for_group(json!({"partitions": [{"committed": 300}]}));
}

#[test]
fn topic_recreated_while_route_is_stopped_is_read_from_its_start() {
    let mut broker = BrokerFixture::connect_shared("kafka");
    let topic = broker.name.clone();
    let endpoint = Endpoint::start(|_| 200).unwrap();
    create_topic(&mut broker, &topic, json!({}));
    let mut instance = build_endpoint_instance(&broker, "latest", &endpoint);
    instance.start();
    broker.wait_for_group(json!({"consumers": 1, "lag": 0}));
    instance.stop();
    broker.call("delete_topic", json!({}));
    create_topic(&mut broker, &topic, json!({}));
    send_series(&mut broker, &topic, "m", 50);
    instance.start();
    assert_eq!(wait_for_bodies(&endpoint, 50), build_series("m", 50));
    instance.wait_for_log("the topic was re-created");
}

#[test]
fn commit_before_log_start_resumes_at_start() {
    let mut broker = BrokerFixture::connect_shared("kafka");
    let topic = broker.name.clone();
    let endpoint = Endpoint::start(|_| 200).unwrap();
    create_topic(&mut broker, &topic, json!({}));
    send_series(&mut broker, &topic, "m", 1000);
    broker.commit_offsets(&[100]);
    broker.call("truncate", json!({"before": 900}));
    let mut instance = build_endpoint_instance(&broker, "latest", &endpoint);
    instance.start();
    assert_eq!(wait_for_bodies(&endpoint, 100), build_series("m", 1000)[900..]);
    instance.wait_for_log("expected offset 100, resumed at 900; lost: 800");
    broker.wait_for_group(json!({"partitions": [{"committed": 1000}]}));
}

#[test]
fn tiny_compressed_records_use_bounded_memory() {
    let mut broker = BrokerFixture::connect_shared("kafka");
    let topic = broker.name.clone();
    let endpoint = Endpoint::start(|_| 503).unwrap();
    create_topic(&mut broker, &topic, json!({}));
    let settings = json!({"compression.type": "zstd", "batch.size": 900_000, "linger.ms": 1000});
    broker.call("send", json!({"body": "12345678", "count": 600_000, "settings": settings}));
    let mut instance = build_endpoint_instance(&broker, "earliest", &endpoint);
    instance.start();
    wait_until(|| endpoint.requests().len(), |request_count| *request_count > 0);
    let read_count = instance.wait_for_stable_read_count("source");
    let peak_kib = instance.read_memory_kib("VmHWM");
    println!("{read_count} messages read, peak resident size {peak_kib} KiB");
    assert!(read_count < 20_000, "{read_count} messages are buffered");
    assert!(peak_kib < 150_000, "peak resident size is {peak_kib} KiB");
}
