//! Reads the `[smtp]` and `[channels.NAME]` sections.

use mqwarden_channels::{
    ChannelSettings, Endpoint, alertmanager, dingtalk,
    email::{self, Credential, Login, Mailer, OAuthSettings, Security, SmtpSettings},
    feishu, pagerduty, slack, teams, webhook, wecom,
};
use secrecy::ExposeSecret;

use crate::{clusters::read_login, parse, reader::Section};

#[derive(Clone, Debug)]
pub enum Channel {
    /// A chat or webhook channel, which has its own notification queue.
    Service(ChannelSettings),
    /// A named list of addresses. All email shares one notification queue.
    Email(Vec<String>),
    /// A team's channel that cannot send, with the reason. Its notifications wait in its queue.
    Unusable(String),
}

pub const MISSING_SMTP_MESSAGE: &str = "sending email requires a mail server; add an [smtp] section with url and from";

pub fn read_smtp(section: &mut Section) -> Option<SmtpSettings> {
    section.require_key("url", "\"smtps://mail.example.com\"");
    section.require_key("from", "\"mqwarden <alerts@example.com>\"");
    let modes =
        [("required", Security::StartTls), ("offered", Security::StartTlsIfOffered), ("never", Security::Plain)];
    let starttls = section.read_value("starttls", parse::build_choice_parser(&modes));
    let server = section.read_value("url", SmtpSettings::parse_server_url);
    let from = section.read_value("from", email::parse_mailbox);
    let login = read_smtp_login(section);
    let allow_plaintext_auth = section.read_value("allow_plaintext_auth", parse::parse_boolean).unwrap_or(false);
    let ca_file = section.read_path("ca_file");
    let (host, port, security) = server?;
    if security == Security::Implicit && starttls.is_some() {
        section.add_error("starttls", "starttls does not apply to smtps://, which uses implicit TLS; remove starttls");
    }
    let smtp = SmtpSettings {
        host,
        port,
        security: starttls.unwrap_or(security),
        login,
        allow_plaintext_auth,
        from: from?,
        ca_file,
    };
    // Creating a mailer loads `ca_file`, and does not connect.
    if smtp.ca_file.is_some()
        && let Err(error) = Mailer::new(smtp.clone())
    {
        section.add_error("ca_file", error.to_string());
    }
    Some(smtp)
}

fn read_smtp_login(section: &mut Section) -> Option<Login> {
    let Some(mut oauth_section) = section.read_table("oauth") else {
        let login = read_login(section)?;
        return Some(Login { username: login.username, credential: Credential::Password(login.password) });
    };
    let settings = read_oauth(&mut oauth_section);
    section.require_key("username", "\"alerts@example.com\"");
    if section.read_password("password").is_some() {
        section.add_error("password", "both password and [smtp.oauth] are set; keep one of them");
    }
    let username = section.read_value("username", parse::parse_text)?;
    Some(Login { username, credential: Credential::OAuth(Box::new(settings?)) })
}

fn read_oauth(section: &mut Section) -> Option<OAuthSettings> {
    section.require_key("token_url", "\"https://login.microsoftonline.com/TENANT/oauth2/v2.0/token\"");
    section.require_key("client_id", "\"ID\"");
    section.require_key("client_secret", "\"${SMTP_CLIENT_SECRET}\"");
    let token_url = section.read_value("token_url", email::parse_token_url);
    let client_id = section.read_value("client_id", parse::parse_text);
    let client_secret = section.read_password("client_secret");
    let scope = section.read_value("scope", parse::parse_text);
    let refresh_token = section.read_password("refresh_token");
    Some(OAuthSettings {
        token_url: token_url?,
        client_id: client_id?,
        client_secret: client_secret?,
        scope,
        refresh_token,
    })
}

