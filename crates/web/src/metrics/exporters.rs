//! The lag metrics of kafka_exporter and rocketmq-exporter, with the same names and semantics, so that existing
//! dashboards keep working. Their lag is the difference of two offsets, which can include messages that are not
//! deliverable.

use std::{
    collections::{BTreeMap, HashSet},
    fmt,
    sync::Arc,
};

use mqwarden_brokers::statistics::Statistics;
use mqwarden_core::{
    Name,
    report::{ClusterReport, GroupReport, PartitionReport},
    snapshot::{BrokerKind, Condition, PartitionRole},
    verdict::VerdictReason,
};
use mqwarden_server::services::metrics::ClusterStatistics;

use super::encoder::{CLUSTER_LABEL, FamilyEncoder, iter_groups};

type StatisticsByCluster = BTreeMap<Name, ClusterStatistics>;

pub fn encode_metrics(
    reports: &[Arc<ClusterReport>],
    statistics: &StatisticsByCluster,
    encoder: &mut FamilyEncoder,
) -> fmt::Result {
    let filter_by_kind = |kind| Vec::from_iter(reports.iter().filter(|report| report.kind == kind).cloned());
    encode_kafka_metrics(&filter_by_kind(BrokerKind::Kafka), statistics, encoder)?;
    encode_rocketmq_metrics(&filter_by_kind(BrokerKind::RocketMq), statistics, encoder)
}

fn find_statistics<'a>(statistics: &'a StatisticsByCluster, report: &ClusterReport) -> Option<&'a Statistics> {
    statistics.get(&report.name)?.brokers.as_deref()
}

fn chunk_by_topic(group: &GroupReport) -> impl Iterator<Item = &[PartitionReport]> + Clone {
    group.partitions.chunk_by(|left, right| left.partition_id.topic == right.partition_id.topic)
}

/// Returns the end offset of every partition that a group consumes, keyed by topic, broker and partition index.
fn collect_end_offsets(report: &ClusterReport) -> BTreeMap<(&str, &str, i32), i64> {
    // Groups on the same topic share `PartitionId` allocations, so deduplicating by pointer avoids most string
    // comparisons.
    let mut seen_partitions = HashSet::new();
    let partitions = report
        .groups
        .iter()
        .flat_map(|group| &group.partitions)
        .filter(|partition| seen_partitions.insert(Arc::as_ptr(&partition.partition_id)));
    partitions
        .filter_map(|partition| {
            let id = &partition.partition_id;
            Some(((&*id.topic, id.broker.as_deref().unwrap_or_default(), id.index?), partition.end?))
        })
        .collect()
}

