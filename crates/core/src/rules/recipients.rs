//! The recipients of an incident's notifications.

use std::{collections::BTreeSet, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Classification, Rule, Rules};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Recipient {
    Channel(String),
    Email(String),
}

fn iter_targets(channels: &[String], addresses: &[String]) -> impl Iterator<Item = Recipient> {
    channels.iter().cloned().map(Recipient::Channel).chain(addresses.iter().cloned().map(Recipient::Email))
}

/// The `escalate_after` and `escalate_to` of one rule or job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EscalationPolicy {
    pub delay: Duration,
    pub targets: BTreeSet<Recipient>,
}

impl EscalationPolicy {
    /// Returns `None` if `rule` does not escalate, or if none of its channels exists any more.
    fn from_rule(rule: &Rule) -> Option<Self> {
        let delay = rule.escalate_after?;
        let targets = BTreeSet::from_iter(iter_targets(&rule.escalate_to, &rule.escalation_emails));
        (!targets.is_empty()).then_some(Self { delay, targets })
    }
}

/// The channels and email addresses that are notified of an incident, with the settings of their notifications.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Recipients {
    pub targets: BTreeSet<Recipient>,
    pub at_mobiles: BTreeSet<String>,
    /// The configured severity and labels.
    pub classification: Classification,
    pub escalation: Option<EscalationPolicy>,
    /// Another process has notified its own targets, which starts the escalation timer even if `targets` is empty.
    pub has_external_targets: bool,
}

impl Recipients {
    /// `rules` must be in order of precedence.
    pub fn from_rules<'a>(rules: impl IntoIterator<Item = &'a Rule>) -> Self {
        let mut recipients = Self::default();
        for rule in rules {
            recipients.add_rule(rule);
        }
        recipients
    }

    /// Adds the targets of `rule`, and those of its settings that no earlier rule has set.
    pub fn add_rule(&mut self, rule: &Rule) {
        self.add_targets(rule);
        self.add_settings(rule);
    }

    fn add_targets(&mut self, rule: &Rule) {
        self.targets.extend(iter_targets(&rule.notify, &rule.email));
        self.at_mobiles.extend(rule.at_mobiles.iter().cloned());
    }

    /// Adds the severity, labels and escalation policy of `rule`, except those that an earlier rule has set.
    fn add_settings(&mut self, rule: &Rule) {
        self.classification.add_defaults(rule.severity, &rule.labels);
        if self.escalation.is_none() {
            self.escalation = EscalationPolicy::from_rule(rule);
        }
    }

    /// Adds the settings, but not the targets, of the `rules` for all groups of `cluster`. It is for an incident that
    /// has no group.
    pub fn add_catch_all_settings(&mut self, rules: &Rules, cluster: &str) {
        for rule in rules.match_group::<&str>(cluster, "", &[]).rules() {
            self.add_settings(rule);
        }
    }

    /// Adds the `rules` of one more group, for an incident that covers several. The highest severity and the shortest
    /// escalation delay of all groups apply, and each label has its value from the first group that sets it.
    pub fn add_rules<'a>(&mut self, rules: impl IntoIterator<Item = &'a Rule>) {
        let Self { targets, at_mobiles, classification, escalation, .. } = Self::from_rules(rules);
        self.targets.extend(targets);
        self.at_mobiles.extend(at_mobiles);
        self.classification.severity = self.classification.severity.max(classification.severity);
        self.classification.add_defaults(None, &classification.labels);
        self.escalation = self.escalation.take().into_iter().chain(escalation).min_by_key(|policy| policy.delay);
    }

    /// Returns whether there is no target. `at_mobiles` alone notifies nobody.
    pub fn is_empty(&self) -> bool {
        self.targets.is_empty()
    }

    /// Removes the targets and the mentions, which `--notify` replaces.
    pub fn clear_targets(&mut self) {
        self.targets.clear();
        self.at_mobiles.clear();
    }

    /// Retains only the severity and the labels, for an incident that must notify nobody.
    #[must_use]
    pub fn into_muted(self) -> Self {
        Self { classification: self.classification, ..Self::default() }
    }

    /// Adds the targets of `fallback_rule` if there is no target.
    #[must_use]
    pub fn with_fallback(self, fallback_rule: &Rule) -> Self {
        self.with_fallback_rules([fallback_rule])
    }

    /// Adds the targets of all `fallback_rules` if there is no target. Their other settings do not apply.
    #[must_use]
    pub fn with_fallback_rules<'a>(mut self, fallback_rules: impl IntoIterator<Item = &'a Rule>) -> Self {
        if self.is_empty() {
            for rule in fallback_rules {
                self.add_targets(rule);
            }
        }
        self
    }
}
