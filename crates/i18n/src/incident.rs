//! Formats the name, subject and reason of an incident, and the labelled fields of a notification.

use mqwarden_core::incident::{Detail, IncidentKey, Notification, Subject};

use crate::{Translator, sanitize_text};

impl Translator {
    pub fn format_field(&self, label: &str, value: &str) -> String {
        self.format_message("field", &[("label", &self.get_message(label)), ("value", value)])
    }

    /// Joins the `(label, value)` pairs that have a value into one line. Returns `None` if none has.
    pub fn format_field_line<const N: usize>(&self, fields: [(&str, Option<String>); N]) -> Option<String> {
        let parts =
            Vec::from_iter(fields.into_iter().filter_map(|(label, value)| Some(self.format_field(label, &value?))));
        (!parts.is_empty()).then(|| parts.join(&self.get_message("clause-joint")))
    }

    pub fn format_single_subject(&self, notification: &Notification) -> String {
        let title = match &*notification.detail {
            Detail::Run(evaluated) => evaluated.run.title.as_deref(),
            _ => None,
        };
        let name = title.map_or_else(|| self.format_incident_name(&notification.key), sanitize_text);
        self.format_subject(notification, &self.format_headline(notification), &name)
    }

    pub fn format_subject(&self, notification: &Notification, headline: &str, name: &str) -> String {
        self.format_message(
            "subject",
            &[("event", &self.format_event(notification)), ("headline", headline), ("name", name)],
        )
    }

    /// Returns a cluster's name, or the localized label of another subject.
    pub fn format_subject_label(&self, subject: &Subject) -> String {
        match subject {
            Subject::Cluster(name) => sanitize_text(name),
            _ => self.get_message(&format!("label-{}", subject.get_page_name())),
        }
    }
    /// Returns the display name of the cluster, group, job, process or pipeline that `key` identifies.
    pub fn format_incident_name(&self, key: &IncidentKey) -> String {
        sanitize_text(&match &key.group {
            Some(name) if !key.subject.is_cluster() => {
                format!("{} {name}", self.format_subject_label(&key.subject))
            }
            Some(group) => format!("{} / {group}", key.subject),
            None => key.subject.to_string(),
        })
    }

    pub fn format_event(&self, notification: &Notification) -> String {
        self.get_message(&format!("event-{}", notification.event.as_str()))
    }

    /// Returns the reason for the state in `detail` as one line.
    pub fn format_reason(&self, detail: &Detail) -> String {
        match detail {
            Detail::Group { summary, .. } => self.format_evidence(&summary.reasons[..summary.reasons.len().min(1)]),
            Detail::Restarts(status) => self.format_restart_reason(status),
            Detail::Pipeline(status) => self.format_pipeline_reason(status),
            Detail::DataLoss(loss) => loss.gaps.first().map(|gap| self.format_gap(gap)).unwrap_or_default(),
            Detail::DeadLetters(dead_letters) => self.format_dead_letter_reason(dead_letters),
            Detail::Skipped(skipped) => self.format_skip_lines(skipped).join(&self.get_message("clause-joint")),
            Detail::Config { is_rejected: true } => self.get_message("config-effect"),
            Detail::Config { is_rejected: false } => String::new(),
            Detail::Run(evaluated) => self.format_run_reason(evaluated),
            Detail::Schedule(violation) => self.format_schedule_reason(violation.as_ref(), |timestamp| {
                timestamp.strftime("%Y-%m-%d %H:%M:%S UTC").to_string()
            }),
            Detail::Cluster { error } | Detail::Store { error, .. } | Detail::Channel { error } => {
                self.describe_error(error.as_deref().unwrap_or_default())
            }
        }
    }

    /// Formats a value that may be unknown or a lower bound.
    pub fn format_optional_value(&self, value: Option<String>, is_lower_bound: bool) -> String {
        match value {
            Some(value) if is_lower_bound => self.format_message("at-least", &[("value", &value)]),
            Some(value) => value,
            None => self.get_message("not-known"),
        }
    }
}
