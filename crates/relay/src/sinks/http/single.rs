//! Posts one message as one request: the payload is the body, and the metadata is in headers.

use http::{HeaderValue, Method, header::CONTENT_TYPE};
use mqwarden_core::{delivery::DeliveryResult, message::Message};

use super::{
    client::HttpClient,
    connection::Request,
    headers::{add_signature, convert_value, encode_value},
};
use crate::sinks::metadata::{format_header_fields, visit_metadata};

pub async fn post_message(
    client: &HttpClient<'_>,
    route_name: &str,
    message: &Message,
    attempt: u32,
) -> DeliveryResult {
    match client.send_request(build_request(client, route_name, message, attempt)).await {
        Ok(response) => response.classify(client.has_credentials),
        Err(error) => error.into(),
    }
}

fn build_request(client: &HttpClient, route_name: &str, message: &Message, attempt: u32) -> Request {
    let mut request = client.build_request(Method::POST, message.payload.clone());
    let headers = request.headers_mut();
    headers.entry(CONTENT_TYPE).or_insert_with(|| {
        let content_type =
            message.content_type.as_deref().and_then(|text| HeaderValue::from_bytes(text.as_bytes()).ok());
        content_type.unwrap_or(HeaderValue::from_static("application/octet-stream"))
    });
    visit_metadata(message, route_name, attempt, |name, value| {
        headers.insert(name, encode_value(value));
    });
    for (name, json) in format_header_fields(message) {
        headers.insert(name, convert_value(&json));
    }
    add_signature(headers, client.target.secret.as_ref(), &message.id, &message.payload);
    request
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::sinks::http::client::tests::build_target;

    #[test]
    fn content_type_is_kept_unless_it_has_a_control_character() {
        let target = build_target(None);
        let client = HttpClient::new(&target, Duration::ZERO, None);
        let non_ascii_type = "text/csv; name=\"订单\"";
        for (content_type, expected) in [(non_ascii_type, non_ascii_type), ("a\nb", "application/octet-stream")] {
            let message = Message { content_type: Some(content_type.into()), ..Message::default() };
            let request = build_request(&client, "hook", &message, 1);
            assert_eq!(request.headers()[CONTENT_TYPE].as_bytes(), expected.as_bytes());
        }
    }
}
