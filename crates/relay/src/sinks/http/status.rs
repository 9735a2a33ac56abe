//! Converts an endpoint's status codes to delivery results.
//!
//! No reason quotes the response: it may echo the payload or the URL, and a reason is shown to viewers and sent to
//! chats.

use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use mqwarden_core::delivery::DeliveryResult;

/// Statuses that either the message or the state of the endpoint can cause.
const INCONCLUSIVE_STATUSES: [u16; 6] = [401, 403, 429, 502, 503, 504];
const REDIRECT_STATUSES: [u16; 5] = [301, 302, 303, 307, 308];
const MAX_RETRY_AFTER_SECONDS: u64 = 60;
/// nginx completes the handshake without a valid client certificate, and then responds with 400 and one of these.
const CERTIFICATE_ERROR_TITLES: [&str; 2] =
    ["<title>400 No required SSL certificate was sent</title>", "<title>400 The SSL certificate error</title>"];
pub const CERTIFICATE_ADVICE: &str = "set `cert_file` and `key_file` to a current client certificate that it trusts";

#[derive(Debug, Default)]
pub struct Response {
    pub status: u16,
    pub retry_after_seconds: Option<u64>,
    /// The response has a `WWW-Authenticate` header.
    pub has_challenge: bool,
    /// `None` if the body is incomplete, malformed or above the size limit.
    pub body: Option<Bytes>,
}

impl Response {
    pub fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }

    fn is_redirect(&self) -> bool {
        REDIRECT_STATUSES.contains(&self.status)
    }

    pub fn rejects_certificate(&self) -> bool {
        let has_title = |body: &[u8]| {
            str::from_utf8(body).is_ok_and(|page| CERTIFICATE_ERROR_TITLES.iter().any(|title| page.contains(title)))
        };
        // Configurations of nginx can expose its internal statuses for these errors.
        matches!(self.status, 495 | 496) || (self.status == 400 && self.body.as_deref().is_some_and(has_title))
    }

    pub fn rejects_credentials(&self) -> bool {
        matches!(self.status, 401 | 403) || self.rejects_certificate()
    }

    /// Returns whether the request's credentials, if it had any, may have caused this response. A proxy that signs users
    /// in redirects a request whose credentials it rejects, and RFC 6750 permits a challenge with status 400.
    pub fn may_reject_credentials(&self) -> bool {
        self.rejects_credentials() || self.is_redirect() || (self.has_challenge && !self.is_success())
    }

    /// Describes a response that is not a success.
    pub fn describe_failure(&self) -> String {
        let summary = format!("the endpoint responded with HTTP {}", format_status(self.status));
        if self.rejects_certificate() {
            format!("{summary}, because the client certificate is missing or invalid; {CERTIFICATE_ADVICE}")
        } else if self.is_redirect() {
            format!("{summary}; redirects are not followed, so give the final `url`")
        } else if self.status == 401 || self.has_challenge {
            format!("{summary}; check the credentials in `to`")
        } else {
            summary
        }
    }

    /// Returns the result of the request as a whole. `has_credentials` is true if the request had credentials.
    pub fn classify(&self, has_credentials: bool) -> DeliveryResult {
        if self.is_success() {
            return DeliveryResult::Delivered;
        }
        let reason = self.describe_failure();
        let is_inconclusive = INCONCLUSIVE_STATUSES.contains(&self.status)
            || self.rejects_certificate()
            || (has_credentials && self.may_reject_credentials());
        if is_inconclusive {
            DeliveryResult::Inconclusive { reason, retry_in: self.get_retry_delay() }
        } else {
            DeliveryResult::Failed(reason)
        }
    }

    /// Returns the result of a message for which the body of this response has `status`.
    pub fn classify_message_status(&self, status: u16) -> DeliveryResult {
        let format_reason = || format!("the endpoint returned status {} for the message", format_status(status));
        match status {
            200..300 => DeliveryResult::Delivered,
            _ if INCONCLUSIVE_STATUSES.contains(&status) => {
                DeliveryResult::Inconclusive { reason: format_reason(), retry_in: self.get_retry_delay() }
            }
            _ => DeliveryResult::Failed(format_reason()),
        }
    }

    fn get_retry_delay(&self) -> Option<Duration> {
        self.retry_after_seconds.map(|seconds| Duration::from_secs(seconds.clamp(1, MAX_RETRY_AFTER_SECONDS)))
    }
}

fn format_status(status: u16) -> String {
    let phrase = StatusCode::from_u16(status).ok().and_then(|status| status.canonical_reason());
    phrase.map_or(status.to_string(), |phrase| format!("{status} {phrase}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failure_with_a_challenge_is_inconclusive_only_with_credentials() {
        let build_response = |status, has_challenge| Response { status, has_challenge, ..Response::default() };
        for status in [400, 500] {
            assert!(matches!(build_response(status, true).classify(true), DeliveryResult::Inconclusive { .. }));
            assert!(matches!(build_response(status, true).classify(false), DeliveryResult::Failed(_)));
            assert!(matches!(build_response(status, false).classify(true), DeliveryResult::Failed(_)));
        }
        assert!(!build_response(200, true).may_reject_credentials());
    }
}
