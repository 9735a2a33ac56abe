//! The metrics of the brokers' dead-letter topics and queues.

use std::{fmt, sync::Arc};

use mqwarden_core::{dead_letter_source::DeadLetterSource, report::ClusterReport};
use prometheus_client::metrics::MetricType;

use super::encoder::{FamilyEncoder, Metric};

const SOURCE_GAUGES: [Metric<DeadLetterSource>; 2] = [
    ("mqwarden_dead_letters_depth", "Messages that a dead-letter topic or queue retains", |source| {
        Some(source.depth? as f64)
    }),
    ("mqwarden_dead_letters_pending", "Dead letters that were not redriven, dropped or consumed", |source| {
        Some(source.pending_count? as f64)
    }),
];

const SOURCE_COUNTERS: [Metric<DeadLetterSource>; 1] =
    [("mqwarden_dead_letters_arrived", "Dead letters that have arrived since the first scan", |source| {
        source.depth.map(|_| source.arrival_count as f64)
    })];

pub fn encode_metrics(reports: &[Arc<ClusterReport>], encoder: &mut FamilyEncoder) -> fmt::Result {
    let clusters = reports.iter().filter(|report| report.get_subject().is_cluster());
    encoder.encode_family(
        ("mqwarden_dead_letters_complete", "Whether the last scan could list every dead-letter topic or queue"),
        clusters,
        |samples, report| {
            samples.encode_sample(&[("cluster", &*report.name)], Some(i64::from(report.dead_letters.error.is_none())))
        },
    )?;
    for (metric_type, metrics) in [(MetricType::Gauge, &SOURCE_GAUGES[..]), (MetricType::Counter, &SOURCE_COUNTERS[..])]
    {
        for &(name, help, get_value) in metrics {
            let sources = reports
                .iter()
                .flat_map(|report| report.dead_letters.sources.iter().map(|source| (&*report.name, source)));
            encoder.encode_typed_family((name, help), metric_type, sources, |samples, (cluster, source)| {
                samples.encode_sample(&[("cluster", cluster), ("name", &source.name)], get_value(source))
            })?;
        }
    }
    Ok(())
}
