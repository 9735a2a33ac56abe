//! The kinds of query that dashboards for kafka_exporter and rocketmq-exporter make.

use std::{ops::RangeInclusive, time::Instant};

use mqwarden_lab::external_services::{self, ExternalService};

use super::{PUBLIC_URL, create_token};
use crate::support::*;

struct Prometheus {
    port: u16,
    _server: ExternalService,
}

impl Prometheus {
    fn start(target_port: u16, token: Option<&str>) -> Self {
        let port = find_free_port();
        Self { port, _server: external_services::start_prometheus(port, target_port, token).unwrap() }
    }

    /// Returns the value of each series that `expression` yields.
    fn query(&self, expression: &str) -> Vec<f64> {
        let request = mqwarden_lab::build_http_client().get(format!("http://127.0.0.1:{}/api/v1/query", self.port));
        let text = request.query("query", expression).call().unwrap().body_mut().read_to_string().unwrap();
        let response: Value = serde_json::from_str(&text).unwrap();
        let series = response["data"]["result"].as_array().unwrap_or_else(|| panic!("{expression}: {text}"));
        series.iter().map(|series| series["value"][1].as_str().unwrap().parse().unwrap()).collect()
    }

    /// Waits until `expression` yields one series, with a value in `expected`.
    #[track_caller]
    fn wait_for_range(&self, expression: &str, expected: RangeInclusive<f64>) {
        let is_expected = |values: &[f64]| matches!(values, [value] if expected.contains(value));
        wait_until(|| (expression, self.query(expression)), |(_, values)| is_expected(values));
    }

    #[track_caller]
    fn wait_for_value(&self, expression: &str, expected: f64) {
        self.wait_for_range(expression, expected..=expected);
    }
}

fn format_cluster(broker: &BrokerFixture) -> String {
    broker.target.format_section("trade").replace("500ms", "2s")
}

#[test]
fn kafka_queries_cover_topics_with_and_without_consumers() {
    let mut broker = BrokerFixture::connect_shared("kafka");
    let consumed_topic = broker.name.clone();
    let unconsumed_topic = make_unique_name("t");
    broker.call("create", json!({"partitions": 3}));
    broker.call("create", json!({"topic": unconsumed_topic, "partitions": 2}));
    broker.call("send", json!({"topic": [&consumed_topic, &unconsumed_topic], "partition": [0, 1], "count": 10}));
    broker.commit_offsets(&[4, 10, 0]);
    let instance = InstanceFixture::start_new(&format!("{ADMIN_CONFIG}{PUBLIC_URL}{}", format_cluster(&broker)));
    let prometheus = Prometheus::start(instance.port, Some(&create_token(&instance, "prometheus", "viewer", "")));
    let consumed = format!("{{topic='{consumed_topic}'}}");
    let unconsumed = format!("{{topic='{unconsumed_topic}'}}");

    prometheus.wait_for_value(&format!("kafka_topic_partitions{consumed}"), 3.0);
    prometheus.wait_for_value(&format!("kafka_topic_partitions{unconsumed}"), 2.0);
    prometheus.wait_for_value(&format!("count(kafka_topic_partition_current_offset{unconsumed})"), 2.0);
    prometheus.wait_for_value(&format!("sum by (consumergroup) (kafka_consumergroup_lag{consumed})"), 6.0);

    broker.call("send", json!({"topic": [&consumed_topic, &unconsumed_topic], "partition": [1], "count": 30}));
    broker.commit_offsets(&[10, 25, 0]);
    for (series, expected_increase) in [
        (format!("kafka_topic_partition_current_offset{consumed}"), 30.0),
        (format!("kafka_topic_partition_current_offset{unconsumed}"), 30.0),
        (format!("kafka_consumergroup_current_offset{consumed}"), 21.0),
    ] {
        // Unlike `delta`, this does not extrapolate.
        prometheus.wait_for_value(&format!("sum({series} - min_over_time({series}[10m]))"), expected_increase);
    }
    prometheus.wait_for_value(&format!("sum by (consumergroup) (kafka_consumergroup_lag{consumed})"), 15.0);
}

/// RocketMQ divides a count by the time that its samples span, which grows from 10 s to 60 s, or more under load.
fn get_rate_range(message_count: u32) -> RangeInclusive<f64> {
    f64::from(message_count) / 90.0..=f64::from(message_count) / 5.0
}

