//! Formats the severity, labels and acknowledgement of a notification.

use mqwarden_core::{
    incident::{Event, Notification},
    rules::SeverityLevel,
};

use crate::{Translator, sanitize_text};

impl Translator {
    pub fn format_severity(&self, severity: SeverityLevel) -> String {
        self.get_message(&format!("severity-{}", severity.as_str()))
    }

    /// Returns the configured severity and the labels as one line, or `None` if neither is configured.
    pub fn format_classification_line(&self, notification: &Notification) -> Option<String> {
        let classification = &notification.classification;
        let severity = classification.current.severity.filter(|_| classification.is_severity_configured);
        let pairs = Vec::from_iter(classification.current.labels.iter().map(|(name, value)| format!("{name}={value}")));
        self.format_field_line([
            ("label-severity", severity.map(|severity| self.format_severity(severity))),
            ("label-labels", (!pairs.is_empty()).then(|| self.format_list(&pairs, usize::MAX))),
        ])
    }

    /// Returns who has acknowledged the incident unless the subject names them, or for an escalation that nobody has.
    pub fn format_acknowledgement_line(&self, notification: &Notification) -> Option<String> {
        match notification.event {
            Event::Escalated => Some(self.get_message("escalation-reason")),
            Event::Assigned => None,
            _ => {
                Some(self.format_field("label-acknowledged-by", &sanitize_text(notification.acknowledged_by.as_ref()?)))
            }
        }
    }

    /// Returns the part of a headline that names the actor, or `None` unless the event is `Assigned`.
    pub(crate) fn format_assignment(&self, notification: &Notification) -> Option<String> {
        let actor = notification.acknowledged_by.as_ref().filter(|_| notification.event == Event::Assigned)?;
        Some(self.format_message("headline-assigned", &[("actor", &sanitize_text(actor))]))
    }
}
