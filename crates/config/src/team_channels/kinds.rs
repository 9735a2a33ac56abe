//! The kinds of channel that a team can add, with their fields and their services' hosts.

pub struct ChannelKind {
    /// The `kind` of a `[channels.NAME]` section.
    pub name: &'static str,
    pub secret_fields: &'static [&'static str],
    pub plain_fields: &'static [&'static str],
    /// The hosts that need no item in `allowed_hosts`.
    pub service_hosts: &'static [&'static str],
}

const FEISHU: ChannelKind = ChannelKind {
    name: "feishu",
    secret_fields: &["url", "secret"],
    plain_fields: &["keyword", "at_users"],
    service_hosts: &["open.feishu.cn", "open.larksuite.com"],
};

const URL_ONLY: ChannelKind = ChannelKind { name: "", secret_fields: &["url"], plain_fields: &[], service_hosts: &[] };

pub const CHANNEL_KINDS: &[ChannelKind] = &[
    ChannelKind {
        name: "dingtalk",
        secret_fields: &["url", "secret"],
        plain_fields: &["keyword"],
        service_hosts: &["oapi.dingtalk.com"],
    },
    FEISHU,
    ChannelKind { name: "lark", ..FEISHU },
    ChannelKind { name: "wecom", service_hosts: &["qyapi.weixin.qq.com"], ..URL_ONLY },
    ChannelKind { name: "slack", service_hosts: &["hooks.slack.com"], ..URL_ONLY },
    // Any Azure tenant can run a workflow of its own on the Workflows domains, so an admin must name the host.
    ChannelKind { name: "teams", ..URL_ONLY },
    ChannelKind {
        name: "pagerduty",
        secret_fields: &["routing_key", "url"],
        plain_fields: &["region"],
        service_hosts: &["events.pagerduty.com", "events.eu.pagerduty.com"],
    },
    ChannelKind { name: "email", secret_fields: &[], plain_fields: &["to"], service_hosts: &[] },
    ChannelKind { name: "webhook", secret_fields: &["url", "secret"], ..URL_ONLY },
    ChannelKind { name: "alertmanager", ..URL_ONLY },
];

impl ChannelKind {
    pub fn find(name: &str) -> Option<&'static Self> {
        CHANNEL_KINDS.iter().find(|kind| kind.name == name)
    }
}
