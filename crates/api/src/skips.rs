//! Peeking at, skipping and rewinding a consumer group.

use std::time::Duration;

use mqwarden_i18n::{Translator, format_number};
use reqwest::Method;
use serde::{
    Deserialize, Deserializer, Serialize,
    de::{DeserializeOwned, Error},
};
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};

use crate::{
    client::{Client, ClientError},
    groups::GroupQuery,
    messages::MessageLine,
};

/// Exceeds the server's own timeout. A skip waits for the consumers to follow the new offset.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(130);

/// Accepts a JSON number, or the string that a form sends.
fn deserialize_offset<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<i64>, D::Error> {
    let Some(value) = Option::<Value>::deserialize(deserializer)? else { return Ok(None) };
    let offset = value.as_i64().or_else(|| value.as_str()?.trim().parse().ok()).filter(|offset| *offset >= 0);
    offset.map(Some).ok_or_else(|| D::Error::custom("an offset must be a non-negative integer"))
}

#[derive(Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct PeekQuery {
    /// The default is every topic of the group.
    pub topic: Option<String>,
    /// `3`, or `broker-a:3` on RocketMQ. The default is every partition.
    pub partition: Option<String>,
}

/// Selects the messages to skip. With `from`, the request is pinned to a preview: it is refused if the group has
/// moved, and repeating it changes nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SkipRequest {
    /// It may be omitted if only one topic has a message waiting.
    pub topic: Option<String>,
    /// `3`, or `broker-a:3` on RocketMQ. It may be omitted if only one partition has a message waiting.
    pub partition: Option<String>,
    /// The commit that the preview showed. On RabbitMQ, its count of acknowledged messages.
    #[serde(deserialize_with = "deserialize_offset")]
    pub from: Option<i64>,
    /// The last offset to skip. The default is that of the first message at the commit.
    #[serde(deserialize_with = "deserialize_offset")]
    pub through: Option<i64>,
    /// The hung RabbitMQ consumer, as `HOST:PORT/CHANNEL`. It may be omitted if only one is hung.
    pub consumer: Option<String>,
}

/// The consumer that has a partition.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct OwnerView {
    pub host: String,
    /// Kafka does not report it.
    pub port: Option<u16>,
    pub client_id: String,
}

/// A side effect or a limit of a skip or a rewind.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RecoveryNote {
    /// A stable identifier, such as `members_removed`.
    pub code: String,
    /// The number that `text` contains, or 0.
    pub count: u64,
    pub text: String,
}

impl RecoveryNote {
    pub fn translate(&self, translator: &Translator) -> String {
        translator.format_message(&format!("recovery-{}", self.code), &[("n", &format_number(self.count))])
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SkipPlan {
    /// The request that executes exactly this plan.
    pub request: SkipRequest,
    /// The commit after the skip. Null on RabbitMQ.
    pub to: Option<i64>,
    /// The number of messages that will be stored.
    pub message_count: u64,
    /// The first of them. Null on RabbitMQ, where reading a message is a delivery.
    pub message: Option<MessageLine>,
    pub owner: Option<OwnerView>,
    pub notes: Vec<RecoveryNote>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum SkipOutcome {
    /// This request moved the group.
    Skipped,
    /// An earlier request completed this skip. Nothing was changed.
    AlreadySkipped,
    /// An earlier request stored the messages and was interrupted. The group is past them, so it was not moved.
    Unconfirmed,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SkipResult {
    pub outcome: SkipOutcome,
    /// The topic, or the RabbitMQ queue.
    pub topic: String,
    /// Null on RabbitMQ, as are `from` and `to`.
    pub partition: Option<String>,
    /// The commit before the skip.
    pub from: Option<i64>,
    /// The commit after the skip.
    pub to: Option<i64>,
    /// The numbers of the stored messages, which `dead` accepts.
    pub numbers: Vec<i64>,
    /// The first skipped message, if this request read it.
    pub message: Option<MessageLine>,
    /// The consumer that had the message before the skip. It is still hung until it is restarted.
    pub owner: Option<OwnerView>,
    /// The supervised processes and `on_stall` rules whose restart was requested. If it is empty, the consumer must be
    /// restarted by other means.
    #[serde(default)]
    pub restarts: Vec<String>,
    pub notes: Vec<RecoveryNote>,
}

/// A change of one partition's commit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct OffsetChange {
    pub topic: String,
    /// `3`, or `broker-a:3` on RocketMQ.
    pub partition: String,
    pub from: i64,
    pub to: i64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RewindRequest {
    /// An RFC 3339 time, a local date and time, or a duration meaning that long ago.
    pub to: String,
    /// The default is every topic of the group.
    #[serde(default)]
    pub topic: Option<String>,
}

/// The preview of a rewind, or its result.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct RewindPlan {
    /// The request with its time resolved to RFC 3339.
    pub request: RewindRequest,
    /// The partitions that move back. In each, up to `from` minus `to` messages repeat.
    pub changes: Vec<OffsetChange>,
    /// The sum over `changes`. It is an upper bound on a compacted or transactional topic.
    pub repeat_count: u64,
    pub notes: Vec<RecoveryNote>,
}

/// The messages at a group's commits.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct PeekResult {
    /// One for each partition that has a message waiting.
    pub messages: Vec<MessageLine>,
    pub notes: Vec<RecoveryNote>,
}

impl Client {
    pub async fn peek_messages(&self, group: &GroupQuery, query: &PeekQuery) -> Result<PeekResult, ClientError> {
        let request = self.build_request(Method::GET, "group/messages").query(group).query(query);
        self.send_request(request.timeout(REQUEST_TIMEOUT)).await
    }

    pub async fn preview_skip(&self, group: &GroupQuery, request: &SkipRequest) -> Result<SkipPlan, ClientError> {
        self.post_for_group("group/skip/preview", group, request).await
    }

    pub async fn skip_message(&self, group: &GroupQuery, request: &SkipRequest) -> Result<SkipResult, ClientError> {
        self.post_for_group("group/skip", group, request).await
    }

    pub async fn preview_rewind(&self, group: &GroupQuery, request: &RewindRequest) -> Result<RewindPlan, ClientError> {
        self.post_for_group("group/rewind/preview", group, request).await
    }

    pub async fn rewind_group(&self, group: &GroupQuery, request: &RewindRequest) -> Result<RewindPlan, ClientError> {
        self.post_for_group("group/rewind", group, request).await
    }

    async fn post_for_group<T: DeserializeOwned>(
        &self,
        path: &str,
        group: &GroupQuery,
        body: &impl Serialize,
    ) -> Result<T, ClientError> {
        let request = self.build_request(Method::POST, path).query(group).json(body);
        self.send_request(request.timeout(REQUEST_TIMEOUT)).await
    }
}
