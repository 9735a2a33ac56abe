//! The check of an endpoint by `check --connect`.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use bytes::Bytes;
use http::Method;
use mqwarden_config::HttpTarget;

use super::client::HttpClient;

/// Connects to the endpoint, and returns a warning, if any. If `target` has TLS or credentials, it also sends an
/// `OPTIONS` request without a body, because only a response shows whether they are accepted.
pub async fn check_endpoint(target: &HttpTarget, timeout: Duration) -> Result<Option<String>> {
    let client = HttpClient::new(target, timeout, None);
    let address = client.get_address();
    client.connect().await.map_err(|error| anyhow!("cannot connect to {address}: {}", error.root_cause()))?;
    if target.tls.is_none() && !target.has_credentials() {
        return Ok(None);
    }
    let request = client.build_request(Method::OPTIONS, Bytes::new());
    let response = client.send_request(request).await.map_err(|error| anyhow!("checking {address} failed: {error}"))?;
    // The request has no signature, and gateways respond with 403 to a method that they do not route.
    if response.rejects_certificate() || (response.status == 401 && target.secret.is_none()) {
        bail!("checking {address} failed: {}", response.describe_failure());
    }
    Ok(response.may_reject_credentials().then(|| format!("for an OPTIONS request, {}", response.describe_failure())))
}
