//! Helpers for encoding metric families, shared by the native metrics and the exporter-compatible ones.

use std::{fmt, sync::Arc};

use mqwarden_core::report::{ClusterReport, GroupReport};
use prometheus_client::{
    encoding::{DescriptorEncoder, EncodeGaugeValue, EncodeLabelSet, MetricEncoder},
    metrics::MetricType,
};

/// The label for the configured cluster name on exporter-compatible metrics, where `cluster` is RocketMQ's broker
/// cluster.
pub const CLUSTER_LABEL: &str = "mqwarden_cluster";

/// A metric's name, its help text, and a function that returns its value if it is known.
pub type Metric<T> = (&'static str, &'static str, fn(&T) -> Option<f64>);

pub struct FamilyEncoder<'a>(DescriptorEncoder<'a>);

pub struct SampleEncoder<'a>(MetricEncoder<'a>);

impl<'a> FamilyEncoder<'a> {
    pub fn new(encoder: DescriptorEncoder<'a>) -> Self {
        Self(encoder)
    }

    /// Encodes a gauge without labels whose value is 1 if `is_set` and 0 otherwise.
    pub fn encode_flag(&mut self, name: &str, help: &str, is_set: bool) -> fmt::Result {
        self.0.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&i64::from(is_set))
    }

    /// Calls `encode_typed_family` for a gauge.
    pub fn encode_family<T>(
        &mut self,
        name_and_help: (&str, &str),
        items: impl IntoIterator<Item = T>,
        encode_item: impl FnMut(&mut SampleEncoder, T) -> fmt::Result,
    ) -> fmt::Result {
        self.encode_typed_family(name_and_help, MetricType::Gauge, items, encode_item)
    }

    /// Encodes a family with the samples that `encode_item` writes for each of `items`. Writes nothing if `items` is
    /// empty.
    pub fn encode_typed_family<T>(
        &mut self,
        (name, help): (&str, &str),
        metric_type: MetricType,
        items: impl IntoIterator<Item = T>,
        mut encode_item: impl FnMut(&mut SampleEncoder, T) -> fmt::Result,
    ) -> fmt::Result {
        let mut items = items.into_iter().peekable();
        if items.peek().is_none() {
            return Ok(());
        }
        let mut samples = SampleEncoder(self.0.encode_descriptor(name, help, None, metric_type)?);
        items.try_for_each(|item| encode_item(&mut samples, item))
    }
}

impl SampleEncoder<'_> {
    /// Writes nothing if `value` is `None`.
    pub fn encode_sample(&mut self, labels: &impl EncodeLabelSet, value: Option<impl EncodeGaugeValue>) -> fmt::Result {
        value.map_or(Ok(()), |value| self.0.encode_family(labels)?.encode_gauge(&value))
    }
}

pub fn iter_groups<'a>(
    reports: impl Iterator<Item = &'a Arc<ClusterReport>> + Clone,
) -> impl Iterator<Item = (&'a ClusterReport, &'a GroupReport)> + Clone {
    reports.flat_map(|report| report.groups.iter().map(move |group| (&**report, group)))
}
