use mqwarden_lab::mail::{Mail, SmtpServer};

use super::*;

/// An SMTP server without TLS or authentication.
pub struct SmtpFixture {
    pub catcher: SmtpServer,
    pub port: u16,
}

impl SmtpFixture {
    pub fn start() -> Self {
        let mut mailbox = Self { catcher: SmtpServer::start(None).unwrap(), port: find_free_port() };
        mailbox.catcher.listen(mailbox.port, "plain", None).unwrap();
        mailbox
    }

    pub fn format_section(&self) -> String {
        format!("[smtp]\nurl = \"smtp://127.0.0.1:{}\"\nfrom = \"mqwarden <alerts@example.com>\"\n", self.port)
    }

    pub fn list_mails(&mut self, address: &str) -> Vec<Mail> {
        self.catcher.get_mails().unwrap().into_iter().filter(|mail| mail.to == address).collect()
    }

    #[track_caller]
    pub fn wait_for_mails(&mut self, address: &str, count: usize) -> Vec<Mail> {
        wait_until(|| self.list_mails(address), |mails| mails.len() >= count)
    }
}
