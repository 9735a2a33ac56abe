//! A client for the management HTTP API, and the response fields that the adapter uses.

use anyhow::{Context, Result, anyhow, bail};
use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::{Method, Request, StatusCode, client::conn::http1, header};
use hyper_util::rt::TokioIo;
use secrecy::ExposeSecret;
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use tokio::sync::Semaphore;
use url::{Position, Url};

use super::nodes::Nodes;
use crate::{Broker, Login, Settings, net::Dialer};

/// Sufficient for several hundred thousand queues.
const MAX_RESPONSE_BYTES: usize = 256 << 20;

const MAX_CONCURRENT_REQUESTS: usize = 16;

pub const QUEUE_COLUMNS: &str = "name,vhost,type,state,consumers,messages_ready,messages_unacknowledged,auto_delete,exclusive,\
    head_message_timestamp,online,members,arguments,effective_policy_definition,delivery_limit,message_stats.ack,message_stats.publish,\
    message_stats.redeliver,message_stats.deliver_no_ack,message_stats.get_no_ack,message_stats.deliver,message_stats.get,\
    message_bytes_ready,message_stats.get_details.rate,message_stats.publish_details.rate";
pub const CONSUMER_COLUMNS: &str = "queue,consumer_tag,ack_required,activity_status,channel_details.name,channel_details.peer_host,\
    channel_details.peer_port";
pub const CHANNEL_COLUMNS: &str =
    "name,consumer_count,messages_unacknowledged,message_stats.ack,message_stats.redeliver";

