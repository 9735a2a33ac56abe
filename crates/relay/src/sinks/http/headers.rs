//! The headers of a request.

use std::borrow::Cow;

use base64::{Engine, engine::general_purpose::STANDARD};
use http::{HeaderMap, HeaderName, HeaderValue, header};
use jiff::Timestamp;
use mqwarden_channels::webhook::build_signature_headers;
use mqwarden_config::HttpTarget;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use secrecy::{ExposeSecret, SecretString};
use url::Position;

const ESCAPED_CHARACTERS: &AsciiSet = &CONTROLS.add(b'%').add(b' ').add(b'+');

/// `text` must have only printable ASCII and tabs.
pub fn convert_value(text: &str) -> HeaderValue {
    HeaderValue::from_str(text).expect("a header value must have only printable ASCII and tabs")
}

pub fn encode_value(bytes: &[u8]) -> HeaderValue {
    convert_value(&Cow::from(percent_encode(bytes, ESCAPED_CHARACTERS)))
}

/// Returns the headers that every request to `target` has.
pub fn build_common_headers(target: &HttpTarget) -> HeaderMap {
    let url = &target.url;
    let mut headers = HeaderMap::new();
    headers.insert(header::HOST, convert_value(&url[Position::BeforeHost..Position::AfterPort]));
    headers.insert(header::ACCEPT, HeaderValue::from_static("*/*"));
    if target.has_url_login() {
        let login = format!("{}:{}", url.username(), url.password().unwrap_or_default());
        let login = STANDARD.encode(Vec::from_iter(percent_decode_str(&login)));
        headers.insert(header::AUTHORIZATION, convert_value(&format!("Basic {login}")));
    }
    for (name, value) in &target.headers {
        let name = HeaderName::from_bytes(name.as_bytes()).expect("the config must validate header names");
        headers.insert(name, convert_value(value.expose_secret()));
    }
    headers
}

/// Adds the Standard Webhooks headers.
pub fn add_signature(headers: &mut HeaderMap, secret: Option<&SecretString>, id: &str, body: &[u8]) {
    let id = Cow::from(percent_encode(id.as_bytes(), ESCAPED_CHARACTERS));
    for (name, value) in build_signature_headers(secret, &id, body, Timestamp::now()) {
        headers.insert(name, convert_value(&value));
    }
}
