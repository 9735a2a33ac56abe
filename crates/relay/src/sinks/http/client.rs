//! Sends requests to one endpoint, with its credentials and within its timeout.

use std::{error::Error, io, sync::OnceLock, time::Duration};

use anyhow::{anyhow, ensure};
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Uri, header};
use http_body_util::Full;
use mqwarden_brokers::net::{Dialer, is_tls_alert};
use mqwarden_config::HttpTarget;
use mqwarden_core::delivery::DeliveryResult;
use mqwarden_credentials::OAuthClient;
use secrecy::{ExposeSecret, SecretString};
use tokio::time::{Instant, timeout_at};
use url::Position;

use super::{
    connection::{Connection, Request},
    headers::{build_common_headers, convert_value},
    pool::ConnectionPool,
    status::{CERTIFICATE_ADVICE, Response},
};
use crate::sinks::DestinationMonitor;

/// The capacity for the headers that are specific to a request.
const REQUEST_HEADER_COUNT: usize = 16;
const MAX_RESPONSE_BYTES: usize = 64 << 10;
/// The response to a batch has a result for each message.
const MAX_BATCH_RESPONSE_BYTES: usize = 4 << 20;

/// A request that got no response.
#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    /// The endpoint has not received the request, so the message is not the cause.
    #[error("{0}")]
    NotSent(String),
    #[error("no response: {0}")]
    Interrupted(String),
}

impl From<RequestError> for DeliveryResult {
    fn from(error: RequestError) -> Self {
        let reason = error.to_string();
        match error {
            RequestError::NotSent(_) => Self::Unavailable { reason, retry_in: None },
            RequestError::Interrupted(_) => Self::Inconclusive { reason, retry_in: None },
        }
    }
}

pub struct HttpClient<'a> {
    pub target: &'a HttpTarget,
    pub has_credentials: bool,
    timeout: Duration,
    /// The path and the query of the target's URL. `None` if HTTP does not allow them.
    uri: Option<Uri>,
    common_headers: HeaderMap,
    /// Built on first use, because loading the system's CA certificates is slow.
    dialer: OnceLock<Result<Dialer, String>>,
    pool: ConnectionPool,
    monitor: Option<&'a DestinationMonitor>,
}

impl<'a> HttpClient<'a> {
    /// `monitor` is notified whether the endpoint accepts the credentials of `target`.
    pub fn new(target: &'a HttpTarget, timeout: Duration, monitor: Option<&'a DestinationMonitor>) -> Self {
        Self {
            target,
            has_credentials: target.has_credentials(),
            timeout,
            uri: target.url[Position::BeforePath..Position::AfterQuery].parse().ok(),
            common_headers: build_common_headers(target),
            dialer: OnceLock::new(),
            pool: ConnectionPool::default(),
            monitor,
        }
    }

    /// Returns `HOST:PORT`.
    pub fn get_address(&self) -> String {
        let url = &self.target.url;
        format!("{}:{}", url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or_default())
    }

    pub async fn connect(&self) -> anyhow::Result<Connection> {
        ensure!(
            self.uri.is_some(),
            "the path or the query of `url` is too long, or has a character that needs percent-encoding"
        );
        let build_dialer =
            || Dialer::from_tls(self.target.tls.as_ref(), self.timeout).map_err(|error| format!("{error:#}"));
        let dialer = self.dialer.get_or_init(build_dialer).as_ref().map_err(|error| anyhow!("{error}"))?;
        let stream = dialer.dial(&self.get_address()).await?;
        Ok(Connection::open(stream).await?)
    }

    /// Returns a request with the target's headers.
    pub fn build_request(&self, method: Method, body: Bytes) -> Request {
        let mut headers = HeaderMap::with_capacity(self.common_headers.len() + REQUEST_HEADER_COUNT);
        for (name, value) in &self.common_headers {
            headers.insert(name, value.clone());
        }
        // hyper omits this header for an empty body, and some servers then respond with 411.
        if body.is_empty() {
            headers.insert(header::CONTENT_LENGTH, HeaderValue::from_static("0"));
        }
        let mut request = Request::new(Full::new(body));
        *request.method_mut() = method;
        *request.uri_mut() = self.uri.clone().unwrap_or_default();
        *request.headers_mut() = headers;
        request
    }

