//! The `expiry` and `producer_idle` incidents of a consumer group.

use std::{sync::Arc, time::Duration};

use super::{
    Change, CloseReason, ClusterEvaluator, Detail, Evaluation, Firing, Incident, IncidentKey, IncidentKind,
    IncidentTracker, Severity, Thresholds, cluster_evaluator::CONFIRMATION_SCAN_COUNT,
};
use crate::{
    Tick,
    expiry::{Expiry, ExpiryCause, ExpiryWarning, MissingInput},
    report::{ClusterReport, GroupSummary},
    rules::{DEFAULT_REMINDER_INTERVAL, MatchedRules},
    snapshot::BrokerKind,
    track::STATISTICS_DELAY,
    verdict::{Limit, ThresholdViolation, Verdict, VerdictReason},
};

/// An `expiry` incident becomes critical when the time left is below this fraction of the horizon.
const CRITICAL_HORIZON_RATIO: f64 = 0.25;

/// The inputs of one group at one scan.
pub(super) struct ForecastContext<'a> {
    pub report: &'a ClusterReport,
    pub summary: &'a GroupSummary,
    pub matched_rules: &'a MatchedRules<'a>,
}

impl ForecastContext<'_> {
    fn build_key(&self, kind: IncidentKind) -> IncidentKey {
        IncidentKey { subject: self.report.get_subject(), group: Some(self.summary.name.clone()), kind }
    }

    /// Returns the summary with only the violations of `limit`, which also lead its reasons.
    fn build_detail(&self, limit: Limit) -> Arc<Detail> {
        let mut summary = Box::new(self.summary.clone());
        summary.violations.retain(|violation| violation.get_limit() == limit);
        summary.reasons.sort_by_key(
            |reason| !matches!(reason, VerdictReason::Violation(violation) if violation.get_limit() == limit),
        );
        Arc::new(Detail::Group { summary, thresholds: Thresholds::default() })
    }

    fn has_violation(&self, limit: Limit) -> bool {
        self.summary.violations.iter().any(|violation| violation.get_limit() == limit)
    }
}

fn find_expiry_warning(summary: &GroupSummary) -> Option<&ExpiryWarning> {
    summary.violations.iter().find_map(|violation| match violation {
        ThresholdViolation::Expiry(warning) => Some(&**warning),
        _ => None,
    })
}

/// Returns the summary on which `incident` last fired.
fn get_fired_summary(incident: &Incident) -> Option<&GroupSummary> {
    match &*incident.detail {
        Detail::Group { summary, .. } => Some(summary),
        _ => None,
    }
}

impl IncidentTracker {
    /// Returns whether any `expiry` or `producer_idle` incident is open or pending.
    pub(super) fn has_forecast_incidents(&self) -> bool {
        self.keys().any(|key| matches!(key.kind, IncidentKind::Expiry | IncidentKind::ProducerIdle))
    }
}

