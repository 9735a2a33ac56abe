//! The severity and labels under which an incident is notified.

use serde::{Deserialize, Serialize};

use crate::rules::{Classification, Labels, SeverityLevel};

/// An older classification has been reported as superseded by every notification and repost since its replacement.
const MAX_SUPERSEDED_COUNT: usize = 8;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct IncidentClassification {
    /// Its severity is `None` only in a record that an earlier release stored.
    pub current: Classification,
    /// False if the severity follows the verdict.
    pub is_severity_configured: bool,
    /// The earlier values of `current` that recipients have received, oldest first. A channel that identifies an alert
    /// by its labels must end their alerts.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub superseded: Vec<Classification>,
}

impl IncidentClassification {
    /// Returns the classification of a one-off event. It reports no open problem, so its severity is always `Info`.
    pub(super) fn from_report_labels(labels: Labels) -> Self {
        Self { current: Classification { severity: Some(SeverityLevel::Info), labels }, ..Self::default() }
    }

    /// Applies `configured`, whose severity defaults to `default_severity`. `was_notified` is whether a recipient has
    /// received `current`. Returns whether anything has changed.
    pub(super) fn apply_settings(
        &mut self,
        configured: &Classification,
        default_severity: SeverityLevel,
        was_notified: bool,
    ) -> bool {
        let severity = configured.severity.or(Some(default_severity));
        let was_severity_configured =
            std::mem::replace(&mut self.is_severity_configured, configured.severity.is_some());
        if self.current.severity == severity && self.current.labels == configured.labels {
            return was_severity_configured != self.is_severity_configured;
        }
        let previous =
            std::mem::replace(&mut self.current, Classification { severity, labels: configured.labels.clone() });
        self.superseded.retain(|classification| *classification != self.current);
        self.superseded.extend(was_notified.then_some(previous));
        if self.superseded.len() > MAX_SUPERSEDED_COUNT {
            self.superseded.remove(0);
        }
        true
    }
}
