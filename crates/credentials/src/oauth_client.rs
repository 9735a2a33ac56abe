//! OAuth 2.0 access tokens from a token endpoint, by the client-credentials or the refresh-token grant.

use std::{
    io,
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::{FutureExt, TryFutureExt, future::BoxFuture};
use jiff::Timestamp;
use oauth2::{
    AsyncHttpClient, AuthType, ClientId, ClientSecret, HttpRequest, HttpResponse, RefreshToken, RequestTokenError,
    Scope, TokenResponse, TokenUrl, basic::BasicClient,
};
use parking_lot::Mutex;
use reqwest::{Certificate, StatusCode, redirect};
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};
use url::{Url, form_urlencoded};

use crate::{
    bounded_request::send_bounded_request,
    cache::{CredentialCache, Expiring},
    token::{is_valid_token, parse_jwt_expiry},
};

const REQUIRED_KEYS: [&str; 3] = ["token_url", "client_id", "client_secret"];
const MAX_RESPONSE_BYTES: usize = 256 << 10;
const MAX_ERROR_DETAIL_BYTES: usize = 300;
/// The lifetime of a token that has neither `expires_in` nor an `exp` claim.
const DEFAULT_TOKEN_LIFETIME: Duration = Duration::from_secs(300);

/// How a request carries the client's id and secret.
#[derive(Clone, Copy, Debug)]
pub enum ClientAuthentication {
    BasicHeader,
    RequestBody,
}

#[derive(Clone, Debug)]
pub struct OAuthClientSettings {
    pub token_url: Url,
    pub client_id: String,
    pub client_secret: SecretString,
    pub client_authentication: ClientAuthentication,
    /// Selects the refresh-token grant.
    pub refresh_token: Option<SecretString>,
    /// Space-separated scopes.
    pub scope: Option<String>,
    /// Applies only to the client-credentials grant.
    pub audience: Option<String>,
    /// CA certificates to trust for `token_url`, in addition to the system's.
    pub ca_file: Option<PathBuf>,
    /// The optional fields above that the user can set. An error message recommends no other.
    pub optional_keys: &'static [&'static str],
    /// Precedes the field names above in error messages, so that they name the config keys.
    pub key_prefix: &'static str,
}

pub struct OAuthClient {
    endpoint: Arc<TokenEndpoint>,
    cache: CredentialCache<SecretString>,
}

impl OAuthClient {
    /// Loads `ca_file`, and does not connect.
    pub fn new(settings: OAuthClientSettings) -> Result<Self> {
        let authorities = load_authorities(&settings)?;
        let refresh_token = Mutex::new(settings.refresh_token.clone());
        let endpoint = Arc::new(TokenEndpoint { settings, authorities, refresh_token, http_client: OnceLock::new() });
        Ok(Self { endpoint, cache: CredentialCache::default() })
    }

    /// Returns the cached token, or else requests one.
    pub async fn get_token(&self, timeout: Duration) -> Result<SecretString> {
        let endpoint = self.endpoint.clone();
        self.cache.get_or_fetch(move || endpoint.request_token(timeout)).await
    }

    /// Returns the successor of `rejected_token`, which a server has rejected. The result is `rejected_token` itself if
    /// the token endpoint issues it again, or if it was requested as a replacement less than a second ago.
    pub async fn replace_token(&self, rejected_token: &SecretString, timeout: Duration) -> Result<SecretString> {
        let endpoint = self.endpoint.clone();
        let is_rejected = |token: &SecretString| token.expose_secret() == rejected_token.expose_secret();
        self.cache.replace_rejected(is_rejected, move || endpoint.request_token(timeout)).await
    }

    /// Schedules an early renewal of the token, which a server has rejected.
    pub fn report_rejection(&self) {
        self.cache.report_rejection();
    }

    /// Discards the token, so that the next call of `get_token` waits for a new one.
    pub fn invalidate_token(&self) {
        self.cache.invalidate();
    }
}

