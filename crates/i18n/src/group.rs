//! The headline and the lines of a consumer group's notification.

use mqwarden_core::{
    incident::{Event, IncidentKind, Notification, Thresholds},
    report::GroupSummary,
    verdict::{Limit, ThresholdViolation, Verdict, VerdictReason},
};

use crate::{Translator, format_number, format_rate};

/// A notification is truncated to this many lines of evidence; the console shows all of them.
const MAX_EVIDENCE_LINES: usize = 5;

/// Returns the threshold violation that caused an incident of `kind`, or `None` if the verdict caused it.
pub(crate) fn find_main_violation(kind: IncidentKind, summary: &GroupSummary) -> Option<&ThresholdViolation> {
    let forecast_violation = summary.violations.iter().find(|violation| violation.get_limit().is_forecast());
    if matches!(kind, IncidentKind::Expiry | IncidentKind::ProducerIdle) {
        return forecast_violation;
    }
    let is_dead_letter_incident = kind == IncidentKind::DeadLetters;
    if !is_dead_letter_incident && matches!(summary.verdict, Verdict::Stalled | Verdict::Offline | Verdict::Blocked) {
        return None;
    }
    let verdict_reason = match summary.reasons.first() {
        Some(VerdictReason::Violation(violation)) => Some(violation),
        _ => None,
    };
    let mut violations =
        verdict_reason.into_iter().chain(&summary.violations).filter(|violation| !violation.get_limit().is_forecast());
    let dead_letters = violations.clone().find(|violation| violation.get_limit() == Limit::MaxNewDeadLetters);
    if is_dead_letter_incident {
        return dead_letters;
    }
    match violations.find(|violation| violation.get_limit() != Limit::MaxNewDeadLetters) {
        // Dead letters take precedence, since they are the more severe result of the same failures.
        failing @ Some(ThresholdViolation::Failing(_)) => dead_letters.or(failing),
        None if matches!(summary.verdict, Verdict::Ok | Verdict::Lagging) => forecast_violation,
        violation => violation,
    }
}

fn is_deleted(summary: &GroupSummary) -> bool {
    summary.reasons.first() == Some(&VerdictReason::Deleted)
}

/// Whether the headline or the backlog line already states `evidence`.
fn is_redundant(evidence: &VerdictReason, main_violation: Option<&ThresholdViolation>) -> bool {
    match evidence {
        VerdictReason::Violation(violation @ ThresholdViolation::DeadLetters { .. }) => {
            main_violation == Some(violation)
        }
        VerdictReason::Violation(violation) if violation.get_limit().is_forecast() => false,
        VerdictReason::Violation(violation) => violation.get_limit() != Limit::Failing,
        VerdictReason::NoBacklog | VerdictReason::WithinLimits { .. } | VerdictReason::NoConsumer { .. } => true,
        _ => false,
    }
}

impl Translator {
    /// Returns a group's state without measurements. A group with a threshold violation is never "ok".
    pub fn format_group_state(&self, kind: IncidentKind, summary: &GroupSummary) -> String {
        match find_main_violation(kind, summary).map(ThresholdViolation::get_limit) {
            _ if is_deleted(summary) => self.get_message("state-vanished"),
            None | Some(Limit::MaxLag) => self.format_verdict(summary.verdict),
            Some(limit) => self.get_message(&format!("state-{}", limit.as_str())),
        }
    }

    pub(crate) fn format_group_headline(&self, kind: IncidentKind, summary: &GroupSummary) -> String {
        if is_deleted(summary) {
            return self.get_message("state-vanished");
        }
        if let Some(violation) = find_main_violation(kind, summary) {
            return self.format_violation_headline(violation);
        }
        let append_backlog = |message_id| match summary.lag {
            Some(lag) => self.append_backlog_count(&self.get_message(message_id), lag, summary.is_lag_partial),
            None => self.get_message(message_id),
        };
        match (summary.verdict, summary.reasons.first()) {
            (Verdict::Stalled, Some(VerdictReason::Stall(stall))) => {
                self.format_message("headline-stalled", &[("time", &self.format_duration(stall.stall_duration))])
            }
            (Verdict::Offline, _) => append_backlog("headline-offline"),
            (Verdict::Blocked, _) => append_backlog("headline-blocked"),
            (Verdict::Unknown, _) => self.get_message("headline-unknown"),
            (verdict, _) => self.format_verdict(verdict),
        }
    }

    fn append_backlog_count(&self, state: &str, count: u64, is_lower_bound: bool) -> String {
        let count = self.format_optional_value(Some(format_number(count)), is_lower_bound);
        self.join_states(state, &self.format_message("headline-waiting", &[("n", &count)]))
    }

    fn format_violation_headline(&self, violation: &ThresholdViolation) -> String {
        let measurement = match violation {
            ThresholdViolation::Lag { actual, max } | ThresholdViolation::DeadLetters { actual, max } => {
                format!("{} > {}", format_number(actual), format_number(max))
            }
            ThresholdViolation::Expiry(warning) => self.format_time_left(warning.time_left),
            ThresholdViolation::Age { actual, max } | ThresholdViolation::ProducerIdle { actual, max, .. } => {
                format!("{} > {}", self.format_duration(*actual), self.format_duration(*max))
            }
            ThresholdViolation::Consumers { actual, min } => {
                format!("{} < {}", format_number(actual), format_number(min))
            }
            ThresholdViolation::Failing(deltas) => self.format_message(
                "headline-failures",
                &[("n", &format_number(deltas.retry_count.saturating_add(deltas.dead_letter_count)))],
            ),
        };
        self.append_measurement(&self.get_message(&format!("state-{}", violation.get_limit().as_str())), &measurement)
    }