impl ClusterEvaluator<'_> {
    /// Appends the changes of both incidents to `changes`.
    pub(super) fn evaluate_forecasts(
        &self,
        incident_tracker: &mut IncidentTracker,
        context: &ForecastContext,
        tick: Tick,
        changes: &mut Vec<Change>,
    ) {
        for (kind, limit) in
            [(IncidentKind::Expiry, Limit::MinTimeToExpiry), (IncidentKind::ProducerIdle, Limit::MaxProducerIdle)]
        {
            let key = context.build_key(kind);
            if !context.has_violation(limit) && !incident_tracker.is_tracked(&key) {
                continue;
            }
            let incident = incident_tracker.get(&key);
            let evaluation = if context.matched_rules.is_ignored() {
                Evaluation::Withdrawn(CloseReason::Ignored)
            } else if let Some(reason) = context.summary.removal_reason {
                Evaluation::Withdrawn(reason)
            } else if kind == IncidentKind::Expiry {
                let has_loss_incident = incident_tracker.get(&context.build_key(IncidentKind::DataLoss)).is_some();
                self.evaluate_expiry(incident, has_loss_incident, context)
            } else {
                self.evaluate_producers(incident, context)
            };
            changes.extend(incident_tracker.apply_evaluation(&key, evaluation, tick));
        }
    }

    fn evaluate_expiry(
        &self,
        incident: Option<&Incident>,
        has_loss_incident: bool,
        context: &ForecastContext,
    ) -> Evaluation {
        let summary = context.summary;
        let fired_summary = incident.and_then(get_fired_summary);
        let warning = find_expiry_warning(summary);
        let is_loss_reported = match fired_summary {
            Some(fired_summary) => summary.loss.totals.gap_count > fired_summary.loss.totals.gap_count,
            // Acknowledging a loss that continues must not open this incident in its place.
            None => !summary.loss.totals.is_empty() && warning.is_some_and(|warning| warning.time_left.is_zero()),
        };
        if has_loss_incident || is_loss_reported {
            return Evaluation::Withdrawn(CloseReason::MessagesLost);
        }
        if let Some(warning) = warning {
            let is_imminent = warning.time_left <= warning.horizon.mul_f64(CRITICAL_HORIZON_RATIO);
            let severity =
                if is_imminent && !warning.is_dead_lettered { Severity::Critical } else { Severity::Warning };
            return self.build_firing(Limit::MinTimeToExpiry, severity, context);
        }
        let fired_warning = fired_summary.and_then(find_expiry_warning);
        if let Some(fired_warning) = fired_warning {
            let topic = &fired_warning.partition_id.topic;
            let setting = context.matched_rules.get_topic_setting(topic, |rule| rule.min_time_to_expiry);
            if setting.map(|(_, horizon)| horizon) != fired_warning.configured_horizon {
                return Evaluation::Withdrawn(CloseReason::RuleChanged);
            }
        }
        if summary.is_abandoned && !context.matched_rules.is_monitored() {
            return Evaluation::Withdrawn(CloseReason::Abandoned);
        }
        let has_fired_on_age = fired_warning.is_some_and(|warning| matches!(warning.cause, ExpiryCause::MaxAge(_)));
        let is_unknown = match summary.get_expiry() {
            Expiry::Unknown(MissingInput::ProduceRate | MissingInput::MessageSize(_)) => !has_fired_on_age,
            Expiry::Unknown(_) => true,
            Expiry::After(_) | Expiry::Never => summary.unchecked_limits.contains(&Limit::MinTimeToExpiry),
        };
        if is_unknown || summary.loss.is_suspected {
            return Evaluation::Unknown;
        }
        let reason = match incident.and_then(|incident| incident.closing) {
            // The evidence, such as a rate, need not last for all of `resolve_after`.
            Some(closing) if closing.reason == CloseReason::Recovered => CloseReason::Recovered,
            _ => fired_summary.zip(fired_warning).map_or(CloseReason::Recovered, |(fired_summary, fired_warning)| {
                self.find_expiry_close_reason(fired_summary, fired_warning, context)
            }),
        };
        self.build_closing(Limit::MinTimeToExpiry, reason, context)
    }

    fn find_expiry_close_reason(
        &self,
        fired_summary: &GroupSummary,
        fired_warning: &ExpiryWarning,
        context: &ForecastContext,
    ) -> CloseReason {
        let summary = context.summary;
        let has_shrunk = summary.lag < fired_summary.lag;
        // RabbitMQ deletes on time, and does not count what it deletes.
        let has_expired = context.report.kind == BrokerKind::RabbitMq
            && matches!(fired_warning.cause, ExpiryCause::MaxAge(_))
            && fired_warning.time_left <= (self.scan_interval + STATISTICS_DELAY).min(fired_warning.horizon / 2);
        if !summary.topics.contains(&fired_warning.partition_id.topic) && summary.topics != fired_summary.topics {
            CloseReason::TopicRemoved
        } else if has_shrunk && has_expired && !fired_warning.is_dead_lettered {
            CloseReason::MessagesLost
        } else if has_shrunk && (has_expired || summary.consume_rate.is_none_or(|rate| rate == 0.0)) {
            CloseReason::BacklogRemoved
        } else {
            CloseReason::Recovered
        }
    }

    fn evaluate_producers(&self, incident: Option<&Incident>, context: &ForecastContext) -> Evaluation {
        let summary = context.summary;
        if context.has_violation(Limit::MaxProducerIdle) {
            return self.build_firing(Limit::MaxProducerIdle, Severity::Warning, context);
        }
        let fired_summary = incident.and_then(get_fired_summary);
        let has_new_topics = fired_summary.is_some_and(|fired_summary| fired_summary.topics != summary.topics);
        if context.matched_rules.get_setting(|rule| rule.max_producer_idle).is_none() {
            let reason = if has_new_topics { CloseReason::TopicRemoved } else { CloseReason::RuleRemoved };
            return Evaluation::Withdrawn(reason);
        }
        if summary.producers.is_empty() && summary.verdict == Verdict::Unknown {
            return Evaluation::Unknown;
        }
        let Some(fired_summary) = fired_summary else {
            let is_unknown = summary.producers.iter().any(|status| status.idle_duration.is_none());
            return if is_unknown { Evaluation::Unknown } else { Evaluation::Withdrawn(CloseReason::Recovered) };
        };
        for fired in fired_summary.producers.iter().filter(|fired| fired.find_excess().is_some()) {
            match summary.producers.iter().find(|status| status.scope == fired.scope) {
                None if has_new_topics => {
                    return self.build_closing(Limit::MaxProducerIdle, CloseReason::TopicRemoved, context);
                }
                None => return Evaluation::Withdrawn(CloseReason::RuleChanged),
                Some(status) if status.last_arrival_at.is_some() && status.last_arrival_at != fired.last_arrival_at => {
                }
                Some(status) if status.setting != fired.setting => {
                    return Evaluation::Withdrawn(CloseReason::RuleChanged);
                }
                // Only an arrival is evidence of recovery.
                Some(_) => return Evaluation::Unknown,
            }
        }
        self.build_closing(Limit::MaxProducerIdle, CloseReason::Recovered, context)
    }

    fn build_firing(&self, limit: Limit, severity: Severity, context: &ForecastContext) -> Evaluation {
        let matched_rules = context.matched_rules;
        let reminder_interval = matched_rules.get_setting(|rule| rule.reminder_interval);
        Evaluation::Firing(Firing {
            delay: matched_rules.get_setting(|rule| rule.fire_after).unwrap_or(Duration::ZERO),
            severity,
            detail: context.build_detail(limit),
            recipients: matched_rules.get_recipients(self.fallback_rule),
            reminder_interval: reminder_interval.unwrap_or(DEFAULT_REMINDER_INTERVAL),
        })
    }

    fn build_closing(&self, limit: Limit, reason: CloseReason, context: &ForecastContext) -> Evaluation {
        let resolve_after = context.matched_rules.get_setting(|rule| rule.resolve_after);
        let delay = resolve_after.unwrap_or(self.get_scan_span(CONFIRMATION_SCAN_COUNT));
        match reason {
            CloseReason::Recovered => Evaluation::Clear { delay, detail: context.build_detail(limit) },
            // RabbitMQ may still report the acks.
            CloseReason::BacklogRemoved => Evaluation::Ended { delay: delay.max(STATISTICS_DELAY), reason },
            _ => Evaluation::Ended { delay, reason },
        }
    }
}
