//! Queries a broker's hash index of message keys and unique ids.

use std::ops::RangeInclusive;

use crate::{Command, Connection, Error, Result, StoredMessage, request_code, response_code::QUERY_NOT_FOUND};

/// The index rounds a store time down by up to this much.
const TIME_RESOLUTION_MS: i64 = 1000;

impl Connection {
    /// Returns the newest `max_count` messages whose topic and key have the same hash as `topic` and `key`, so they can
    /// have another topic or key. `store_times` is in milliseconds. A disabled index returns no message.
    pub async fn query_index(
        &self,
        topic: &str,
        key: &str,
        store_times: RangeInclusive<i64>,
        max_count: usize,
    ) -> Result<Vec<StoredMessage>> {
        let request = Command::request(request_code::QUERY_MESSAGE)
            .with_field("topic", topic)
            .with_field("key", key)
            .with_field("maxNum", max_count)
            .with_field("beginTimestamp", store_times.start().saturating_sub(TIME_RESOLUTION_MS).max(0))
            .with_field("endTimestamp", store_times.end());
        match self.call(request, self.timeout).await {
            Err(Error::Response { code: QUERY_NOT_FOUND, .. }) => Ok(Vec::new()),
            response => StoredMessage::decode_all(response?.body),
        }
    }
}
