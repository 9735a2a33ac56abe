//! The settings of one channel, of any kind.

use sha2::{Digest, Sha256};

use crate::{
    alertmanager, dingtalk, email, feishu,
    http::{Endpoint, HttpProvider},
    pagerduty, slack, teams, webhook, wecom,
};

#[derive(Clone, Debug, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum ChannelSettings {
    DingTalk(dingtalk::Settings),
    Feishu(feishu::Settings),
    WeCom(wecom::Settings),
    Slack(slack::Settings),
    Teams(teams::Settings),
    PagerDuty(pagerduty::Settings),
    Webhook(webhook::Settings),
    Alertmanager(alertmanager::Settings),
    Email(email::SmtpSettings),
}

impl ChannelSettings {
    /// Returns the `kind` that selects this variant in the config.
    pub fn kind(&self) -> &'static str {
        self.into()
    }

    /// Returns `None` for email.
    pub fn get_endpoint(&self) -> Option<&Endpoint> {
        Some(match self {
            Self::DingTalk(settings) => settings.endpoint(),
            Self::Feishu(settings) => settings.endpoint(),
            Self::WeCom(settings) => settings.endpoint(),
            Self::Slack(settings) => settings.endpoint(),
            Self::Teams(settings) => settings.endpoint(),
            Self::PagerDuty(settings) => settings.endpoint(),
            Self::Webhook(settings) => settings.endpoint(),
            Self::Alertmanager(settings) => settings.endpoint(),
            Self::Email(_) => return None,
        })
    }

    /// Returns a hash that identifies the destination without revealing a secret.
    pub fn compute_fingerprint(&self) -> String {
        let destination = match self {
            Self::DingTalk(settings) => settings.get_destination(),
            Self::Feishu(settings) => settings.get_destination(),
            Self::WeCom(settings) => settings.get_destination(),
            Self::Slack(settings) => settings.get_destination(),
            Self::Teams(settings) => settings.get_destination(),
            Self::PagerDuty(settings) => settings.get_destination(),
            Self::Webhook(settings) => settings.get_destination(),
            Self::Alertmanager(settings) => settings.get_destination(),
            Self::Email(smtp) => format!("{} {} {}", smtp.host, smtp.port, smtp.from),
        };
        hex::encode(&Sha256::digest(destination)[..8])
    }
}
