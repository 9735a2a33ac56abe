//! The input and the result of a send.

use mqwarden_core::{delivery::DeliveryResult, incident::Notification};

/// A notification with its delivery id and, for email, its recipient address.
#[derive(Clone, Debug)]
pub struct OutboundNotification {
    /// Unique for each notification and constant across attempts, so that receivers can deduplicate.
    pub id: String,
    pub address: String,
    pub notification: Notification,
}

/// The result of sending one message.
#[derive(Debug)]
pub struct SendResult {
    pub outcome: DeliveryResult,
    /// The service's response, with secrets redacted.
    pub response: String,
    /// Whether the service has locked out all senders that use this token. `outcome` has the duration.
    pub is_throttled: bool,
    /// An HTTP service rejected this message's size or content. The next attempt sends a smaller one.
    pub is_content_rejected: bool,
}
