//! Feishu's and Lark's custom bot. Messages are cards, with users' text only in `plain_text` elements.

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

#[derive(Clone, Debug)]
pub struct Settings {
    pub endpoint: Endpoint,
    pub keyword: Option<String>,
    /// The open ids or user ids that a `Category::Problem` message mentions. Feishu cannot mention a phone number.
    pub at_users: Vec<String>,
}

/// Accepts an open id, a user id or `all`.
pub fn parse_user_id(text: &str) -> Result<String, String> {
    let is_valid = |character: char| character.is_ascii_alphanumeric() || matches!(character, '_' | '-');
    if text.is_empty() || !text.chars().all(is_valid) {
        return Err(format!("{text:?} is not a Feishu id; write an open id such as \"ou_7d8a6e6d\", or \"all\""));
    }
    Ok(text.to_owned())
}

impl Settings {
    fn build_card(&self, message: &RenderedMessage) -> Value {
        let escape = |text: &str| markup::disable_tags(&markup::disable_urls(text));
        let build_text = |content: String| json!({"tag": "plain_text", "content": content});
        let mut elements = vec![json!({"tag": "div", "text": build_text(escape(&message.body))})];
        if message.category == Category::Problem && !self.at_users.is_empty() {
            let mentions = String::from_iter(self.at_users.iter().map(|id| format!("<at id={id}></at>")));
            elements.push(json!({"tag": "div", "text": {"tag": "lark_md", "content": mentions}}));
        }
        if let Some(link) = &message.link {
            let button =
                json!({"tag": "button", "type": "primary", "text": build_text(link.label.clone()), "url": link.url});
            elements.push(json!({"tag": "action", "actions": [button]}));
        }
        let color = match message.category {
            Category::Problem => "red",
            Category::Information => "grey",
            Category::Recovery => "green",
        };
        let title = markup::prepend_keyword(escape(&message.subject), self.keyword.as_deref());
        json!({"header": {"template": color, "title": build_text(title)}, "elements": elements})
    }
}

impl HttpProvider for Settings {
    fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// Satisfies both of Feishu's limits: 5 messages a second and 100 a minute.
    fn get_rate_limit(&self) -> Option<(usize, Duration)> {
        Some((4, Duration::from_secs(3)))
    }

    fn get_max_body_bytes(&self, _: &RenderedMessage) -> usize {
        20_000
    }

    fn build_request_body(&self, message: &RenderedMessage, _: &mut Url, now: Timestamp) -> Value {
        let mut body = json!({"msg_type": "interactive", "card": self.build_card(message)});
        if let Some(secret) = &self.endpoint.secret {
            let key = format!("{}\n{}", now.as_second(), secret.expose_secret());
            body["timestamp"] = now.as_second().to_string().into();
            body["sign"] = http::compute_signature(key.as_bytes(), "").into();
        }
        body
    }

    fn classify_response(&self, status: StatusCode, body: &str) -> ResponseClass {
        match http::parse_error_code(body, "code") {
            Some(0) if status.is_success() => ResponseClass::Accepted,
            Some(9499) if !body.contains("too many request") => ResponseClass::ContentRejected,
            Some(19001) => ResponseClass::Misconfigured("check `url`"),
            Some(19021 | 19022 | 19024) => {
                ResponseClass::Misconfigured("check `secret`, `keyword`, this host's clock and the bot's IP list")
            }
            _ => ResponseClass::Unavailable,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signature_is_in_the_request_body() {
        let settings = Settings {
            endpoint: Endpoint { url: "".into(), secret: Some("example-secret".into()), proxy: None },
            keyword: None,
            at_users: Vec::new(),
        };
        let now = Timestamp::from_second(1_700_000_000).unwrap();
        let body =
            settings.build_request_body(&RenderedMessage::default(), &mut "https://example.com".parse().unwrap(), now);
        assert_eq!(
            (&body["timestamp"], &body["sign"]),
            (&json!("1700000000"), &json!("Gs3YRutIJpVN2FvEXKXHU6bEj2pVdSriQ0niig9EbUk="))
        );
    }
}
