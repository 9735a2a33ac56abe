//! The time until a group's backlog expires, and the idle time of its producers.

use mqwarden_core::{
    Name,
    expiry::Expiry,
    producer::{IdleLimit, ProducerStatus},
};
use mqwarden_i18n::Translator;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Expiry)]
pub struct ExpiryView {
    /// `after`, `never` or `unknown`.
    pub state: String,
    /// With `after`: the earliest time from the scan at which the broker may delete a message that is now unread.
    pub seconds: Option<u64>,
    /// With `unknown`: the reason.
    pub reason: Option<String>,
}

impl ExpiryView {
    pub fn new(expiry: &Expiry, translator: &Translator) -> Self {
        let reason = match expiry {
            Expiry::Unknown(missing_input) => Some(translator.format_missing_input(missing_input)),
            _ => None,
        };
        Self { state: expiry.as_str().into(), seconds: expiry.get_seconds(), reason }
    }
}

/// The value for the response of a server that does not report an expiry.
impl Default for ExpiryView {
    fn default() -> Self {
        Self { state: "unknown".into(), seconds: None, reason: None }
    }
}

/// The arrivals on those topics of a group for which one rule sets `max_producer_idle`.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Producer)]
pub struct ProducerView {
    /// The rule's topic patterns, separated by commas. Empty if it has none.
    #[schema(value_type = String)]
    pub topics: Name,
    /// The time in which no message is known to have arrived.
    pub idle_seconds: Option<u64>,
    /// With `auto`, this is null until the topics have been idle for 10 minutes.
    pub max_idle_seconds: Option<u64>,
    pub auto: bool,
    /// The history is too short for `auto`, which raises no alert meanwhile.
    pub learning: bool,
}

impl From<&ProducerStatus> for ProducerView {
    fn from(status: &ProducerStatus) -> Self {
        Self {
            topics: status.scope.clone(),
            idle_seconds: status.idle_duration.map(|duration| duration.as_secs()),
            max_idle_seconds: status.max_idle.map(|duration| duration.as_secs()),
            auto: status.setting == IdleLimit::Auto,
            learning: status.is_learning,
        }
    }
}
