//! Formats headlines. A headline starts a subject with the problem and its measurement, or with the close reason.

use mqwarden_core::incident::{Detail, Event, IncidentKind, Notification};

use crate::Translator;

impl Translator {
    /// Returns the short name of the state in `detail`.
    pub fn format_state(&self, kind: IncidentKind, detail: &Detail) -> String {
        match detail {
            Detail::Group { summary, .. } => self.format_group_state(kind, summary),
            Detail::Restarts(status) => self.format_process_state(&status.state),
            Detail::Pipeline(status) => self.format_pipeline_state(kind, status),
            Detail::DataLoss(loss) => self.format_loss_state(loss),
            Detail::DeadLetters(dead_letters) => self.format_dead_letter_state(dead_letters),
            Detail::Skipped(skipped) => self.format_skipped_state(skipped),
            Detail::Run(evaluated) => self.format_run_state(evaluated),
            Detail::Store { error, .. } => self.get_message(if error.is_some() { "store-down" } else { "store-up" }),
            Detail::Channel { error } => self.get_message(if error.is_some() { "channel-down" } else { "channel-up" }),
            Detail::Config { is_rejected: true } => self.get_message("config-rejected"),
            Detail::Config { is_rejected: false } => self.get_message("config-reloaded"),
            Detail::Schedule(violation) => self.format_schedule_state(violation.as_ref()),
            Detail::Cluster { error } => {
                self.get_message(if error.is_some() { "state-outage" } else { "state-readable" })
            }
        }
    }

    pub(crate) fn format_headline(&self, notification: &Notification) -> String {
        let state =
            self.format_closing_headline(notification).unwrap_or_else(|| self.format_measured_state(notification));
        self.format_assignment(notification).map(|assignment| self.join_states(&assignment, &state)).unwrap_or(state)
    }

    /// Returns the heading under which a digest lists `notification`.
    pub fn format_digest_heading(&self, notification: &Notification) -> String {
        self.format_closing_headline(notification)
            .or_else(|| self.format_assignment(notification))
            .unwrap_or_else(|| self.format_state(notification.key.kind, &notification.detail))
    }

    /// Returns the text that follows the name of `notification` in a digest. It may be empty.
    pub fn format_digest_entry(&self, notification: &Notification) -> String {
        match &*notification.detail {
            _ if notification.event == Event::Withdrawn => self.format_last_state(notification),
            detail @ Detail::Run(_) => self.format_reason(detail),
            _ if notification.event == Event::Resolved => String::new(),
            Detail::Group { .. } | Detail::Restarts(_) => self.format_measured_state(notification),
            detail => self.format_reason(detail),
        }
    }

    /// Returns the last known state of an incident that ended without a recovery.
    pub fn format_last_state(&self, notification: &Notification) -> String {
        self.format_field("label-last-state", &self.format_measured_state(notification))
    }

    /// Returns the headline of a withdrawn incident or a recovered group, and `None` for other notifications.
    fn format_closing_headline(&self, notification: &Notification) -> Option<String> {
        match (notification.event, &*notification.detail) {
            (Event::Withdrawn, _) => Some(match notification.close_reason {
                Some(reason) => self.format_close_reason(reason),
                None => self.get_message("headline-not-recovered"),
            }),
            (Event::Resolved, Detail::Group { summary, .. }) => {
                Some(self.format_group_recovery(notification.key.kind, summary))
            }
            (Event::Resolved, Detail::DeadLetters(_)) => Some(self.get_message("dead-handled")),
            _ => None,
        }
    }

    /// Returns the state in `notification.detail`, with its measurement.
    fn format_measured_state(&self, notification: &Notification) -> String {
        let kind = notification.key.kind;
        match &*notification.detail {
            Detail::Group { summary, .. } => self.format_group_headline(kind, summary),
            Detail::Restarts(status) => self.format_restart_headline(&status.state),
            Detail::Pipeline(status) => self.format_pipeline_headline(kind, status),
            Detail::Run(evaluated) => self.format_run_headline(evaluated),
            detail @ Detail::Cluster { error: Some(error) } => match self.classify_error(error) {
                Some(description) => self.append_measurement(&self.format_state(kind, detail), &description),
                None => self.format_state(kind, detail),
            },
            detail => self.format_state(kind, detail),
        }
    }

    /// Returns `state` with `measurement` in parentheses.
    pub(crate) fn append_measurement(&self, state: &str, measurement: &str) -> String {
        self.format_message("with-figure", &[("state", state), ("figure", measurement)])
    }

    /// Joins two parts of a headline with a comma.
    pub(crate) fn join_states(&self, first: &str, second: &str) -> String {
        self.format_message("state-with", &[("verdict", first), ("detail", second)])
    }
}