fn encode_kafka_metrics(
    reports: &[Arc<ClusterReport>],
    statistics: &StatisticsByCluster,
    encoder: &mut FamilyEncoder,
) -> fmt::Result {
    encoder.encode_family(("kafka_brokers", "Brokers in the cluster"), reports, |samples, report| {
        samples.encode_sample(
            &[(CLUSTER_LABEL, &*report.name)],
            Some(report.brokers.len() as i64).filter(|count| *count > 0),
        )
    })?;
    encoder.encode_family(
        ("kafka_topic_partition_current_offset", "End offset of a partition"),
        reports,
        |samples, report| {
            // The scan's end offsets take precedence, since they are consistent with its commits.
            let mut end_offsets = collect_end_offsets(report);
            for topic in find_statistics(statistics, report).into_iter().flat_map(|statistics| &statistics.kafka_topics)
            {
                for (index, end_offset) in (0..).zip(&topic.end_offsets) {
                    if let Some(end_offset) = end_offset {
                        end_offsets.entry((&*topic.name, "", index)).or_insert(*end_offset);
                    }
                }
            }
            end_offsets.into_iter().try_for_each(|((topic, _, index), end)| {
                samples.encode_sample(
                    &([(CLUSTER_LABEL, &*report.name), ("topic", topic)], [("partition", index)]),
                    Some(end),
                )
            })
        },
    )?;
    encoder.encode_family(
        ("kafka_consumergroup_members", "Members of a group"),
        iter_groups(reports.iter()),
        |samples, (report, group)| {
            samples.encode_sample(
                &[(CLUSTER_LABEL, &*report.name), ("consumergroup", &group.summary.name)],
                group.summary.consumer_count,
            )
        },
    )?;

    // For a partition with no committed offset, kafka_exporter reports -1 in both metrics and omits it from both sums.
    type Getter = fn(&PartitionReport, i64) -> Option<i64>;
    let metrics: [(_, _, Getter); 2] = [
        ("kafka_consumergroup_current_offset", "Committed offset of a group", |_, committed| Some(committed)),
        ("kafka_consumergroup_lag", "End offset minus committed offset", |partition, committed| {
            Some(partition.end? - committed)
        }),
    ];
    let topics = iter_groups(reports.iter()).flat_map(|(report, group)| {
        let committed =
            chunk_by_topic(group).filter(|topic| topic.iter().any(|partition| partition.committed.is_some()));
        committed.map(move |topic| {
            (
                [
                    (CLUSTER_LABEL, &*report.name),
                    ("consumergroup", &group.summary.name),
                    ("topic", &topic[0].partition_id.topic),
                ],
                topic,
            )
        })
    });
    for (name, help, get_value) in metrics {
        encoder.encode_family((name, help), topics.clone(), |samples, (labels, topic)| {
            topic.iter().try_for_each(|partition| {
                let value = partition.committed.map_or(Some(-1), |committed| get_value(partition, committed));
                samples
                    .encode_sample(&(labels, [("partition", partition.partition_id.index.unwrap_or_default())]), value)
            })
        })?;
        encoder.encode_family(
            (&format!("{name}_sum"), "The sum over a topic"),
            topics.clone(),
            |samples, (labels, topic)| {
                let values = topic.iter().filter_map(|partition| Some(get_value(partition, partition.committed?)));
                samples.encode_sample(&labels, values.sum::<Option<i64>>())
            },
        )?;
    }
    Ok(())
}

/// The kinds of topic for which rocketmq-exporter has separate metrics.
#[derive(Clone, Copy, PartialEq)]
enum TopicKind {
    Normal,
    Retry,
    DeadLetter,
}

fn classify_topic(topic: &str) -> TopicKind {
    if topic.starts_with("%RETRY%") {
        TopicKind::Retry
    } else if topic.starts_with("%DLQ%") {
        TopicKind::DeadLetter
    } else {
        TopicKind::Normal
    }
}

fn build_broker_labels<'a>(report: &'a ClusterReport, broker: &'a str) -> [(&'static str, &'a str); 3] {
    let cluster = report
        .brokers
        .iter()
        .find(|candidate| *candidate.name == *broker)
        .and_then(|candidate| candidate.cluster.as_deref());
    [(CLUSTER_LABEL, &report.name), ("cluster", cluster.unwrap_or_default()), ("broker", broker)]
}

