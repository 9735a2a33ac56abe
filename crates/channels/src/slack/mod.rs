//! Slack's incoming webhook. Text is sent in `plain_text` blocks, which Slack does not parse as markup.

use std::time::Duration;

use jiff::Timestamp;
use reqwest::StatusCode;
use serde_json::{Value, json};
use url::Url;

use crate::{
    http::{self, Endpoint, HttpProvider, ResponseClass},
    render::RenderedMessage,
};

const MAX_CHARS_PER_BLOCK: usize = 3000;

#[derive(Clone, Debug)]
pub struct Settings(pub Endpoint);

fn escape_text(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

impl HttpProvider for Settings {
    fn endpoint(&self) -> &Endpoint {
        &self.0
    }

    fn get_rate_limit(&self) -> Option<(usize, Duration)> {
        Some((1, Duration::from_millis(1500)))
    }

    /// This size needs 10 blocks; Slack allows 50.
    fn get_max_body_bytes(&self, _: &RenderedMessage) -> usize {
        30_000
    }

    fn build_request_body(&self, message: &RenderedMessage, _: &mut Url, _: Timestamp) -> Value {
        let characters: Vec<_> = format!("{}\n{}", message.subject, message.body).chars().collect();
        let text_blocks = characters
            .chunks(MAX_CHARS_PER_BLOCK)
            .map(|part| json!({"type": "plain_text", "text": String::from_iter(part), "emoji": false}));
        let link = message.link.iter().map(|link| json!({"type": "mrkdwn", "text": escape_text(&link.to_string())}));
        let blocks: Vec<_> = text_blocks.chain(link).map(|text| json!({"type": "section", "text": text})).collect();
        json!({"text": escape_text(&message.subject), "blocks": blocks})
    }

    fn classify_response(&self, status: StatusCode, body: &str) -> ResponseClass {
        match body.trim() {
            "invalid_token" => ResponseClass::Misconfigured("check `url`"),
            response if status.is_success() && response != "ok" => ResponseClass::Unavailable,
            _ => http::classify_status(status),
        }
    }
}
