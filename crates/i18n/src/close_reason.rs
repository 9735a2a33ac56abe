//! The text of the reason for which an incident closed.

use mqwarden_core::incident::CloseReason;

use crate::Translator;

impl Translator {
    pub fn format_close_reason(&self, reason: CloseReason) -> String {
        self.get_message(&format!("close-reason-{}", reason.as_str()))
    }
}