    pub async fn send_request(&self, request: Request) -> Result<Response, RequestError> {
        let response = match &self.target.oauth_client {
            Some(oauth_client) => Box::pin(self.send_with_token(oauth_client, request)).await?,
            None => self.exchange(request).await?,
        };
        if let Some(monitor) = self.monitor {
            if response.is_success() {
                monitor.record_authentication(true);
            } else if self.is_authentication_failure(&response) {
                monitor.record_authentication(false);
            }
        }
        Ok(response)
    }

    /// Returns whether `response` may reject the credentials or the signature of this instance.
    fn is_authentication_failure(&self, response: &Response) -> bool {
        (self.has_credentials && response.may_reject_credentials())
            || (self.target.secret.is_some() && response.rejects_credentials())
    }

    /// After a 401, repeats `request` once with a new token.
    async fn send_with_token(&self, oauth_client: &OAuthClient, request: Request) -> Result<Response, RequestError> {
        let convert_token_error = |error: anyhow::Error| RequestError::NotSent(format!("{error:#}"));
        let token = oauth_client.get_token(self.timeout).await.map_err(convert_token_error)?;
        let response = self.exchange(add_token(request.clone(), &token)).await?;
        if response.status != 401 {
            // The token may be revoked, or lack a permission that has since been granted.
            if response.may_reject_credentials() {
                oauth_client.report_rejection();
            }
            return Ok(response);
        }
        let new_token = oauth_client.replace_token(&token, self.timeout).await.map_err(convert_token_error)?;
        if new_token.expose_secret() == token.expose_secret() {
            return Ok(response);
        }
        self.exchange(add_token(request, &new_token)).await
    }

    async fn exchange(&self, request: Request) -> Result<Response, RequestError> {
        let started_at = Instant::now();
        let (mut connection, is_new_connection) = match self.pool.take_connection(started_at) {
            Some(connection) => (connection, false),
            None => {
                let result = Box::pin(self.connect()).await;
                (result.map_err(|error| RequestError::NotSent(format!("no response: {error:#}")))?, true)
            }
        };
        let max_body_bytes = if self.target.batch.is_some() { MAX_BATCH_RESPONSE_BYTES } else { MAX_RESPONSE_BYTES };
        let mut response = None;
        let exchange = connection.exchange(request, max_body_bytes, &mut response);
        let result = timeout_at(started_at + self.timeout, exchange).await;
        // The pool discards a connection that is not idle when it is next needed.
        if response.as_ref().is_some_and(|response| response.body.is_some()) && matches!(result, Ok(Ok(()))) {
            self.pool.return_connection(connection, Instant::now());
        }
        // A response whose body failed still has a status.
        response.ok_or_else(|| match result {
            Ok(Err(error)) => convert_error(&error, is_new_connection),
            Ok(Ok(())) | Err(_) => RequestError::Interrupted(format!("the request timed out after {:?}", self.timeout)),
        })
    }
}

fn add_token(mut request: Request, token: &SecretString) -> Request {
    request.headers_mut().insert(header::AUTHORIZATION, convert_value(&format!("Bearer {}", token.expose_secret())));
    request
}

fn convert_error(error: &hyper::Error, is_new_connection: bool) -> RequestError {
    let mut cause: &(dyn Error + 'static) = error;
    while let Some(source) = cause.source() {
        cause = source;
        if is_new_connection && cause.downcast_ref::<io::Error>().is_some_and(is_tls_alert) {
            let reason = format!("the endpoint rejected the TLS session ({cause}); {CERTIFICATE_ADVICE}");
            return RequestError::NotSent(reason);
        }
    }
    RequestError::Interrupted(cause.to_string())
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn build_target(secret: Option<&str>) -> HttpTarget {
        HttpTarget {
            url: "http://127.0.0.1/".parse().unwrap(),
            secret: secret.map(SecretString::from),
            headers: Vec::new(),
            oauth_client: None,
            tls: None,
            batch: None,
        }
    }

    #[test]
    fn rejected_signature_is_an_authentication_failure() {
        let cases = [(Some("key"), 401, true), (Some("key"), 403, true), (Some("key"), 500, false), (None, 403, false)];
        for (secret, status, expected) in cases {
            let target = build_target(secret);
            let client = HttpClient::new(&target, Duration::ZERO, None);
            let response = Response { status, ..Response::default() };
            assert_eq!(client.is_authentication_failure(&response), expected, "{secret:?}, {status}");
        }
    }
}
