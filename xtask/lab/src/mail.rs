//! A real SMTP server that records the messages that it receives.

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{Certificates, Driver, driver::Program};

pub const SERVER: Program = Program {
    class: "MailDriver",
    source: include_str!("../java/MailDriver.java"),
    artifacts: &["com.github.davidmoten:subethasmtp:7.2.2", "org.slf4j:slf4j-simple:2.0.20"],
};

#[derive(Clone, Debug, Deserialize)]
pub struct Mail {
    pub to: String,
    pub subject: String,
    pub body: String,
    pub id: String,
}

pub struct SmtpServer(pub Driver);

impl SmtpServer {
    pub fn start(certificates: Option<&Certificates>) -> Result<Self> {
        let options = certificates.iter().flat_map(|certificates| {
            let password = format!("-Djavax.net.ssl.keyStorePassword={}", Certificates::PASSWORD);
            [format!("-Djavax.net.ssl.keyStore={}", certificates.path("server.p12")), password]
        });
        Ok(Self(SERVER.start(&Vec::from_iter(options), &[])?))
    }

    /// `mode` is `plain`, `starttls` or `implicit`.
    pub fn listen(&mut self, port: u16, mode: &str, password: Option<&str>) -> Result<()> {
        self.0.try_call("consume", json!({"id": port, "port": port, "mode": mode, "password": password})).map(drop)
    }

    /// Listens with STARTTLS, and accepts only XOAUTH2 with `username` and the bearer `token`.
    pub fn listen_with_xoauth2(&mut self, port: u16, username: &str, token: &str) -> Result<()> {
        let arguments = json!({"id": port, "port": port, "mode": "starttls", "username": username, "token": token});
        self.0.try_call("consume", arguments).map(drop)
    }

    pub fn get_mails(&mut self) -> Result<Vec<Mail>> {
        Ok(serde_json::from_value(self.0.try_call("mails", Value::Null)?)?)
    }
}
