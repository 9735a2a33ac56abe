//! PagerDuty's Events API v2. Each request carries one event, so incidents are never merged into a digest. An incident
//! is one alert, and a one-off report is a change event, which pages nobody and needs no resolution.

use std::time::Duration;

use jiff::Timestamp;
use mqwarden_core::{
    incident::{Event, Notification},
    rules::SeverityLevel,
};
use reqwest::StatusCode;
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};
use url::Url;

use crate::{
    http::{self, Endpoint, HttpProvider, ResponseClass},
    outbound::OutboundNotification,
    render::{NotificationRecord, RenderedMessage, Renderer},
};

pub const US_BASE_URL: &str = "https://events.pagerduty.com";
pub const EU_BASE_URL: &str = "https://events.eu.pagerduty.com";
pub const ALERT_PATH: &str = "/v2/enqueue";
const CHANGE_PATH: &str = "/v2/change/enqueue";
const ROUTING_KEY_LENGTH: usize = 32;
/// PagerDuty's limit is 1,024 characters.
const MAX_SUMMARY_BYTES: usize = 1024;
const MAX_NAME_BYTES: usize = 255;
/// JSON escapes a byte as at most six, so a request stays below PagerDuty's limit of 512 KB.
const MAX_DESCRIPTION_BYTES: usize = 64_000;
/// A longer link is omitted. Its length depends on a group name.
const MAX_LINK_BYTES: usize = 8000;
const MAX_LISTED_TOPICS: usize = 100;
const TEST_DEDUP_KEY: &str = "mqwarden-test";

/// The endpoint's URL ends in `ALERT_PATH`, and its secret is the routing key.
#[derive(Clone, Debug)]
pub struct Settings(pub Endpoint);

/// The error does not quote `text`, which is a secret.
pub fn parse_routing_key(text: &str) -> Result<SecretString, String> {
    let key = text.trim();
    if key.len() != ROUTING_KEY_LENGTH || !key.chars().all(|character| character.is_ascii_alphanumeric()) {
        return Err(format!(
            "the routing key must have {ROUTING_KEY_LENGTH} letters and digits; \
             copy the Integration Key of an Events API v2 integration"
        ));
    }
    Ok(key.into())
}

fn truncate_text(text: &str, max_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(max_bytes)]
}

/// Returns the `payload` fields that alert events and change events share.
fn build_payload(record: &NotificationRecord) -> Value {
    json!({
        "summary": truncate_text(&record.subject, MAX_SUMMARY_BYTES),
        "source": truncate_text(record.cluster, MAX_NAME_BYTES),
        "timestamp": format!("{:.3}", record.at),
        "custom_details": {
            "description": truncate_text(&record.body, MAX_DESCRIPTION_BYTES),
            "labels": record.labels,
            "verdict": record.verdict,
            "outcome": record.outcome,
        },
    })
}

impl Settings {
    fn get_routing_key(&self) -> &str {
        self.0.secret.as_ref().map_or("", ExposeSecret::expose_secret)
    }

    fn build_alert_event(&self, action: &str, dedup_key: &str) -> Value {
        json!({"routing_key": self.get_routing_key(), "event_action": action, "dedup_key": dedup_key})
    }

    fn build_event(&self, notification: &Notification, renderer: &Renderer) -> Value {
        let dedup_key = format!("mqwarden-{}", notification.incident_id);
        let mut event = match notification.event {
            Event::Reported => json!({"routing_key": self.get_routing_key()}),
            Event::Assigned => return self.build_alert_event("acknowledge", &dedup_key),
            event if event.is_closing() => return self.build_alert_event("resolve", &dedup_key),
            _ => self.build_alert_event("trigger", &dedup_key),
        };
        let message = renderer.render_notification(notification, MAX_LISTED_TOPICS);
        let links = message.link.iter().filter(|link| link.url.len() <= MAX_LINK_BYTES);
        event["links"] = Value::from_iter(links.map(|link| json!({"href": link.url, "text": link.label})));
        let record = NotificationRecord::new(notification, message, renderer);
        let mut payload = build_payload(&record);
        if notification.event != Event::Reported {
            payload["severity"] = record.severity.unwrap_or(SeverityLevel::Critical).as_str().into();
            payload["class"] = record.kind.into();
            if let Some(group) = record.group {
                payload["component"] = truncate_text(group, MAX_NAME_BYTES).into();
            }
        }
        event["payload"] = payload;
        event
    }
}

impl HttpProvider for Settings {
    fn endpoint(&self) -> &Endpoint {
        &self.0
    }

    /// All services of a region share one URL.
    fn get_destination(&self) -> String {
        format!("{} {}", self.0.url.expose_secret(), self.get_routing_key())
    }

    /// PagerDuty allows about 120 events a minute for each routing key.
    fn get_rate_limit(&self) -> Option<(usize, Duration)> {
        Some((110, Duration::from_secs(60) + http::REQUEST_TIMEOUT))
    }

    /// `build_event` truncates each field instead.
    fn get_max_body_bytes(&self, _: &RenderedMessage) -> usize {
        usize::MAX
    }

    fn build_request_body(&self, message: &RenderedMessage, _: &mut Url, _: Timestamp) -> Value {
        let mut event = self.build_alert_event("trigger", TEST_DEDUP_KEY);
        event["payload"] = json!({
            "summary": truncate_text(&message.subject, MAX_SUMMARY_BYTES),
            "source": "mqwarden",
            "severity": SeverityLevel::Info,
            "custom_details": {"description": message.body},
        });
        event
    }

    fn build_test_cleanup_body(&self) -> Option<Value> {
        Some(self.build_alert_event("resolve", TEST_DEDUP_KEY))
    }

    /// The key of a ruleset, which begins with `R`, accepts no change events.
    fn is_supported(&self, notification: &Notification) -> bool {
        notification.event != Event::Reported || !self.get_routing_key().starts_with('R')
    }

    fn build_records_body(&self, batch: &[&OutboundNotification], renderer: &Renderer) -> Option<(Value, usize)> {
        Some((self.build_event(&batch.first()?.notification, renderer), 1))
    }

    fn build_records_url(&self, mut url: Url, first_notification: &Notification) -> Url {
        if first_notification.event == Event::Reported {
            let path = format!("{}{CHANGE_PATH}", url.path().trim_end_matches(ALERT_PATH));
            url.set_path(&path);
        }
        url
    }

    fn classify_response(&self, status: StatusCode, body: &str) -> ResponseClass {
        let names_routing_key = body.to_ascii_lowercase().replace('_', " ").contains("routing key");
        match status {
            StatusCode::ACCEPTED => ResponseClass::Accepted,
            StatusCode::BAD_REQUEST if names_routing_key => {
                ResponseClass::Misconfigured("check `routing_key` and `region`")
            }
            // Any other success is from a proxy or from another server.
            _ if status.is_success() => ResponseClass::Misconfigured("expected HTTP 202; check `url` and `proxy`"),
            _ => http::classify_status(status),
        }
    }
}
