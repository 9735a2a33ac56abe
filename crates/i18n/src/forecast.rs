//! Formats the time until a backlog expires, and the idle time of producers.

use std::time::Duration;

use mqwarden_core::expiry::{Expiry, ExpiryCause, ExpiryWarning, MissingInput};

use crate::{Translator, evidence::format_partition, format_number, sanitize_text};

impl Translator {
    /// Returns the time left, or the word for "never" or "unknown".
    pub fn format_expiry(&self, expiry: &Expiry) -> String {
        match expiry {
            Expiry::After(seconds) => self.format_time_left(Duration::from_secs(*seconds)),
            Expiry::Never => self.get_message("expiry-never"),
            Expiry::Unknown(_) => self.get_message("not-known"),
        }
    }

    pub(crate) fn format_time_left(&self, time_left: Duration) -> String {
        match time_left.as_secs() {
            0 => self.get_message("expiry-now"),
            _ => self.format_message("expiry-after", &[("time", &self.format_duration(time_left))]),
        }
    }

    /// Returns the reason why the time until expiry is unknown.
    pub fn format_missing_input(&self, missing_input: &MissingInput) -> String {
        match missing_input {
            MissingInput::ProduceRate => self.get_message("expiry-needs-rate"),
            MissingInput::Age => self.get_message("expiry-needs-age"),
            MissingInput::Backlog => self.get_message("expiry-needs-backlog"),
            MissingInput::Settings => self.get_message("expiry-needs-settings"),
            MissingInput::MessageSize(reason) | MissingInput::UnreadableSettings(reason) => self.describe_error(reason),
        }
    }

    pub(crate) fn format_expiry_warning(&self, warning: &ExpiryWarning) -> String {
        let limit = match warning.cause {
            ExpiryCause::MaxAge(max_age) => {
                self.format_message("expiry-max-age", &[("time", &self.format_duration(max_age))])
            }
            ExpiryCause::Capacity(count) => self.format_message("expiry-capacity", &[("n", &format_number(count))]),
        };
        self.format_message(
            if warning.is_dead_lettered { "expiry-dead-letters" } else { "expiry-deletes" },
            &[
                ("partition", &format_partition(&warning.partition_id)),
                ("waiting", &format_number(warning.backlog_count)),
                ("when", &self.format_time_left(warning.time_left)),
                ("limit", &limit),
            ],
        )
    }

    /// `scope` has the topic patterns of the rule, and is empty if it has none.
    pub(crate) fn format_producer_idle(&self, actual: Duration, max: Duration, scope: &str) -> String {
        self.format_message(
            if scope.is_empty() { "breach-idle" } else { "breach-idle-topics" },
            &[
                ("actual", &self.format_duration(actual)),
                ("max", &self.format_duration(max)),
                ("topics", &sanitize_text(scope)),
            ],
        )
    }
}
