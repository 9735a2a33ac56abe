//! The exporters' metrics that come from the collected statistics instead of the scan: partition counts and rates.

use std::{collections::BTreeMap, fmt};

use mqwarden_brokers::statistics::{ClientStatus, RocketMqBroker, Throughput};
use mqwarden_core::Name;
use mqwarden_server::services::metrics::ClusterStatistics;

use super::encoder::{CLUSTER_LABEL, FamilyEncoder, Metric};

const BROKER_METRICS: [Metric<RocketMqBroker>; 2] = [
    ("rocketmq_broker_tps", "Messages that a broker stores per second", |broker| broker.put_rate),
    ("rocketmq_broker_qps", "Messages that a broker delivers per second", |broker| broker.get_rate),
];

const PRODUCER_METRICS: [Metric<Throughput>; 2] = [
    ("rocketmq_producer_tps", "Messages stored in a topic per second", |rates| rates.messages_per_second),
    ("rocketmq_producer_message_size", "Bytes stored in a topic per second", |rates| rates.bytes_per_second),
];

const CONSUMER_METRICS: [Metric<Throughput>; 2] = [
    ("rocketmq_consumer_tps", "Messages delivered to a group per second", |rates| rates.messages_per_second),
    ("rocketmq_consumer_message_size", "Bytes delivered to a group per second", |rates| rates.bytes_per_second),
];

const CLIENT_METRICS: [Metric<ClientStatus>; 6] = [
    ("rocketmq_client_consume_ok_msg_tps", "Messages that a client consumes per second", |status| status.success_rate),
    ("rocketmq_client_consume_fail_msg_tps", "Messages that a client fails per second", |status| status.failure_rate),
    ("rocketmq_client_consume_fail_msg_count", "A client's failures in the last hour", |status| status.failure_count),
    ("rocketmq_client_consume_rt", "A client's mean consume time in milliseconds", |status| status.consume_latency_ms),
    ("rocketmq_client_consumer_pull_tps", "Messages that a client pulls per second", |status| status.pull_rate),
    ("rocketmq_client_consumer_pull_rt", "A client's mean pull time in milliseconds", |status| status.pull_latency_ms),
];

/// Each metric with its keys in the broker's runtime info. RocketMQ 5 corrected the spelling of one key. The value of a
/// `Tps` key has the rates over 10 s, 1 min and 10 min, separated by spaces.
const RUNTIME_METRICS: [(&str, &[&str]); 9] = [
    ("rocketmq_brokeruntime_put_tps10", &["putTps"]),
    ("rocketmq_brokeruntime_getfound_tps10", &["getFoundTps"]),
    ("rocketmq_brokeruntime_getmiss_tps10", &["getMissTps"]),
    ("rocketmq_brokeruntime_gettotal_tps10", &["getTotalTps"]),
    ("rocketmq_brokeruntime_gettransfered_tps10", &["getTransferredTps", "getTransferedTps"]),
    ("rocketmq_brokeruntime_send_threadpoolqueue_headwait_timemills", &["sendThreadPoolQueueHeadWaitTimeMills"]),
    ("rocketmq_brokeruntime_pull_threadpoolqueue_headwait_timemills", &["pullThreadPoolQueueHeadWaitTimeMills"]),
    ("rocketmq_brokeruntime_query_threadpoolqueue_headwait_timemills", &["queryThreadPoolQueueHeadWaitTimeMills"]),
    ("rocketmq_brokeruntime_dispatch_behind_bytes", &["dispatchBehindBytes"]),
];

/// Each metric's suffix with its bucket in `putMessageDistributeTime`, whose value is like `[<=0ms]:12 [0~10ms]:3`.
const PUT_LATENCY_BUCKETS: [(&str, &str); 13] = [
    ("0ms", "[<=0ms]:"),
    ("0to10ms", "[0~10ms]:"),
    ("10to50ms", "[10~50ms]:"),
    ("50to100ms", "[50~100ms]:"),
    ("100to200ms", "[100~200ms]:"),
    ("200to500ms", "[200~500ms]:"),
    ("500to1s", "[500ms~1s]:"),
    ("1to2s", "[1~2s]:"),
    ("2to3s", "[2~3s]:"),
    ("3to4s", "[3~4s]:"),
    ("4to5s", "[4~5s]:"),
    ("5to10s", "[5~10s]:"),
    ("10stomore", "[10s~]:"),
];