/// Deserializes a value of the wrong type as `None`. The API encodes a missing value as `null`, `""`, `"unknown"` or
/// `[]`.
fn deserialize_lenient<'de, D: Deserializer<'de>, T: DeserializeOwned>(deserializer: D) -> Result<Option<T>, D::Error> {
    let value = serde_json::Value::deserialize(deserializer)?;
    Ok(if value.as_array().is_some_and(Vec::is_empty) { None } else { T::deserialize(value).ok() })
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Queue {
    pub name: String,
    pub vhost: String,
    #[serde(rename = "type", deserialize_with = "deserialize_lenient")]
    pub kind: Option<String>,
    #[serde(deserialize_with = "deserialize_lenient")]
    pub state: Option<String>,
    #[serde(deserialize_with = "deserialize_lenient")]
    pub consumers: Option<u32>,
    #[serde(deserialize_with = "deserialize_lenient")]
    pub messages_ready: Option<u64>,
    #[serde(deserialize_with = "deserialize_lenient")]
    pub message_bytes_ready: Option<u64>,
    #[serde(deserialize_with = "deserialize_lenient")]
    pub messages_unacknowledged: Option<u64>,
    #[serde(deserialize_with = "deserialize_lenient")]
    pub auto_delete: Option<bool>,
    #[serde(deserialize_with = "deserialize_lenient")]
    pub exclusive: Option<bool>,
    /// The timestamp property of the first message in seconds, as set by its publisher.
    #[serde(deserialize_with = "deserialize_lenient")]
    pub head_message_timestamp: Option<i64>,
    #[serde(deserialize_with = "deserialize_lenient")]
    pub online: Option<Vec<String>>,
    #[serde(deserialize_with = "deserialize_lenient")]
    pub members: Option<Vec<String>>,
    #[serde(deserialize_with = "deserialize_lenient")]
    pub arguments: Option<QueueSettings>,
    #[serde(deserialize_with = "deserialize_lenient")]
    pub effective_policy_definition: Option<QueueSettings>,
    /// The effective limit. Reported from RabbitMQ 4.0, where quorum queues have a limit by default.
    #[serde(deserialize_with = "deserialize_lenient")]
    pub delivery_limit: Option<i64>,
    #[serde(deserialize_with = "deserialize_lenient")]
    pub message_stats: Option<Stats>,
    /// Present only in the response for a single queue.
    #[serde(deserialize_with = "deserialize_lenient")]
    pub consumer_details: Option<Vec<Consumer>>,
}

/// A queue's settings, from its arguments or its policy.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct QueueSettings {
    #[serde(
        rename = "dead-letter-exchange",
        alias = "x-dead-letter-exchange",
        deserialize_with = "deserialize_lenient"
    )]
    pub exchange: Option<String>,
    #[serde(
        rename = "dead-letter-routing-key",
        alias = "x-dead-letter-routing-key",
        deserialize_with = "deserialize_lenient"
    )]
    pub routing_key: Option<String>,
    #[serde(rename = "message-ttl", alias = "x-message-ttl", deserialize_with = "deserialize_lenient")]
    pub ttl: Option<u64>,
    #[serde(rename = "delivery-limit", alias = "x-delivery-limit", deserialize_with = "deserialize_lenient")]
    pub delivery_limit: Option<i64>,
    #[serde(rename = "max-length", alias = "x-max-length", deserialize_with = "deserialize_lenient")]
    pub max_length: Option<u64>,
    #[serde(rename = "max-length-bytes", alias = "x-max-length-bytes", deserialize_with = "deserialize_lenient")]
    pub max_length_bytes: Option<u64>,
    #[serde(alias = "x-overflow", deserialize_with = "deserialize_lenient")]
    pub overflow: Option<String>,
    #[serde(rename = "x-max-priority", deserialize_with = "deserialize_lenient")]
    pub max_priority: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Stats {
    #[serde(deserialize_with = "deserialize_lenient")]
    pub ack: Option<u64>,
    #[serde(deserialize_with = "deserialize_lenient")]
    pub deliver: Option<u64>,
    #[serde(deserialize_with = "deserialize_lenient")]
    pub deliver_no_ack: Option<u64>,
    #[serde(deserialize_with = "deserialize_lenient")]
    pub get: Option<u64>,
    #[serde(deserialize_with = "deserialize_lenient")]
    pub get_no_ack: Option<u64>,
    #[serde(deserialize_with = "deserialize_lenient")]
    pub get_details: Option<Rate>,
    /// Messages that were dead-lettered into the queue are not counted.
    #[serde(deserialize_with = "deserialize_lenient")]
    pub publish: Option<u64>,
    #[serde(deserialize_with = "deserialize_lenient")]
    pub publish_details: Option<Rate>,
    #[serde(deserialize_with = "deserialize_lenient")]
    pub redeliver: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub struct Rate {
    /// Messages per second.
    pub rate: f64,
}

impl Stats {
    /// Returns the number of acknowledged and auto-acknowledged messages. The delivery count is unsuitable, because it
    /// also rises while a message is requeued in a loop.
    pub fn count_acknowledged(&self) -> u64 {
        [self.ack, self.deliver_no_ack, self.get_no_ack].into_iter().flatten().sum()
    }

    /// Returns the number of deliveries to subscribed consumers.
    pub fn count_pushes(&self) -> u64 {
        [self.deliver, self.deliver_no_ack].into_iter().flatten().sum()
    }

    /// Returns the number of deliveries through `basic.get`.
    pub fn count_gets(&self) -> u64 {
        [self.get, self.get_no_ack].into_iter().flatten().sum()
    }

    /// Returns whether messages are consumed through `basic.get`, as opposed to inspected in the management UI.
    pub fn is_polled(&self) -> bool {
        let is_polled_now = self.get_details.is_some_and(|details| details.rate > 0.0);
        self.count_acknowledged() > 0 && (is_polled_now || self.count_gets() > self.count_pushes())
    }
}

impl Queue {
    /// Returns one of the queue's settings. An argument takes precedence over a policy.
    pub fn get_setting<'a, T>(&'a self, field: impl Fn(&'a QueueSettings) -> Option<T>) -> Option<T> {
        self.arguments.iter().chain(&self.effective_policy_definition).find_map(field)
    }

    /// Returns the number of ready and unacknowledged messages, if the broker reports both.
    pub fn get_depth(&self) -> Option<u64> {
        Some(self.messages_ready? + self.messages_unacknowledged?)
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Consumer {
    pub queue: QueueName,
    pub consumer_tag: String,
    #[serde(deserialize_with = "deserialize_lenient")]
    pub ack_required: Option<bool>,
    #[serde(deserialize_with = "deserialize_lenient")]
    pub activity_status: Option<String>,
    #[serde(deserialize_with = "deserialize_lenient")]
    pub channel_details: Option<ChannelDetails>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct QueueName {
    pub vhost: String,
    pub name: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ChannelDetails {
    pub name: String,
    pub peer_host: String,
    #[serde(deserialize_with = "deserialize_lenient")]
    pub peer_port: Option<u16>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Channel {
    pub name: String,
    #[serde(deserialize_with = "deserialize_lenient")]
    pub consumer_count: Option<usize>,
    #[serde(deserialize_with = "deserialize_lenient")]
    pub messages_unacknowledged: Option<u64>,
    #[serde(deserialize_with = "deserialize_lenient")]
    pub message_stats: Option<Stats>,
}

#[derive(Debug, Deserialize)]
pub struct Binding {
    pub destination: String,
    pub destination_type: String,
    pub routing_key: String,
}

/// Connects through `Dialer`, so that TLS works as for the other brokers and no HTTP proxy setting applies.
pub struct Api {
    dialer: Dialer,
    nodes: Nodes<Url>,
    login: Login,
    permits: Semaphore,
}

impl Api {
    pub fn from_settings(settings: &Settings) -> Result<Self> {
        let Broker::RabbitMq { management, .. } = &settings.broker else {
            bail!("expected RabbitMQ settings, found {:?}", settings.kind())
        };
        Self::new(management, settings)
    }

    /// All of `urls` have the same scheme.
    pub fn new(urls: &[Url], settings: &Settings) -> Result<Self> {
        let first = urls.first().context("the cluster has no management address")?;
        let tls = (first.scheme() == "https").then(|| settings.tls.clone().unwrap_or_default());
        let login = settings.login.clone().unwrap_or(Login { username: "guest".into(), password: "guest".into() });
        let dialer = Dialer::new(&Settings { tls, ..settings.clone() })?;
        Ok(Self { dialer, nodes: Nodes::new(urls.to_vec()), login, permits: Semaphore::new(MAX_CONCURRENT_REQUESTS) })
    }

    pub fn username(&self) -> &str {
        &self.login.username
    }

    /// Returns the address of the node that is tried first, which is the last one that responded.
    pub fn get_preferred_url(&self) -> &Url {
        self.nodes.get_preferred()
    }

    /// Sends a GET request for `path`, and returns the status and the body.
    pub async fn send_request(&self, path: &[&str], columns: &str) -> Result<(StatusCode, Bytes)> {
        self.send_with_method(&Method::GET, path, columns).await
    }

    /// Asks the broker to close the client connection `name`, if it exists. It may close after this returns.
    pub async fn close_connection(&self, name: &str) -> Result<()> {
        match self.send_with_method(&Method::DELETE, &["connections", name], "").await?.0 {
            StatusCode::NO_CONTENT | StatusCode::NOT_FOUND => Ok(()),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => bail!(
                "user {:?} may not close connection {name}; it needs the `administrator` tag, or to be the consumer's user",
                self.username()
            ),
            status => bail!("DELETE /api/connections returned HTTP {status}"),
        }
    }

    async fn send_with_method(&self, method: &Method, path: &[&str], columns: &str) -> Result<(StatusCode, Bytes)> {
        let _permit = self.permits.acquire().await;
        let timeout = self.dialer.timeout;
        let timeout_error = || {
            anyhow!(
                "the management API request timed out after {timeout:?}; a large or busy broker may need a longer `timeout`"
            )
        };
        let send_to_node = |base| async move {
            let response = tokio::time::timeout(timeout, self.send_request_to_node(method, base, path, columns)).await;
            let (status, body) = response.unwrap_or_else(|_| Err(timeout_error()))?;
            // A failed health check also has status 503, which is a valid response.
            if status.is_server_error() && path[0] != "health" {
                bail!("{method} /api/{} returned HTTP {status}", path[0]);
            }
            Ok((status, body))
        };
        self.nodes.try_each(send_to_node).await
    }

    async fn send_request_to_node(
        &self,
        method: &Method,
        base: &Url,
        path: &[&str],
        columns: &str,
    ) -> Result<(StatusCode, Bytes)> {
        let mut url = base.clone();
        url.path_segments_mut()
            .map_err(|()| anyhow!("{base} is not an HTTP URL"))?
            .pop_if_empty()
            .push("api")
            .extend(path);
        url.set_query((!columns.is_empty()).then(|| format!("columns={columns}")).as_deref());
        let login = STANDARD.encode(format!("{}:{}", self.login.username, self.login.password.expose_secret()));
        let request = Request::builder()
            .method(method)
            .uri(&url[Position::BeforePath..])
            .header(header::HOST, &url[Position::BeforeHost..Position::AfterPort])
            .header(header::AUTHORIZATION, format!("Basic {login}"))
            .body(Empty::<Bytes>::new())?;
        let address =
            format!("{}:{}", url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or_default());
        let (mut sender, connection) = http1::handshake(TokioIo::new(self.dialer.dial(&address).await?)).await?;
        let response = async move {
            let (head, body) = sender
                .send_request(request)
                .await
                .context("the HTTP request failed; check the port, and the scheme http:// or https://")?
                .into_parts();
            let body = Limited::new(body, MAX_RESPONSE_BYTES).collect().await.map_err(|error| anyhow!(error))?;
            Ok((head.status, body.to_bytes()))
        };
        // The connection ends when the sender is dropped.
        tokio::join!(response, connection).0
    }

    /// Returns `None` if `path` is not found.
    pub async fn get_optional<T: DeserializeOwned>(&self, path: &[&str], columns: &str) -> Result<Option<T>> {
        let (status, body) = self.send_request(path, columns).await?;
        let base = self.nodes.get_preferred();
        match status {
            StatusCode::OK => serde_json::from_slice(&body)
                // While a node fails, an object can repeat a key, which `Value` accepts and a derived struct does not.
                .or_else(|_| serde_json::from_slice(&body).and_then(serde_json::from_value))
                .map(Some)
                .with_context(|| format!("{base}: cannot parse the response of RabbitMQ's management API")),
            StatusCode::NOT_FOUND => Ok(None),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => bail!(
                "{base}: the management API refused user {:?}; check `username` and the password, and that the account has the `monitoring` tag \
                 and permissions on the vhost (\"^$\" for all three is enough)",
                self.username()
            ),
            _ => bail!("{base}: GET /api/{} returned HTTP {status}", path[0]),
        }
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &[&str], columns: &str) -> Result<T> {
        let not_found_message = || {
            format!(
                "{}: /api/{} was not found; set the address of the management plugin, usually port 15672",
                self.nodes.get_preferred(),
                path[0]
            )
        };
        self.get_optional(path, columns).await?.with_context(not_found_message)
    }
}
