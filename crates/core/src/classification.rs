//! The `severity` and `labels` of a rule, a job or an incident.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::severity::Severity;

/// The maximum number of labels of one rule, job or run.
const MAX_LABELS: usize = 16;
/// The maximum number of labels after merging. Labels of the lowest precedence are dropped beyond it.
const MAX_MERGED_LABELS: usize = 32;
const MAX_LABEL_NAME_BYTES: usize = 64;
const MAX_LABEL_VALUE_BYTES: usize = 200;
/// The labels that mqwarden sets on every Alertmanager alert.
const BUILT_IN_LABELS: [&str; 5] = ["alertname", "cluster", "group", "kind", "severity"];

pub type Labels = BTreeMap<String, String>;

/// The severity that users configure and channels receive. Unlike `Severity`, it does not decide when to notify.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum SeverityLevel {
    Info,
    Warning,
    Critical,
}

impl SeverityLevel {
    pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;

    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

impl From<Severity> for SeverityLevel {
    fn from(severity: Severity) -> Self {
        match severity {
            Severity::Warning => Self::Warning,
            Severity::Critical | Severity::Escalated => Self::Critical,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Classification {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub severity: Option<SeverityLevel>,
    #[serde(skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
}

impl Classification {
    pub fn is_empty(&self) -> bool {
        self.severity.is_none() && self.labels.is_empty()
    }

    /// Adds `severity` and each of `labels`, unless it is already set.
    pub fn add_defaults(&mut self, severity: Option<SeverityLevel>, labels: &Labels) {
        self.severity = self.severity.or(severity);
        for (name, value) in labels {
            if self.labels.len() < MAX_MERGED_LABELS && !self.labels.contains_key(name) {
                self.labels.insert(name.clone(), value.clone());
            }
        }
    }

    /// Sets the severity and the labels that `overrides` has, and retains the others.
    pub fn apply_overrides(&mut self, overrides: &Self) {
        let defaults = std::mem::replace(self, overrides.clone());
        self.add_defaults(defaults.severity, &defaults.labels);
    }
}

/// Returns an error for the user unless `labels` is a valid label set of one rule, job or run.
pub fn validate_labels(labels: &Labels) -> Result<(), String> {
    if labels.len() > MAX_LABELS {
        return Err(format!("{} labels exceed the maximum of {MAX_LABELS}; remove some", labels.len()));
    }
    labels.iter().try_for_each(|(name, value)| validate_label(name, value))
}

fn validate_label(name: &str, value: &str) -> Result<(), String> {
    if name.len() > MAX_LABEL_NAME_BYTES {
        let excerpt = &name[..name.floor_char_boundary(MAX_LABEL_NAME_BYTES)];
        return Err(format!("the label name {excerpt:?}… exceeds the maximum of {MAX_LABEL_NAME_BYTES} bytes"));
    }
    let has_valid_syntax = name.starts_with(|first: char| !first.is_ascii_digit())
        && name.chars().all(|character| character.is_ascii_alphanumeric() || character == '_');
    if !has_valid_syntax {
        return Err(format!("{name:?} is not a label name; use ASCII letters, digits and _, and no leading digit"));
    }
    if name.starts_with("__") || BUILT_IN_LABELS.contains(&name) {
        let built_in_names = BUILT_IN_LABELS.join(", ");
        return Err(format!("{name:?} is a reserved label name; do not use {built_in_names} or the prefix __"));
    }
    if value.trim().is_empty() || value.len() > MAX_LABEL_VALUE_BYTES || value.contains(char::is_control) {
        return Err(format!(
            "{name:?} has an invalid value; write 1 to {MAX_LABEL_VALUE_BYTES} bytes of text with no control character"
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_labels(prefix: &str, count: usize) -> Labels {
        (0..count).map(|index| (format!("{prefix}{index}"), "value".to_owned())).collect()
    }

    #[test]
    fn invalid_labels_are_rejected_with_their_cause() {
        let long_text = "x".repeat(MAX_LABEL_VALUE_BYTES + 1);
        for (name, value, expected) in [
            ("", "a", "not a label name"),
            ("1st", "a", "not a label name"),
            ("on-call", "a", "not a label name"),
            ("团队", "a", "not a label name"),
            ("severity", "a", "reserved"),
            ("__name__", "a", "reserved"),
            (long_text.as_str(), "a", "maximum of 64 bytes"),
            ("team", " ", "invalid value"),
            ("team", "a\nb", "invalid value"),
            ("team", long_text.as_str(), "invalid value"),
        ] {
            let error = validate_label(name, value).unwrap_err();
            assert!(error.contains(expected), "{name:?}: {error}");
        }
        assert_eq!(validate_label("_Team_2", "交易 <b>"), Ok(()));
        assert_eq!(validate_labels(&build_labels("a", MAX_LABELS)), Ok(()));
        assert!(validate_labels(&build_labels("a", MAX_LABELS + 1)).is_err());
    }

    #[test]
    fn merging_drops_the_labels_of_lowest_precedence() {
        let mut classification = Classification::default();
        for prefix in ["z", "y", "a"] {
            classification.add_defaults(None, &build_labels(prefix, MAX_LABELS));
        }
        assert_eq!(classification.labels.len(), MAX_MERGED_LABELS);
        assert!(!classification.labels.contains_key("a0"));
    }
}