fn load_authorities(settings: &OAuthClientSettings) -> Result<Vec<Certificate>> {
    let Some(path) = &settings.ca_file else { return Ok(Vec::new()) };
    let description = format!("`{}ca_file` {}", settings.key_prefix, path.display());
    let pem = std::fs::read(path).map_err(|error| anyhow!("cannot read {description}: {error}"))?;
    let authorities = Certificate::from_pem_bundle(&pem).unwrap_or_default();
    ensure!(!authorities.is_empty(), "{description} contains no PEM certificate");
    Ok(authorities)
}

struct TokenEndpoint {
    settings: OAuthClientSettings,
    authorities: Vec<Certificate>,
    http_client: OnceLock<reqwest::Client>,
    /// The latest refresh token, since each response may rotate it.
    refresh_token: Mutex<Option<SecretString>>,
}

impl TokenEndpoint {
    async fn request_token(self: Arc<Self>, timeout: Duration) -> Result<Expiring<SecretString>> {
        let settings = &self.settings;
        let auth_type = match settings.client_authentication {
            ClientAuthentication::BasicHeader => AuthType::BasicAuth,
            ClientAuthentication::RequestBody => AuthType::RequestBody,
        };
        let client = BasicClient::new(ClientId::new(settings.client_id.clone()))
            .set_client_secret(ClientSecret::new(settings.client_secret.expose_secret().to_owned()))
            .set_auth_type(auth_type)
            .set_token_uri(TokenUrl::from_url(settings.token_url.clone()));
        let scopes = split_scopes(settings.scope.as_deref().unwrap_or_default());
        let transport = Transport { endpoint: self.clone(), timeout };
        let refresh_token = self.refresh_token.lock().clone();
        let result = match refresh_token {
            Some(token) => {
                let token = RefreshToken::new(token.expose_secret().to_owned());
                client.exchange_refresh_token(&token).add_scopes(scopes).request_async(&transport).await
            }
            None => {
                let mut request = client.exchange_client_credentials().add_scopes(scopes);
                if let Some(audience) = &settings.audience {
                    request = request.add_extra_param("audience", audience.clone());
                }
                request.request_async(&transport).await
            }
        };
        let advice = self.format_advice(&["token_url"]);
        let response = match result {
            Ok(response) => response,
            Err(RequestTokenError::Request(error)) => bail!("{error}"),
            // A parse error may quote the token.
            Err(_) => bail!("the OAuth token response has no access_token; {advice}"),
        };
        let token = response.access_token().secret();
        ensure!(is_valid_token(token), "the OAuth token response has an invalid access_token; {advice}");
        if let (Some(current), Some(rotated)) = (&mut *self.refresh_token.lock(), response.refresh_token()) {
            *current = rotated.secret().as_str().into();
        }
        let get_jwt_lifetime = || Duration::try_from(parse_jwt_expiry(token)?.duration_since(Timestamp::now())).ok();
        let lifetime = response.expires_in().or_else(get_jwt_lifetime).unwrap_or(DEFAULT_TOKEN_LIFETIME);
        Ok(Expiring { value: token.as_str().into(), lifetime })
    }

    /// Returns the response to `request` if its status is successful.
    async fn send_request(&self, request: HttpRequest, timeout: Duration) -> Result<HttpResponse> {
        let response = self.post_form(request, timeout).await.map_err(|error| {
            let cause = error.root_cause().to_string();
            let keys: &[&str] = if cause.contains("certificate") { &["ca_file", "token_url"] } else { &["token_url"] };
            let host = self.settings.token_url.host_str().unwrap_or_default();
            anyhow!("the OAuth token request to {host} failed: {cause}; {}", self.format_advice(keys))
        })?;
        let status = response.status();
        let document: Value = serde_json::from_slice(response.body()).unwrap_or_default();
        ensure!(status.is_success(), "{}", self.describe_error_response(status, &document));
        Ok(HttpResponse::new(normalize_response(&document).to_string().into_bytes()))
    }

    /// Builds the client on first use, because loading the system's CA certificates is slow.
    fn get_http_client(&self) -> Result<&reqwest::Client> {
        if let Some(client) = self.http_client.get() {
            return Ok(client);
        }
        let mut builder = reqwest::Client::builder()
            .redirect(redirect::Policy::none())
            .pool_max_idle_per_host(0)
            .tls_certs_merge(self.authorities.clone());
        // `HTTP_PROXY` would otherwise receive the secret of a plain HTTP request.
        if self.settings.token_url.scheme() == "http" {
            builder = builder.no_proxy();
        }
        let client = builder.build()?;
        Ok(self.http_client.get_or_init(|| client))
    }

