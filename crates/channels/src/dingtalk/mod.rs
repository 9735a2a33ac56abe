//! DingTalk's custom robot. Messages are Markdown; a mention needs the phone number in both `at` and the text.

use std::time::Duration;

use jiff::Timestamp;
use reqwest::StatusCode;
use secrecy::ExposeSecret;
use serde_json::{Value, json};

use url::Url;

use crate::{
    http::{self, Endpoint, HttpProvider, ResponseClass},
    markup,
    render::RenderedMessage,
};

#[derive(Clone, Debug)]
pub struct Settings {
    pub endpoint: Endpoint,
    /// One of the robot's keywords, which every message must contain.
    pub keyword: Option<String>,
}

impl HttpProvider for Settings {
    fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// DingTalk allows 20 messages a minute, and locks the robot for 10 minutes above that. Two permits are reserved
    /// for manual tests, and the window is extended because a request can take `REQUEST_TIMEOUT` to arrive.
    fn get_rate_limit(&self) -> Option<(usize, Duration)> {
        Some((18, Duration::from_secs(60) + http::REQUEST_TIMEOUT))
    }

    fn get_max_body_bytes(&self, _: &RenderedMessage) -> usize {
        20_000
    }

    fn build_request_body(&self, message: &RenderedMessage, url: &mut Url, now: Timestamp) -> Value {
        if let Some(secret) = self.endpoint.secret.as_ref().map(ExposeSecret::expose_secret) {
            let timestamp = now.as_millisecond().to_string();
            let signature = http::compute_signature(secret.as_bytes(), format!("{timestamp}\n{secret}"));
            url.query_pairs_mut().append_pair("timestamp", &timestamp).append_pair("sign", &signature);
        }
        let keyword = self.keyword.as_deref();
        let heading = markup::prepend_keyword(markup::escape_dingtalk_line(&message.subject), keyword);
        let mut paragraphs = vec![format!("#### {heading}")];
        paragraphs.extend(message.body.lines().map(markup::escape_dingtalk_line));
        paragraphs.extend(message.link.iter().map(|link| markup::format_link(&link.label, &link.url)));
        if !message.at_mobiles.is_empty() {
            paragraphs.push(message.at_mobiles.iter().map(|mobile| format!("@{mobile} ")).collect());
        }
        // The title is plain text, which the chat list and the push notification show.
        let title = markup::prepend_keyword(markup::disable_urls(&message.subject), keyword);
        json!({
            "msgtype": "markdown",
            // DingTalk's Markdown needs two newlines for a line break.
            "markdown": {"title": title, "text": paragraphs.join("\n\n")},
            "at": {"atMobiles": message.at_mobiles, "isAtAll": false},
        })
    }

    fn classify_response(&self, status: StatusCode, body: &str) -> ResponseClass {
        match http::parse_error_code(body, "errcode") {
            Some(0) if status.is_success() => ResponseClass::Accepted,
            Some(130101 | 410100) => ResponseClass::Throttled(Duration::from_secs(600)),
            Some(460101 | 101002 | 430101..=430104 | 400105 | 40035 | 43004) => ResponseClass::ContentRejected,
            Some(310000) => {
                ResponseClass::Misconfigured("check `secret`, `keyword`, this host's clock and the robot's IP list")
            }
            Some(300005 | 400101 | 400102 | 400106 | 400013) => {
                ResponseClass::Misconfigured("check `url`, and that the robot is enabled")
            }
            Some(90030) => ResponseClass::Misconfigured("the organization's DingTalk API call quota is exhausted"),
            _ => ResponseClass::Unavailable,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::render::Link;

    #[test]
    fn request_has_signature_keyword_and_mentions() {
        let endpoint = Endpoint { url: "".into(), secret: Some("SECexample0123456789".into()), proxy: None };
        let settings = Settings { endpoint, keyword: Some("监控".into()) };
        let message = RenderedMessage {
            subject: "a_b".into(),
            body: "see http://elsewhere\n[x](y)".into(),
            link: Some(Link { label: "Details".into(), url: "http://ours".into() }),
            at_mobiles: ["13800000000".into()].into(),
            ..RenderedMessage::default()
        };
        let mut url = Url::parse("https://example.com/robot/send?access_token=t").unwrap();
        let body =
            settings.build_request_body(&message, &mut url, Timestamp::from_millisecond(1_700_000_000_005).unwrap());
        let expected_query =
            "access_token=t&timestamp=1700000000005&sign=Loq%2F%2B0zEmVCRGs5fpiBuhpjcKwLIsBSmz64QbWIFQs8%3D";
        assert_eq!(url.query(), Some(expected_query));
        let text = "#### 监控 a\\_b\n\nsee http:／／elsewhere\n\n[x]（y)\n\n[Details](http://ours)\n\n@13800000000 ";
        assert_eq!(body["markdown"], json!({"title": "监控 a_b", "text": text}));
        assert_eq!(body["at"]["atMobiles"], json!(["13800000000"]));
    }
}
