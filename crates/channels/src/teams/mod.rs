//! Microsoft Teams, through a workflow with the trigger "When a Teams webhook request is received". Messages are
//! Adaptive Cards, with users' text only in `TextRun` elements, which Teams does not parse as Markdown.

use std::time::Duration;

use jiff::Timestamp;
use reqwest::StatusCode;
use secrecy::ExposeSecret;
use serde_json::{Value, json};
use url::Url;

use crate::{
    http::{self, Endpoint, HttpProvider, ResponseClass},
    markup,
    render::{Category, RenderedMessage},
};

/// The endpoint's URL contains the signature that authorizes a request.
#[derive(Clone, Debug)]
pub struct Settings(pub Endpoint);

impl Settings {
    /// Returns whether the URL is that of an Office 365 connector, which Microsoft has replaced with workflows.
    pub fn has_connector_url(&self) -> bool {
        let url = Url::parse(self.0.url.expose_secret());
        url.is_ok_and(|url| url.host_str().is_some_and(|host| host.ends_with(".office.com")))
    }
}

/// `{{` would start a `DATE` or `TIME` function, which a card evaluates in any text.
fn build_text_run(text: &str) -> Value {
    json!({"type": "TextRun", "text": markup::disable_tags(&markup::disable_urls(text)).replace("{{", "｛｛")})
}

fn build_card(message: &RenderedMessage) -> Value {
    let mut title = build_text_run(&message.subject);
    title["weight"] = "Bolder".into();
    title["color"] = match message.category {
        Category::Problem => "Attention",
        Category::Information => "Default",
        Category::Recovery => "Good",
    }
    .into();
    let lines = message.body.lines().filter(|line| !line.trim().is_empty()).map(build_text_run);
    let blocks = [title].into_iter().chain(lines);
    let blocks = blocks.map(|run| json!({"type": "RichTextBlock", "spacing": "Small", "inlines": [run]}));
    let actions =
        message.link.iter().map(|link| json!({"type": "Action.OpenUrl", "title": link.label, "url": link.url}));
    json!({
        "$schema": "http://adaptivecards.io/schemas/adaptive-card.json",
        "type": "AdaptiveCard",
        "version": "1.2",
        "msteams": {"width": "Full"},
        "body": Value::from_iter(blocks),
        "actions": Value::from_iter(actions),
    })
}

impl HttpProvider for Settings {
    fn endpoint(&self) -> &Endpoint {
        &self.0
    }

    /// The workflow's bot may post 25 messages in 300 s. The trigger accepts further requests, whose runs then fail.
    fn get_rate_limit(&self) -> Option<(usize, Duration)> {
        Some((23, Duration::from_secs(300) + http::REQUEST_TIMEOUT))
    }

    /// Teams allows about 28 KB, including its own markup. A larger message also fails only after it was accepted.
    fn get_max_body_bytes(&self, _: &RenderedMessage) -> usize {
        24_000
    }

    fn build_request_body(&self, message: &RenderedMessage, _: &mut Url, _: Timestamp) -> Value {
        let attachment = json!({
            "contentType": "application/vnd.microsoft.card.adaptive",
            "contentUrl": null,
            "content": build_card(message),
        });
        json!({"type": "message", "attachments": [attachment]})
    }

    fn classify_response(&self, status: StatusCode, body: &str) -> ResponseClass {
        // These arrive with HTTP 400, which would otherwise park the notification.
        if body.contains("WorkflowTriggerIsNotEnabled") {
            ResponseClass::Misconfigured("turn the workflow on in Teams, or set `url` to that of a new one")
        } else if body.contains("ApiVersion") {
            ResponseClass::Misconfigured("check that `url` includes its whole query string")
        } else {
            http::classify_status(status)
        }
    }
}
