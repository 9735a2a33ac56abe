//! Searching a topic, and the outboxes and routes around it, for messages.

use std::{collections::BTreeMap, time::Duration};

use mqwarden_core::search::{Consumption, Coverage};
use reqwest::Method;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    client::{Client, Result},
    messages::MessageLine,
};

pub const DEFAULT_MATCH_LIMIT: u64 = 100;
pub const MAX_MATCH_LIMIT: u64 = 10_000;
/// A page takes about two seconds, but the server waits for several timeouts on an unreachable broker.
const PAGE_TIMEOUT: Duration = Duration::from_secs(125);

/// Exactly one of `key`, `id` and `filter` is required.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct FindRequest {
    pub cluster: String,
    /// On RabbitMQ, a queue or an exchange.
    pub topic: String,
    pub key: Option<String>,
    pub id: Option<String>,
    /// A filter expression, such as `body.order = 1042`.
    pub filter: Option<String>,
    /// A time, or a duration that means so long ago.
    pub since: Option<String>,
    pub until: Option<String>,
    /// Read every partition, even if the key's partition or RocketMQ's index has a match.
    pub all_partitions: bool,
    /// The maximum number of matches in the whole search. The default is 100, and the maximum 10,000.
    pub limit: Option<u64>,
    /// The `cursor` of the previous page. The other fields must not change between pages.
    pub cursor: Option<String>,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct FindPage {
    /// The matches in the topic since the previous page.
    pub messages: Vec<FoundMessage>,
    /// The matches in outboxes, routes and skipped messages. A later page can repeat one.
    pub stored: Vec<StoredMatch>,
    /// Limits on what `groups` and `stored` show in this page.
    pub warnings: Vec<String>,
    /// `coverage` as sentences.
    pub summary: Vec<String>,
    /// What has and has not been read since the search began.
    #[schema(value_type = Object)]
    pub coverage: Coverage,
    /// Whether every retained message in the time range has been examined.
    pub complete: bool,
    /// Continues the search on any instance of the server. Null on the last page.
    pub cursor: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct FoundMessage {
    #[serde(flatten)]
    pub message: MessageLine,
    /// For each group of the topic: consumed, waiting, skipped, dropped, retrying, dead, filtered, passed or unknown. Null
    /// if the groups could not be listed.
    #[schema(value_type = Option<Object>)]
    pub groups: Option<BTreeMap<String, Consumption>>,
}

/// A message that mqwarden holds or has a record of. It has no payload.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct StoredMatch {
    /// `outbox`, `route`, or `group` for a skipped message.
    pub kind: String,
    pub name: String,
    /// pending, delayed, retrying, behind, dead or sent; or skipped or unconfirmed.
    pub state: String,
    /// The number that `dead show` accepts. Null for a row that its outbox has not attempted to send.
    pub number: Option<i64>,
    pub id: String,
    pub key: Option<String>,
    /// The time at which the message is due, or at which it entered `state`.
    pub at: String,
    /// The error of the last attempt, if any.
    pub reason: String,
}

impl Client {
    pub async fn find_messages(&self, request: &FindRequest, language_tag: &str) -> Result<FindPage> {
        let builder = self.build_request(Method::POST, "message-searches").query(&[("language", language_tag)]);
        self.send_request(builder.timeout(PAGE_TIMEOUT).json(request)).await
    }
}