#[test]
fn rocketmq_queries_return_lag_delay_and_rates() {
    const MESSAGE_COUNT: u32 = 200;
    const UNCONSUMED_MESSAGE_COUNT: u32 = 10;
    let mut broker = BrokerFixture::connect_shared("rocketmq");
    let metrics_port = find_free_port();
    let config = format!("{PUBLIC_URL}metrics_listen = \"127.0.0.1:{metrics_port}\"\n{}", format_cluster(&broker));
    let _instance = InstanceFixture::start_new(&config);
    let prometheus = Prometheus::start(metrics_port, None);
    let topic = broker.name.clone();
    let unconsumed_topic = make_unique_name("t");
    let offline_group = make_unique_name("g");
    broker.call("create", json!({}));
    broker.call("create", json!({"topic": unconsumed_topic}));
    broker.call("consume", json!({}));
    let sent_at = Instant::now();
    broker.call("send", json!({"count": MESSAGE_COUNT, "size": 1000}));
    broker.call("send", json!({"topic": unconsumed_topic, "count": UNCONSUMED_MESSAGE_COUNT}));
    broker.call("group", json!({"group": offline_group}));
    let commit = json!({"topic": topic, "group": offline_group, "offsets": [50]});
    wait_until(|| broker.client.try_call("commit", commit.clone()), Result::is_ok).unwrap();

    let broker_labels = "cluster='lab', broker='broker-a'";
    let produced = format!("{{{broker_labels}, topic='{topic}'}}");
    let unconsumed = format!("{{{broker_labels}, topic='{unconsumed_topic}'}}");
    let online = format!("{{topic='{topic}', group='{topic}'}}");
    let offline = format!("{{topic='{topic}', group='{offline_group}'}}");
    for (group, expected_lag) in [(&online, 0.0), (&offline, 150.0)] {
        let difference = format!("sum(rocketmq_producer_offset{produced}) - sum(rocketmq_consumer_offset{group})");
        prometheus.wait_for_value(&difference, expected_lag);
        prometheus.wait_for_value(&format!("sum(rocketmq_group_diff{group})"), expected_lag);
    }
    prometheus.wait_for_value(&format!("rocketmq_producer_offset{unconsumed}"), UNCONSUMED_MESSAGE_COUNT.into());
    prometheus.wait_for_value(&format!("rocketmq_consumer_tps{offline}"), 0.0);

    for (series, message_count) in [
        (format!("rocketmq_producer_tps{produced}"), MESSAGE_COUNT),
        (format!("rocketmq_producer_tps{unconsumed}"), UNCONSUMED_MESSAGE_COUNT),
        (format!("rocketmq_consumer_tps{online}"), MESSAGE_COUNT),
        (format!("rocketmq_client_consume_ok_msg_tps{online}"), MESSAGE_COUNT),
    ] {
        prometheus.wait_for_range(&format!("max_over_time({series}[10m])"), get_rate_range(message_count));
    }
    // A stored message is its body of 1,000 bytes and a few hundred bytes of headers.
    for (role, labels) in [("producer", &produced), ("consumer", &online)] {
        let message_size = format!("rocketmq_{role}_message_size{labels} / (rocketmq_{role}_tps{labels} > 0)");
        prometheus.wait_for_range(&format!("quantile_over_time(0.5, ({message_size})[10m:1s])"), 1000.0..=1600.0);
    }
    // Other tests add to the shared broker's totals.
    for name in ["rocketmq_broker_tps", "rocketmq_broker_qps"] {
        let min_rate = *get_rate_range(MESSAGE_COUNT).start();
        prometheus.wait_for_range(&format!("max_over_time({name}{{{broker_labels}}}[10m])"), min_rate..=f64::MAX);
    }
    for (name_pattern, expected_count) in [(".+_tps10", 5.0), (".+_headwait_timemills", 3.0), ("pmdt_.+", 13.0)] {
        let series = format!("{{__name__=~'rocketmq_brokeruntime_{name_pattern}', cluster='lab'}}");
        prometheus.wait_for_value(&format!("count({series})"), expected_count);
    }

    let delay = "rocketmq_group_get_latency_by_storetime";
    prometheus.wait_for_value(&format!("{delay}{online}"), 0.0);
    prometheus.wait_for_range(&format!("{delay}{offline}"), 1000.0..=f64::MAX);
    let delay_ms = prometheus.query(&format!("{delay}{offline}"))[0];
    assert!(delay_ms <= sent_at.elapsed().as_millis() as f64 + 1000.0, "{delay_ms}");
}