    pub(crate) fn format_group_recovery(&self, kind: IncidentKind, summary: &GroupSummary) -> String {
        self.get_message(match (kind, summary.verdict) {
            (IncidentKind::DeadLetters, _) => "headline-dead-letters-within-limit",
            (IncidentKind::Expiry, _) => "headline-expiry-averted",
            (IncidentKind::ProducerIdle, _) => "headline-producer-resumed",
            (_, Verdict::Ok) => "headline-recovered",
            _ => "headline-within-limits",
        })
    }

    pub fn format_group_lines(
        &self,
        notification: &Notification,
        summary: &GroupSummary,
        thresholds: &Thresholds,
        max_topics: usize,
    ) -> Vec<String> {
        let mut lines = Vec::new();
        if notification.key.kind == IncidentKind::DeadLetters {
            // The evidence is omitted: it describes consumption, which has a separate incident.
            lines.extend(self.format_field_line([
                (
                    "label-total-dead-letters",
                    Some(self.format_optional_value(summary.dead_letter_count.map(format_number), false)),
                ),
                ("label-retries", summary.retry_backlog.filter(|count| *count > 0).map(format_number)),
            ]));
        } else {
            let is_resolved = notification.event == Event::Resolved;
            if !is_resolved || summary.verdict != Verdict::Ok {
                lines.extend(self.format_evidence_lines(summary));
            }
            if !is_deleted(summary) {
                lines.extend(self.format_backlog_line(summary, thresholds, is_resolved));
                lines.extend(self.format_rate_line(summary));
            }
        }
        // A queue's only topic has the queue's name, so listing it would be redundant.
        if summary.topics.iter().any(|topic| *topic != summary.name) {
            lines.push(self.format_field("label-topics", &self.format_list(&summary.topics, max_topics)));
        }
        lines
    }

    fn format_evidence_lines(&self, summary: &GroupSummary) -> Vec<String> {
        let main_violation = find_main_violation(IncidentKind::Consumption, summary);
        let evidence =
            Vec::from_iter(summary.reasons.iter().filter(|item| !is_redundant(item, main_violation)).cloned());
        let mut lines = self.format_evidence_clauses(&evidence);
        // If one partition has the entire backlog, the headline or the backlog line already gives that count.
        let total_backlog_line =
            summary.lag.map(|lag| self.format_message("stuck-waiting", &[("waiting", &format_number(lag))]));
        lines.retain(|line| !line.is_empty() && Some(line) != total_backlog_line.as_ref());
        lines.truncate(MAX_EVIDENCE_LINES);
        lines
    }

    /// Returns the measurements that rules have thresholds for, except the one in the headline.
    fn format_backlog_line(
        &self,
        summary: &GroupSummary,
        thresholds: &Thresholds,
        is_resolved: bool,
    ) -> Option<String> {
        let append_limit = |message_id, value: String, limit: Option<String>| match limit {
            Some(limit) => self.format_message(message_id, &[("value", &value), ("limit", &limit)]),
            None => value,
        };
        let mut headline_limits = Vec::new();
        if !is_resolved {
            headline_limits
                .extend(find_main_violation(IncidentKind::Consumption, summary).map(ThresholdViolation::get_limit));
            match summary.verdict {
                Verdict::Offline => headline_limits.extend([Limit::MaxLag, Limit::MinConsumers]),
                Verdict::Blocked => headline_limits.push(Limit::MaxLag),
                _ => {}
            }
        }
        let omit_if_in_headline = |limit, value: String| (!headline_limits.contains(&limit)).then_some(value);

        let backlog = self.format_optional_value(summary.lag.map(format_number), summary.is_lag_partial);
        let backlog = append_limit("with-most", backlog, thresholds.max_lag.map(format_number));
        let consumers = self.format_optional_value(summary.consumer_count.map(format_number), false);
        let consumers = append_limit("with-least", consumers, thresholds.min_consumers.map(format_number));
        let age = summary.age.filter(|age| age.as_secs() > 0).map(|age| {
            let age = self.format_optional_value(Some(self.format_duration(age)), summary.is_age_partial);
            append_limit("with-most", age, thresholds.max_age.map(|limit| self.format_duration(limit)))
        });
        self.format_field_line([
            ("label-backlog", omit_if_in_headline(Limit::MaxLag, backlog)),
            ("label-age", age.and_then(|age| omit_if_in_headline(Limit::MaxAge, age))),
            ("label-consumers", omit_if_in_headline(Limit::MinConsumers, consumers)),
        ])
    }

    fn format_rate_line(&self, summary: &GroupSummary) -> Option<String> {
        let format_rate = |value: f64| self.format_message("per-second", &[("n", &format_rate(value))]);
        // A stalled partition never catches up, regardless of the other partitions' rates.
        let is_consuming = matches!(summary.verdict, Verdict::Ok | Verdict::Lagging);
        let catch_up_time = summary.estimate_catch_up_time().filter(|time| is_consuming && !time.is_zero());
        let consume_rate = summary.consume_rate.filter(|_| summary.verdict != Verdict::Offline);
        self.format_field_line([
            ("label-catch-up", catch_up_time.map(|time| self.format_duration(time))),
            ("label-consume-rate", consume_rate.map(format_rate)),
            ("label-produce-rate", summary.produce_rate.map(format_rate)),
            ("label-retries", summary.retry_backlog.filter(|count| *count > 0).map(format_number)),
        ])
    }
}