    async fn post_form(&self, request: HttpRequest, timeout: Duration) -> Result<HttpResponse> {
        let exchange = send_bounded_request(self.get_http_client()?, request, MAX_RESPONSE_BYTES);
        let result = tokio::time::timeout(timeout, exchange).await;
        result.ok().with_context(|| format!("the request timed out after {timeout:?}"))?
    }

    /// Describes an error response (RFC 6749, section 5.2), and names the settings that its code refers to.
    fn describe_error_response(&self, status: StatusCode, document: &Value) -> String {
        let keys: &[&str] = match (document["error"].as_str().unwrap_or_default(), status.as_u16()) {
            ("invalid_scope", _) => &["scope"],
            ("invalid_grant", _) => &["refresh_token", "client_id"],
            ("invalid_client" | "unauthorized_client", _) | (_, 401) => &["client_id", "client_secret"],
            (_, 400 | 403) => &["client_id", "scope", "audience"],
            _ => &["token_url"],
        };
        let fields = ["error", "error_description"].into_iter().filter_map(|field| document[field].as_str());
        let detail = self.redact_secrets(Vec::from_iter(fields).join(": ")).replace(char::is_control, " ");
        let summary =
            format!("HTTP {} {}", status.as_u16(), &detail[..detail.floor_char_boundary(MAX_ERROR_DETAIL_BYTES)]);
        format!("the OAuth token endpoint returned {}; {}", summary.trim_end(), self.format_advice(keys))
    }

    /// Names those of `keys` that the user can set.
    fn format_advice(&self, keys: &[&str]) -> String {
        let OAuthClientSettings { optional_keys, key_prefix, .. } = &self.settings;
        let keys = keys.iter().filter(|key| REQUIRED_KEYS.iter().chain(*optional_keys).any(|known| known == *key));
        format!("check {}", Vec::from_iter(keys.map(|key| format!("`{key_prefix}{key}`"))).join(", "))
    }

    fn redact_secrets(&self, text: String) -> String {
        let refresh_token = self.refresh_token.lock().clone();
        let secrets = std::iter::once(&self.settings.client_secret).chain(&refresh_token);
        secrets.map(ExposeSecret::expose_secret).fold(text, |text, secret| {
            let encoded = String::from_iter(form_urlencoded::byte_serialize(secret.as_bytes()));
            text.replace(secret, "***").replace(&encoded, "***")
        })
    }
}

/// Keeps only the fields that are used, since `oauth2` rejects a response in which any field deviates from RFC 6749.
fn normalize_response(document: &Value) -> Value {
    // Microsoft's v1 endpoint writes the number as a string.
    let expires_in = &document["expires_in"];
    json!({
        "access_token": document["access_token"],
        "token_type": "bearer",
        "expires_in": expires_in.as_u64().or_else(|| expires_in.as_str()?.parse().ok()),
        "refresh_token": document["refresh_token"].as_str(),
    })
}

/// Sends the requests that `oauth2` builds.
struct Transport {
    endpoint: Arc<TokenEndpoint>,
    timeout: Duration,
}

impl<'c> AsyncHttpClient<'c> for Transport {
    type Error = io::Error;
    type Future = BoxFuture<'c, io::Result<HttpResponse>>;

    fn call(&'c self, request: HttpRequest) -> Self::Future {
        self.endpoint.send_request(request, self.timeout).map_err(|error| io::Error::other(error.to_string())).boxed()
    }
}

/// Splits `text` at any whitespace, such as a no-break space that was pasted from a web page.
fn split_scopes(text: &str) -> Vec<Scope> {
    text.split_whitespace().map(|scope| Scope::new(scope.to_owned())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scopes_are_separated_by_any_whitespace() {
        assert_eq!(split_scopes(" read\u{a0}write\u{3000}"), ["read", "write"].map(|scope| Scope::new(scope.into())));
        assert_eq!(split_scopes(""), []);
    }
}
