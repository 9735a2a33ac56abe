//! Formats the recommended action for an open incident.

use mqwarden_core::{
    glob::Glob,
    incident::{Detail, IncidentKey, IncidentKind, Notification, Subject},
    report::GroupSummary,
    restart::{RestartCause, SupervisorState},
    verdict::{Limit, ThresholdViolation, Verdict, VerdictReason},
};

use crate::{Translator, dead_letters::format_dead_command, group::find_main_violation, sanitize_text};

/// Quotes `text` as one POSIX shell argument, so that a pasted command cannot execute part of a name.
pub fn quote_argument(text: &str) -> String {
    let text = sanitize_text(text);
    let is_safe = |character: char| character.is_alphanumeric() || "_-./:@%+=,".contains(character);
    if !text.is_empty() && text.chars().all(is_safe) { text } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

/// A supervisor's incident does not name the cluster.
fn format_peek_command(key: &IncidentKey, group: &str) -> String {
    let cluster = if key.subject.is_cluster() { quote_argument(key.subject.as_str()) } else { "CLUSTER".to_owned() };
    format!("mqwarden group peek {} --cluster {cluster}", quote_argument(group))
}

impl Translator {
    /// Returns `None` if the other lines and the link of `notification` already give the next step.
    pub fn format_next_step(&self, notification: &Notification) -> Option<String> {
        let key = &notification.key;
        let name = quote_argument(key.group.as_deref().unwrap_or_default());
        match (&*notification.detail, key.kind) {
            (Detail::Group { summary, .. }, _) => self.format_group_step(key, summary),
            (Detail::Cluster { .. }, _) => {
                Some(format!("mqwarden lag --cluster {}", quote_argument(key.subject.as_str())))
            }
            (Detail::Store { .. }, _) => Some("mqwarden check --connect".into()),
            (Detail::Config { .. }, _) => Some("mqwarden check".into()),
            (Detail::Channel { .. }, _) => Some(self.get_message("next-channel")),
            (Detail::Pipeline(_), IncidentKind::DeadLetters) => Some(format!("mqwarden dead list {name}")),
            (Detail::Pipeline(_), IncidentKind::Orphaned) => {
                Some(self.format_message("next-orphaned", &[("name", &name)]))
            }
            (Detail::Pipeline(_), IncidentKind::Paused) => {
                let command = if key.subject == Subject::Routes { "route" } else { "outbox" };
                Some(format!("mqwarden {command} resume {name}"))
            }
            (Detail::Pipeline(_), _) => Some(self.get_message("next-flow-outage")),
            (Detail::DataLoss(_), _) => Some(self.get_message("next-data-loss")),
            (Detail::DeadLetters(_) | Detail::Skipped(_), _) => Some(self.format_dead_letter_step(key)),
            (Detail::Schedule(_), _) => Some(self.get_message("next-schedule")),
            (Detail::Restarts(status), _)
                if let SupervisorState::BudgetExhausted(RestartCause::Stalled { group, .. }) = &status.state =>
            {
                Some(self.format_message("next-stuck-message", &[("command", &format_peek_command(key, group))]))
            }
            (Detail::Restarts(_) | Detail::Run(_), _) => None,
        }
    }

    fn format_group_step(&self, key: &IncidentKey, summary: &GroupSummary) -> Option<String> {
        // An outbox has no consumers, and `mqwarden lag` does not list it.
        if !key.subject.is_cluster() {
            return None;
        }
        let limit = find_main_violation(key.kind, summary).map(ThresholdViolation::get_limit);
        Some(match (limit, summary.verdict) {
            _ if summary.reasons.first() == Some(&VerdictReason::Deleted) => self.get_message("next-vanished"),
            (Some(Limit::Failing | Limit::MaxNewDeadLetters), _) if summary.dead_letter_count > Some(0) => {
                self.format_message("next-failing-dead", &[("list", &format_dead_command("list", key))])
            }
            (Some(Limit::Failing | Limit::MaxNewDeadLetters), _) => self.get_message("next-failing"),
            (Some(Limit::MinTimeToExpiry), _) => self.get_message("next-expiry"),
            (Some(Limit::MaxProducerIdle), _) => self.get_message("next-producer-idle"),
            (Some(Limit::MinConsumers), _) | (None, Verdict::Offline) => self.get_message("next-start-consumers"),
            (None, Verdict::Stalled) => {
                self.format_message("next-stalled", &[("command", &format_peek_command(key, &summary.name))])
            }
            _ => format!(
                "mqwarden lag --watch --cluster {} --group {}",
                quote_argument(key.subject.as_str()),
                quote_argument(&Glob::from_name(&summary.name).to_string())
            ),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn argument_is_quoted_only_if_it_has_shell_metacharacters() {
        assert_eq!(
            ["GID_order-sync", "订单", "vhost/queue"].map(quote_argument),
            ["GID_order-sync", "订单", "vhost/queue"]
        );
        assert_eq!(["$(date)", "a b", "it's", ""].map(quote_argument), ["'$(date)'", "'a b'", r"'it'\''s'", "''"]);
    }
}