pub fn read_channel(section: &mut Section, has_smtp: bool) -> Option<Channel> {
    type ReadSettings = fn(&mut Section) -> Option<Channel>;
    let kinds: [(_, ReadSettings); _] = [
        ("dingtalk", read_dingtalk),
        ("email", read_email),
        ("feishu", read_feishu),
        ("lark", read_feishu),
        ("wecom", |section| {
            Some(Channel::Service(ChannelSettings::WeCom(wecom::Settings(read_endpoint(section, false)?))))
        }),
        ("slack", |section| {
            Some(Channel::Service(ChannelSettings::Slack(slack::Settings(read_endpoint(section, false)?))))
        }),
        ("teams", |section| {
            Some(Channel::Service(ChannelSettings::Teams(teams::Settings(read_endpoint(section, false)?))))
        }),
        ("pagerduty", read_pagerduty),
        ("webhook", |section| {
            Some(Channel::Service(ChannelSettings::Webhook(webhook::Settings(read_endpoint(section, true)?))))
        }),
        ("alertmanager", read_alertmanager),
    ];
    section.require_key("kind", "\"dingtalk\"");
    let Some(read_settings) = section.read_value("kind", parse::build_choice_parser(&kinds)) else {
        section.ignore_remaining_keys();
        return None;
    };
    let channel = read_settings(section)?;
    if matches!(channel, Channel::Email(_)) && !has_smtp {
        section.add_error("kind", MISSING_SMTP_MESSAGE);
    }
    Some(channel)
}

fn read_endpoint(section: &mut Section, supports_signing: bool) -> Option<Endpoint> {
    section.require_key("url", "\"${WEBHOOK_URL}\"");
    let parse_url = |text: &str| parse::parse_http_url(text).map(|url| url.as_str().into());
    let secret = supports_signing
        .then(|| section.read_secret("secret", |text| parse::parse_text(text.trim())))
        .flatten()
        .map(Into::into);
    let proxy = section.read_secret("proxy", parse_url);
    let url = section.read_secret("url", parse_url);
    Some(Endpoint { url: url?, secret, proxy })
}

fn read_dingtalk(section: &mut Section) -> Option<Channel> {
    let keyword = section.read_value("keyword", parse::parse_text);
    Some(Channel::Service(ChannelSettings::DingTalk(dingtalk::Settings {
        endpoint: read_endpoint(section, true)?,
        keyword,
    })))
}

fn read_feishu(section: &mut Section) -> Option<Channel> {
    let keyword = section.read_value("keyword", parse::parse_text);
    let at_users = section.read_list("at_users", feishu::parse_user_id);
    Some(Channel::Service(ChannelSettings::Feishu(feishu::Settings {
        endpoint: read_endpoint(section, true)?,
        keyword,
        at_users,
    })))
}

fn read_pagerduty(section: &mut Section) -> Option<Channel> {
    section.require_key("routing_key", "\"${PAGERDUTY_ROUTING_KEY}\"");
    let regions = [("us", pagerduty::US_BASE_URL), ("eu", pagerduty::EU_BASE_URL)];
    let region_url = section.read_value("region", parse::build_choice_parser(&regions));
    let custom_url = section.read_secret("url", parse::parse_http_url);
    if region_url.is_some() && custom_url.is_some() {
        section.add_error("region", "both region and url are set; keep one of them");
    }
    let proxy = section.read_secret("proxy", |text| parse::parse_http_url(text).map(|url| url.as_str().into()));
    let routing_key = section.read_secret("routing_key", pagerduty::parse_routing_key)?;
    // The key must not be sent to the default URL in place of one that could not be read.
    if custom_url.is_none() && (section.has_key("url") || section.has_key("url_file")) {
        return None;
    }
    let mut url = custom_url.or_else(|| region_url.unwrap_or(pagerduty::US_BASE_URL).parse().ok())?;
    let base_path = url.path().trim_end_matches('/').trim_end_matches(pagerduty::ALERT_PATH).to_owned();
    url.set_path(&(base_path + pagerduty::ALERT_PATH));
    let endpoint = Endpoint { url: url.as_str().into(), secret: Some(routing_key), proxy };
    Some(Channel::Service(ChannelSettings::PagerDuty(pagerduty::Settings(endpoint))))
}

fn read_alertmanager(section: &mut Section) -> Option<Channel> {
    const ALERTS_PATH: &str = "/api/v2/alerts";
    let endpoint = read_endpoint(section, false)?;
    let url =
        format!("{}{ALERTS_PATH}", endpoint.url.expose_secret().trim_end_matches('/').trim_end_matches(ALERTS_PATH))
            .into();
    Some(Channel::Service(ChannelSettings::Alertmanager(alertmanager::Settings(Endpoint { url, ..endpoint }))))
}

fn read_email(section: &mut Section) -> Option<Channel> {
    let recipients = section.read_list("to", email::parse_address);
    Some(Channel::Email(section.require_nonempty("to", "[\"name@example.com\"]", recipients)))
}
