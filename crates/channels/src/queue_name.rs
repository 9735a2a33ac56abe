//! The names of notification queues. They are stored in notification rows and in lease names.

use std::{borrow::Cow, fmt};

use crate::settings::ChannelSettings;

const EMAIL_QUEUE: &str = "@email";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QueueName(Cow<'static, str>);

impl QueueName {
    /// The queue of all email. It is not a valid channel name, so it cannot collide with one.
    pub const EMAIL: Self = Self(Cow::Borrowed(EMAIL_QUEUE));

    /// Returns the queue of the HTTP channel `channel_name` in a server's store.
    pub fn from_channel(channel_name: &str) -> Self {
        Self(channel_name.to_owned().into())
    }

    /// Returns a queue that is named after the destination in `settings`. Configs that share a store use it, since
    /// they may have different names for one destination.
    pub fn from_destination(settings: &ChannelSettings) -> Self {
        let prefix = if let ChannelSettings::Email(_) = settings { EMAIL_QUEUE } else { settings.kind() };
        Self(format!("{prefix}:{}", settings.compute_fingerprint()).into())
    }

    pub fn is_email(&self) -> bool {
        self.0.starts_with(EMAIL_QUEUE)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for QueueName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Endpoint, dingtalk, wecom};

    #[test]
    fn destination_queue_names_match_stored_values() {
        let endpoint = Endpoint { url: "abc".into(), secret: None, proxy: None };
        let wecom = ChannelSettings::WeCom(wecom::Settings(endpoint.clone()));
        let dingtalk = ChannelSettings::DingTalk(dingtalk::Settings { endpoint, keyword: None });
        // The suffix is the first 8 bytes of SHA-256("abc").
        assert_eq!(QueueName::from_destination(&wecom).as_str(), "wecom:ba7816bf8f01cfea");
        assert_eq!(QueueName::from_destination(&dingtalk).as_str(), "dingtalk:ba7816bf8f01cfea");
        assert!(QueueName::EMAIL.is_email() && !QueueName::from_channel("email").is_email());
    }
}
