//! Decides which dead letters a listing or a redrive covers.

use std::collections::BTreeSet;

use mqwarden_api::{
    ServiceError,
    redrives::{RedriveRequest, SourceExtent, SourceKind},
};
use mqwarden_core::redrive::Cause;
use mqwarden_filter::Expression;

use super::{DeadLetter, format_id_prefix};

const MAX_ID_COUNT: usize = 1000;

#[derive(Default)]
pub(super) struct Selector {
    ids: BTreeSet<String>,
    expression: Option<Expression>,
    cause_id: Option<String>,
    /// Causes are identified by their class only.
    pub hides_details: bool,
}

impl Selector {
    pub fn new(ids: &[String], filter: Option<&str>, cause_id: Option<&str>) -> Result<Self, ServiceError> {
        if ids.len() > MAX_ID_COUNT {
            let message = format!("{} ids exceed the maximum of {MAX_ID_COUNT}; use a filter", ids.len());
            return Err(ServiceError::invalid("ids", message));
        }
        Ok(Self {
            ids: ids.iter().map(|id| id.trim().to_owned()).collect(),
            expression: filter.map(str::parse::<Expression>).transpose().map_err(ServiceError::for_field("filter"))?,
            cause_id: cause_id.map(str::to_owned),
            hides_details: false,
        })
    }

    pub fn from_request(request: &RedriveRequest) -> Result<Self, ServiceError> {
        Self::new(&request.ids, request.filter.as_deref(), request.cause.as_deref())
    }

    pub fn selects_all(&self, source: &SourceExtent) -> bool {
        self.ids.is_empty() && self.expression.is_none() && self.cause_id.is_none() && source.group.is_none()
    }

    /// Returns false if no id has the form that a `kind` source gives them.
    pub fn can_select_from(&self, kind: SourceKind) -> bool {
        let has_form = |id: &String| match kind {
            SourceKind::Topic => id.contains('@'),
            _ if id.contains('@') => false,
            SourceKind::Skipped => id.parse::<i64>().is_ok(),
            SourceKind::Collected => id.starts_with('c'),
            SourceKind::Queue => id.starts_with('q'),
        };
        self.ids.is_empty() || self.ids.iter().any(has_form)
    }

    /// Reduces the ranges of `source` to those that contain the ids.
    pub fn narrow_ranges(&self, source: &mut SourceExtent) {
        if self.ids.is_empty() {
            return;
        }
        for range in &mut source.ranges {
            let prefix = format_id_prefix(&source.name, &range.partition);
            let offsets = self.ids.iter().filter_map(|id| id.strip_prefix(&prefix)?.parse::<i64>().ok());
            let offsets = BTreeSet::from_iter(offsets.filter(|offset| (range.start..range.end).contains(offset)));
            // A Kafka transaction marker can follow the message, and is pending until a redrive has read it.
            let marker_count = i64::from(range.partition.broker.is_none());
            range.end = offsets.last().map_or(range.start, |offset| range.end.min(offset + 1 + marker_count));
            range.start = offsets.first().copied().unwrap_or(range.start);
        }
    }

    pub fn format_cause_pattern(&self, cause: &Cause) -> String {
        if self.hides_details { Cause::new(&cause.class, "").format_pattern() } else { cause.format_pattern() }
    }

    pub fn matches(&self, source: &SourceExtent, dead_letter: &DeadLetter) -> bool {
        let failure = &dead_letter.failure;
        let is_of_group = |group: &str| match source.kind {
            SourceKind::Topic => failure.origin.group.as_deref() == Some(group),
            // A RabbitMQ group is `QUEUE` or `VHOST/QUEUE`, and a dead letter stays in its vhost.
            _ => (failure.origin.topic.as_deref().and_then(|queue| group.strip_suffix(queue)))
                .is_some_and(|prefix| prefix.is_empty() || (prefix.ends_with('/') && source.name.starts_with(prefix))),
        };
        source.group.as_deref().is_none_or(is_of_group)
            && (self.ids.is_empty() || self.ids.contains(&dead_letter.format_id(source)))
            && self.expression.as_ref().is_none_or(|expression| expression.matches(&dead_letter.message))
            && self
                .cause_id
                .as_ref()
                .is_none_or(|id| *id == Cause::compute_id(&self.format_cause_pattern(&failure.cause)))
    }
}

#[cfg(test)]
mod tests {
    use mqwarden_core::log::{LogPartition, LogRange};

    use super::*;
    use crate::redrive::sources::build_source;

    #[test]
    fn range_of_a_kafka_id_includes_a_transaction_marker() {
        let build_range = |start, end| LogRange { partition: LogPartition { broker: None, index: 0 }, start, end };
        for (id, expected) in [("dlt:0@4", build_range(4, 6)), ("dlt:0@9", build_range(9, 10))] {
            let mut source =
                SourceExtent { ranges: vec![build_range(0, 10)], ..build_source(SourceKind::Topic, "dlt", None) };
            Selector::new(&[id.to_owned()], None, None).unwrap().narrow_ranges(&mut source);
            assert_eq!(source.ranges, [expected], "{id}");
        }
    }
}