pub fn encode_metrics(clusters: &BTreeMap<Name, ClusterStatistics>, encoder: &mut FamilyEncoder) -> fmt::Result {
    let collected = clusters.iter().filter_map(|(name, cluster)| Some((&**name, cluster.brokers.as_deref()?)));
    let topics = collected
        .clone()
        .flat_map(|(cluster, statistics)| statistics.kafka_topics.iter().map(move |topic| (cluster, topic)));
    encoder.encode_family(
        ("kafka_topic_partitions", "Partitions of a topic"),
        topics,
        |samples, (cluster, topic)| {
            samples.encode_sample(
                &[(CLUSTER_LABEL, cluster), ("topic", &topic.name)],
                Some(topic.end_offsets.len() as i64),
            )
        },
    )?;
    let brokers = Vec::from_iter(
        collected
            .flat_map(|(cluster, statistics)| statistics.rocketmq_brokers.iter().map(move |broker| (cluster, broker))),
    );
    encode_broker_rates(&brokers, encoder)?;
    encode_runtime_info(&brokers, encoder)?;
    encode_client_rates(clusters, encoder)
}

fn build_broker_labels<'a>(cluster: &'a str, broker: &'a RocketMqBroker) -> [(&'static str, &'a str); 3] {
    [(CLUSTER_LABEL, cluster), ("cluster", &broker.cluster), ("broker", &broker.name)]
}

fn encode_broker_rates(brokers: &[(&str, &RocketMqBroker)], encoder: &mut FamilyEncoder) -> fmt::Result {
    for (name, help, get_value) in BROKER_METRICS {
        encoder.encode_family((name, help), brokers, |samples, &(cluster, broker)| {
            samples.encode_sample(
                &(build_broker_labels(cluster, broker), [("brokerIP", &*broker.address)]),
                get_value(broker),
            )
        })?;
    }
    for (name, help, get_value) in PRODUCER_METRICS {
        encoder.encode_family((name, help), brokers, |samples, &(cluster, broker)| {
            broker.topics.iter().try_for_each(|topic| {
                let labels = (build_broker_labels(cluster, broker), [("topic", &*topic.name)]);
                samples.encode_sample(&labels, get_value(&topic.throughput))
            })
        })?;
    }
    for (name, help, get_value) in CONSUMER_METRICS {
        encoder.encode_family((name, help), brokers, |samples, &(cluster, broker)| {
            broker.subscriptions.iter().try_for_each(|subscription| {
                let labels = [("topic", &*subscription.topic), ("group", &*subscription.group)];
                samples
                    .encode_sample(&(build_broker_labels(cluster, broker), labels), get_value(&subscription.throughput))
            })
        })?;
    }
    Ok(())
}

fn build_runtime_labels<'a>(cluster: &'a str, broker: &'a RocketMqBroker) -> [(&'static str, &'a str); 6] {
    let get_info = |key: &str| broker.runtime_info.get(key).map_or("", String::as_str);
    [
        (CLUSTER_LABEL, cluster),
        ("cluster", &broker.cluster),
        ("brokerIP", &broker.address),
        ("des", get_info("brokerVersionDesc")),
        ("boottime", get_info("bootTimestamp")),
        ("broker_version", get_info("brokerVersion")),
    ]
}

fn encode_runtime_info(brokers: &[(&str, &RocketMqBroker)], encoder: &mut FamilyEncoder) -> fmt::Result {
    for (name, keys) in RUNTIME_METRICS {
        let help = format!("{} in a broker's runtime info", keys[0]);
        encoder.encode_family((name, &help), brokers, |samples, &(cluster, broker)| {
            let text = keys.iter().find_map(|key| broker.runtime_info.get(*key));
            let value = text.and_then(|text| text.split(' ').next()?.parse::<f64>().ok());
            samples.encode_sample(&build_runtime_labels(cluster, broker), value)
        })?;
    }
    for (suffix, bucket) in PUT_LATENCY_BUCKETS {
        let name = format!("rocketmq_brokeruntime_pmdt_{suffix}");
        encoder.encode_family(
            (&name, "Messages stored with this latency in a minute"),
            brokers,
            |samples, &(cluster, broker)| {
                let text = broker.runtime_info.get("putMessageDistributeTime");
                let count = text.and_then(|text| text.split(' ').find_map(|entry| entry.strip_prefix(bucket)));
                samples.encode_sample(
                    &build_runtime_labels(cluster, broker),
                    count.and_then(|count| count.parse::<f64>().ok()),
                )
            },
        )?;
    }
    Ok(())
}

fn encode_client_rates(clusters: &BTreeMap<Name, ClusterStatistics>, encoder: &mut FamilyEncoder) -> fmt::Result {
    let clients =
        clusters.iter().flat_map(|(name, cluster)| cluster.clients.iter().map(move |client| (&**name, client)));
    for (name, help, get_value) in CLIENT_METRICS {
        encoder.encode_family((name, help), clients.clone(), |samples, (cluster, client)| {
            let member = &client.member;
            let address = member.port.map_or_else(|| member.host.clone(), |port| format!("{}:{port}", member.host));
            let labels = [
                (CLUSTER_LABEL, cluster),
                ("clientAddr", &*address),
                ("clientId", &*member.client_id),
                ("group", &*client.group),
                ("topic", &*client.topic),
            ];
            samples.encode_sample(&labels, get_value(&client.status))
        })?;
    }
    Ok(())
}
