//! SMTP connection settings, and parsers for server URLs and email addresses.

use std::path::PathBuf;

use lettre::{Address, message::Mailbox};
use secrecy::SecretString;
use url::Url;

use super::OAuthSettings;

#[derive(Clone, Debug)]
pub struct SmtpSettings {
    pub host: String,
    pub port: u16,
    pub security: Security,
    pub login: Option<Login>,
    pub allow_plaintext_auth: bool,
    pub from: Mailbox,
    pub ca_file: Option<PathBuf>,
}

#[derive(Clone, Debug)]
pub struct Login {
    pub username: String,
    pub credential: Credential,
}

#[derive(Clone, Debug)]
pub enum Credential {
    /// Authenticates with PLAIN or LOGIN.
    Password(SecretString),
    /// Authenticates with XOAUTH2.
    OAuth(Box<OAuthSettings>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Security {
    /// The TLS handshake precedes the SMTP greeting (SMTPS).
    Implicit,
    StartTls,
    StartTlsIfOffered,
    Plain,
}

impl SmtpSettings {
    /// Parses an `smtp://` or `smtps://` URL into its host, port and TLS mode.
    pub fn parse_server_url(url: &str) -> Result<(String, u16, Security), String> {
        // The URL is omitted from errors, since it may contain a password.
        let invalid_url_error =
            "the SMTP URL is invalid; write smtps://HOST for TLS on port 465, or smtp://HOST:PORT for STARTTLS";
        let url = Url::parse(url.trim()).map_err(|_| invalid_url_error)?;
        let (port, security) = match (url.scheme(), url.port()) {
            ("smtps", port) | ("smtp", port @ Some(465)) => (port.unwrap_or(465), Security::Implicit),
            ("smtp", port) => (port.unwrap_or(25), Security::StartTlsIfOffered),
            _ => return Err(invalid_url_error.into()),
        };
        if !url.username().is_empty() {
            return Err("the SMTP URL contains credentials; set `username` and `password` instead".into());
        }
        Ok((url.host_str().ok_or(invalid_url_error)?.trim_matches(['[', ']']).to_owned(), port, security))
    }
}

/// Parses an address without a display name. It must be ASCII, since not every server supports SMTPUTF8.
pub fn parse_address(text: &str) -> Result<String, String> {
    let address = text.parse::<Address>().ok().filter(|_| text.is_ascii());
    let address = address.ok_or_else(|| format!("{text:?} is not an email address; write name@example.com"))?;
    Ok(format!("{}@{}", address.user(), address.domain().to_ascii_lowercase()))
}

/// Parses a sender address with an optional display name.
pub fn parse_mailbox(text: &str) -> Result<Mailbox, String> {
    let mailbox = text.trim().parse::<Mailbox>().ok().filter(|mailbox| mailbox.email.to_string().is_ascii());
    mailbox.ok_or_else(|| {
        format!("{text:?} is not a sender address; write alerts@example.com, or mqwarden <alerts@example.com>")
    })
}
