//! WeCom's group robot. Messages are Markdown, unless they mention a phone number, which only the text type can do.

use std::time::Duration;

use jiff::Timestamp;
use reqwest::StatusCode;
use serde_json::{Value, json};
use url::Url;

use crate::{
    http::{self, Endpoint, HttpProvider, ResponseClass},
    markup,
    render::{Category, RenderedMessage},
};

#[derive(Clone, Debug)]
pub struct Settings(pub Endpoint);

fn build_markdown_message(message: &RenderedMessage) -> Value {
    let color = match message.category {
        Category::Problem => "warning",
        Category::Information => "comment",
        Category::Recovery => "info",
    };
    let mut lines = vec![format!("### <font color=\"{color}\">{}</font>", markup::escape_wecom_line(&message.subject))];
    lines.extend(message.body.lines().map(markup::escape_wecom_line));
    // The blank line ends a quote in the body.
    lines.extend(message.link.iter().map(|link| format!("\n{}", markup::format_link(&link.label, &link.url))));
    json!({"msgtype": "markdown", "markdown": {"content": lines.join("\n")}})
}

fn build_text_message(message: &RenderedMessage) -> Value {
    // WeCom parses `<@user>` as a mention even in a text message.
    let mut lines =
        vec![markup::disable_tags(&markup::disable_urls(&format!("{}\n{}", message.subject, message.body)))];
    lines.extend(message.link.iter().map(ToString::to_string));
    json!({"msgtype": "text", "text": {"content": lines.join("\n"), "mentioned_mobile_list": message.at_mobiles}})
}

impl HttpProvider for Settings {
    fn endpoint(&self) -> &Endpoint {
        &self.0
    }

    /// WeCom allows 20 messages a minute.
    fn get_rate_limit(&self) -> Option<(usize, Duration)> {
        Some((18, Duration::from_secs(60) + http::REQUEST_TIMEOUT))
    }

    /// WeCom limits only the text. Applying that limit to the whole request body is conservative.
    fn get_max_body_bytes(&self, message: &RenderedMessage) -> usize {
        if message.at_mobiles.is_empty() { 4096 } else { 2048 }
    }

    fn build_request_body(&self, message: &RenderedMessage, _: &mut Url, _: Timestamp) -> Value {
        if message.at_mobiles.is_empty() { build_markdown_message(message) } else { build_text_message(message) }
    }

    fn classify_response(&self, status: StatusCode, body: &str) -> ResponseClass {
        match http::parse_error_code(body, "errcode") {
            Some(0) if status.is_success() => ResponseClass::Accepted,
            Some(45009) => ResponseClass::Throttled(Duration::from_secs(60)),
            Some(40058) => ResponseClass::ContentRejected,
            Some(93000) => ResponseClass::Misconfigured("check `url`"),
            _ => ResponseClass::Unavailable,
        }
    }
}
