//! Posts notifications as JSON to any URL, signed with the headers of the Standard Webhooks specification.

use std::time::Duration;

use base64::{Engine, engine::general_purpose::STANDARD};
use jiff::Timestamp;
use reqwest::StatusCode;
use secrecy::ExposeSecret;
use serde_json::{Value, json};
use url::Url;

use crate::{
    http::{self, Endpoint, HttpProvider, ResponseClass},
    outbound::OutboundNotification,
    render::{NotificationRecord, RenderedMessage, Renderer},
};

const MAX_NOTIFICATIONS_PER_REQUEST: usize = 100;

#[derive(Clone, Debug)]
pub struct Settings(pub Endpoint);

/// Returns the Standard Webhooks headers of one request. `webhook-signature` is omitted if `secret` is `None`.
pub fn build_signature_headers(
    secret: Option<&secrecy::SecretString>,
    id: &str,
    body: &[u8],
    now: Timestamp,
) -> Vec<(&'static str, String)> {
    // Dots delimit the parts of the signed text, so `id` must not contain any.
    let id = id.replace('.', "-");
    let timestamp = now.as_second().to_string();
    let signature = secret.map(ExposeSecret::expose_secret).map(|secret| {
        let key = secret.strip_prefix("whsec_").and_then(|key| STANDARD.decode(key).ok()).unwrap_or(secret.into());
        (
            "webhook-signature",
            format!("v1,{}", http::compute_signature(&key, [format!("{id}.{timestamp}.").as_bytes(), body].concat())),
        )
    });
    [("webhook-id", id), ("webhook-timestamp", timestamp)].into_iter().chain(signature).collect()
}

impl HttpProvider for Settings {
    fn endpoint(&self) -> &Endpoint {
        &self.0
    }

    fn get_rate_limit(&self) -> Option<(usize, Duration)> {
        None
    }

    fn get_max_body_bytes(&self, _: &RenderedMessage) -> usize {
        usize::MAX
    }

    fn build_request_body(&self, message: &RenderedMessage, _: &mut Url, now: Timestamp) -> Value {
        let id = format!("test-{}", now.as_nanosecond());
        json!({"notices": [{"id": id, "event": "test", "at": now, "subject": message.subject, "body": message.body}]})
    }

    fn build_records_body(&self, batch: &[&OutboundNotification], renderer: &Renderer) -> Option<(Value, usize)> {
        let records = Vec::from_iter(batch.iter().take(MAX_NOTIFICATIONS_PER_REQUEST).map(|outbound| {
            let mut record = json!(NotificationRecord::new(
                &outbound.notification,
                renderer.render_notification(&outbound.notification, usize::MAX),
                renderer
            ));
            record["id"] = outbound.id.clone().into();
            record
        }));
        Some((json!({"notices": records}), records.len()))
    }

    fn build_headers(&self, id: &str, body: &str, now: Timestamp) -> Vec<(&'static str, String)> {
        build_signature_headers(self.0.secret.as_ref(), id, body.as_bytes(), now)
    }

    fn classify_response(&self, status: StatusCode, _: &str) -> ResponseClass {
        http::classify_status(status)
    }
}