fn encode_rocketmq_metrics(
    reports: &[Arc<ClusterReport>],
    statistics: &StatisticsByCluster,
    encoder: &mut FamilyEncoder,
) -> fmt::Result {
    for (kind, name) in
        [(TopicKind::Normal, "rocketmq_producer_offset"), (TopicKind::Retry, "rocketmq_topic_retry_offset")]
    {
        encoder.encode_family((name, "Sum of a topic's end offsets on a broker"), reports, |samples, report| {
            let mut sums = BTreeMap::<_, i64>::new();
            for ((topic, broker, _), end) in
                collect_end_offsets(report).into_iter().filter(|((topic, ..), _)| classify_topic(topic) == kind)
            {
                *sums.entry((topic, broker)).or_default() += end;
            }
            let collected = find_statistics(statistics, report).into_iter();
            for broker in collected.flat_map(|statistics| &statistics.rocketmq_brokers) {
                for topic in broker.topics.iter().filter(|topic| classify_topic(&topic.name) == kind) {
                    if let Some(sum) = topic.end_offset_sum {
                        sums.entry((&*topic.name, &*broker.name)).or_insert(sum);
                    }
                }
            }
            sums.into_iter().try_for_each(|((topic, broker), sum)| {
                samples.encode_sample(&(build_broker_labels(report, broker), [("topic", topic)]), Some(sum))
            })
        })?;
    }
    let groups = iter_groups(reports.iter());
    encoder.encode_family(
        ("rocketmq_topic_dlq_offset", "A group's dead letters on a broker"),
        groups.clone(),
        |samples, (report, group)| {
            group.dead_letters.iter().try_for_each(|(broker, count)| {
                let labels = (
                    build_broker_labels(report, broker.as_deref().unwrap_or_default()),
                    [("group", &*group.summary.name)],
                );
                samples.encode_sample(&labels, Some(*count as i64))
            })
        },
    )?;
    encoder.encode_family(
        ("rocketmq_group_count", "Connected consumers"),
        groups.clone(),
        |samples, (report, group)| {
            let hosts = Vec::from_iter(group.members.iter().map(|member| &*member.host)).join(",");
            let ids = Vec::from_iter(group.members.iter().map(|member| &*member.client_id)).join(",");
            samples.encode_sample(
                &[
                    (CLUSTER_LABEL, &*report.name),
                    ("caddr", &hosts),
                    ("localaddr", &ids),
                    ("group", &group.summary.name),
                ],
                group.summary.consumer_count,
            )
        },
    )?;

    // A broker has no offsets for a broadcast group, and omits the topics from which an online group has unsubscribed.
    let clustering_groups =
        groups.filter(|(_, group)| !group.summary.reasons.contains(&VerdictReason::Condition(Condition::Broadcast)));
    let topics = clustering_groups.flat_map(|(report, group)| {
        chunk_by_topic(group)
            .filter(|topic| topic[0].role != PartitionRole::Unsubscribed)
            .map(move |topic| (report, &group.summary, topic))
    });
    for (kind, name) in [
        (TopicKind::Normal, "rocketmq_group_diff"),
        (TopicKind::Retry, "rocketmq_group_retrydiff"),
        (TopicKind::DeadLetter, "rocketmq_group_dlqdiff"),
    ] {
        let topics = topics.clone().filter(|(.., topic)| classify_topic(&topic[0].partition_id.topic) == kind);
        encoder.encode_family(
            (name, "End offsets minus committed offsets, summed over a topic"),
            topics,
            |samples, (report, group, topic)| {
                let labels = [
                    (CLUSTER_LABEL, &*report.name),
                    ("group", &group.name),
                    ("topic", &topic[0].partition_id.topic),
                    ("msgModel", "1"),
                ];
                let difference =
                    topic.iter().map(|queue| Some(queue.end? - queue.committed.unwrap_or(0))).sum::<Option<i64>>();
                samples.encode_sample(
                    &(labels, [("countOfOnlineConsumers", group.consumer_count.unwrap_or(0))]),
                    difference,
                )
            },
        )?;
    }
    type Getter = fn(&[PartitionReport]) -> Option<i64>;
    let metrics: [(_, _, Getter); 2] = [
        ("rocketmq_consumer_offset", "Sum of a group's committed offsets on a broker", |queues| {
            queues.iter().map(|queue| queue.end.map(|_| queue.committed.unwrap_or(0))).sum()
        }),
        (
            "rocketmq_group_get_latency_by_storetime",
            "The age of the oldest waiting message, in milliseconds",
            |queues| {
                let get_age_millis = |queue: &PartitionReport| {
                    queue.age.map(|age| age.as_millis() as i64).or((queue.lag == Some(0)).then_some(0))
                };
                queues.iter().try_fold(0, |max_age, queue| Some(get_age_millis(queue)?.max(max_age)))
            },
        ),
    ];
    for (name, help, get_value) in metrics {
        encoder.encode_family((name, help), topics.clone(), |samples, (report, group, topic)| {
            topic.chunk_by(|left, right| left.partition_id.broker == right.partition_id.broker).try_for_each(|queues| {
                let partition_id = &queues[0].partition_id;
                let value = get_value(queues);
                let labels = [("topic", &*partition_id.topic), ("group", &group.name)];
                samples.encode_sample(
                    &(build_broker_labels(report, partition_id.broker.as_deref().unwrap_or_default()), labels),
                    value,
                )
            })
        })?;
    }
    Ok(())
}
