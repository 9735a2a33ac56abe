//! Validates and stores messages that clients send to an outbox. Concurrent requests share one commit.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use mqwarden_api::{
    ServiceError,
    outboxes::{BatchResponse, MAX_BATCH_MESSAGES},
};
use mqwarden_core::{
    message::{Header, HeaderType, Message},
    records::NewMessage,
};
use mqwarden_i18n::format_number;
use mqwarden_store::{
    Error,
    outbox::{InsertRequest, OutboxTable, Receipt, TableKind},
};
use sha2::{Digest, Sha256};
use tokio::sync::{mpsc, oneshot};

use super::{
    Outbox,
    budget::{ByteBudget, Reservation},
};
use crate::state::PipelineState;

/// The number of requests that may wait for a commit.
const MAX_QUEUED_REQUESTS: usize = 1024;
const MAX_COMMIT_BYTES: usize = 32 << 20;
const MAX_COMMIT_MESSAGES: usize = 10_000;
const MAX_DELAY: Duration = Duration::from_secs(366 * 24 * 3600);
const MAX_HEADER_BYTES: usize = 60_000;

/// The memory that a message uses in addition to its contents.
const MESSAGE_OVERHEAD_BYTES: usize = 512;
/// An estimate of the memory used by a request's query string and HTTP headers.
const REQUEST_OVERHEAD_BYTES: usize = 16 << 10;

struct WriteRequest {
    request: InsertRequest,
    reply: Reply,
}

struct Reply {
    sender: oneshot::Sender<Result<Receipt, Arc<Error>>>,
    /// Held until the request is freed, even if its client has disconnected.
    _reservation: Reservation,
}

pub struct IngestQueue {
    queue: mpsc::Sender<WriteRequest>,
    budget: ByteBudget,
}

impl IngestQueue {
    /// Spawns the writer task, which exits when the `IngestQueue` is dropped.
    pub fn new(table: OutboxTable) -> Self {
        let (queue, receiver) = mpsc::channel(MAX_QUEUED_REQUESTS);
        tokio::spawn(write_requests(table, receiver));
        Self { queue, budget: ByteBudget::default() }
    }
}

async fn write_requests(table: OutboxTable, mut receiver: mpsc::Receiver<WriteRequest>) {
    while let Some(first) = receiver.recv().await {
        let mut byte_count = 0;
        let queued_writes = std::iter::successors(Some(first), |WriteRequest { request, .. }| {
            // The charge for each message makes `MAX_COMMIT_BYTES` enforce `MAX_COMMIT_MESSAGES` too.
            byte_count += request
                .messages
                .iter()
                .map(|new_message| new_message.message.estimate_size() + MAX_COMMIT_BYTES / MAX_COMMIT_MESSAGES)
                .sum::<usize>();
            if byte_count < MAX_COMMIT_BYTES { receiver.try_recv().ok() } else { None }
        });
        let connected_writes = queued_writes.filter(|write| !write.reply.sender.is_closed());
        let (requests, replies): (Vec<_>, Vec<_>) = connected_writes.map(|write| (write.request, write.reply)).unzip();
        let results = match table.insert_messages(&requests).await.map_err(Arc::new) {
            Ok(receipts) => receipts.into_iter().map(Ok).collect(),
            // Insert the requests separately, so that only the one with the oversized row fails.
            Err(error) if requests.len() > 1 && matches!(*error, Error::PacketTooLarge { .. }) => {
                let mut results = Vec::new();
                for request in requests.chunks(1) {
                    results.push(
                        table.insert_messages(request).await.map(|mut receipts| receipts.remove(0)).map_err(Arc::new),
                    );
                }
                results
            }
            Err(error) => vec![Err(error); requests.len()],
        };
        drop(requests);
        for (reply, result) in replies.into_iter().zip(results) {
            reply.sender.send(result).ok();
        }
    }
}

/// Returns the digest that a receipt stores, so its input must never change. The input omits header types, null headers
/// and the delivery time, which differs between retries of a request with a `delay`.
fn compute_fingerprint(messages: &[NewMessage]) -> String {
    let mut hash = Sha256::new();
    for NewMessage { message, .. } in messages {
        let non_null_headers = message.headers.iter().filter(|header| header.value_type != HeaderType::Null);
        let headers = non_null_headers.map(|header| Header::new(&header.name, header.value.clone())).collect();
        let untyped_message = Message { headers, ..message.clone() };
        hash.update(serde_json::to_vec(&(untyped_message, message.payload.len())).unwrap_or_default());
        hash.update(&message.payload);
    }
    hex::encode(hash.finalize())
}

impl Outbox {
    /// Reserves memory for a request of up to `message_count` messages, before its `body_size` bytes are read.
    pub async fn reserve_memory(&self, body_size: usize, message_count: usize) -> Result<Reservation, ServiceError> {
        let overhead = REQUEST_OVERHEAD_BYTES + message_count * MESSAGE_OVERHEAD_BYTES;
        self.ingest_queue.budget.reserve_bytes(body_size + overhead).await
    }

    /// Applies the outbox's defaults to a message, and rejects it if it could never be stored or published.
    pub fn validate_message(&self, NewMessage { message, deliver_at }: &mut NewMessage) -> Result<(), ServiceError> {
        self.apply_defaults(message);
        if let Some(reason) = self.check_payload_size(message.payload.len()) {
            return Err(ServiceError::TooLarge(reason));
        }
        match find_storage_error(message, *deliver_at).or_else(|| self.find_validation_error(message)) {
            Some(reason) => Err(ServiceError::invalid("message", reason)),
            None => Ok(()),
        }
    }

    /// In a batch of several messages, an error names the index of the invalid one.
    fn validate_batch(&self, messages: &mut [NewMessage]) -> Result<(), ServiceError> {
        if let TableKind::Mapped(_) = self.settings.table_kind {
            return Err(ServiceError::invalid(
                "outbox",
                "the outbox is a mapped table, into which only its application inserts",
            ));
        }
        let message_count = messages.len();
        if !(1..=MAX_BATCH_MESSAGES).contains(&message_count) {
            let reason = format!("a batch must have 1 to {} messages", format_number(MAX_BATCH_MESSAGES));
            return Err(ServiceError::invalid("messages", reason));
        }
        for (index, message) in messages.iter_mut().enumerate() {
            self.validate_message(message).map_err(|error| match error {
                ServiceError::Invalid(mut fields) if message_count > 1 => {
                    ServiceError::invalid(&format!("messages[{index}]"), fields.remove(0).1)
                }
                ServiceError::TooLarge(reason) if message_count > 1 => {
                    ServiceError::TooLarge(format!("messages[{index}]: {reason}"))
                }
                error => error,
            })?;
        }
        Ok(())
    }

    /// Stores `messages` atomically, and returns once they are durable.
    pub(crate) async fn ingest_messages(
        &self,
        pipeline: &PipelineState,
        mut messages: Vec<NewMessage>,
        mut reservation: Reservation,
        idempotency_key: Option<&[u8]>,
    ) -> Result<BatchResponse, ServiceError> {
        self.validate_batch(&mut messages)?;
        let message_count = messages.len();
        let byte_count =
            messages.iter().map(|new_message| new_message.message.estimate_size() + MESSAGE_OVERHEAD_BYTES).sum();
        self.ingest_queue.budget.resize_reservation(&mut reservation, byte_count)?;
        let max_backlog = self.settings.max_backlog;
        pipeline.stored_count.try_add(message_count as u64, max_backlog).map_err(|backlog_count| {
            ServiceError::OutboxFull(format!(
                "the outbox holds {} messages, and `max_backlog` is {}; send again when it has drained",
                format_number(backlog_count),
                format_number(max_backlog)
            ))
        })?;

        let hash_key = |key| {
            hex::encode(
                Sha256::new()
                    .chain_update(&pipeline.retry_queue.pipeline_key)
                    .chain_update([0])
                    .chain_update(key)
                    .finalize(),
            )
        };
        let idempotency_key = idempotency_key.map(|key| (hash_key(key), compute_fingerprint(&messages)));
        let (sender, receiver) = oneshot::channel();
        let write = WriteRequest {
            request: InsertRequest { messages, idempotency_key },
            reply: Reply { sender, _reservation: reservation },
        };
        let receipt = match self.ingest_queue.queue.try_send(write) {
            Ok(()) => receiver.await.unwrap_or_else(|_| Err(Error::Timeout.into())).map_err(ServiceError::Store),
            Err(_) => Err(ServiceError::OutboxFull(format!(
                "{} requests are waiting for the database; send again shortly",
                format_number(MAX_QUEUED_REQUESTS)
            ))),
        };
        match receipt {
            Ok(Receipt::Stored { is_duplicate: false, .. }) => self.inserted.notify_one(),
            _ => pipeline.stored_count.remove(message_count as u64),
        }
        let Receipt::Stored { first_id, is_duplicate } = receipt? else {
            return Err(ServiceError::IdempotencyConflict);
        };
        let ids = (first_id..).take(message_count).map(|id| format!("{id:032X}")).collect();
        Ok(BatchResponse { ids, repeated: is_duplicate })
    }
}

/// Returns the reason why the outbox table cannot store `message`, if there is one.
fn find_storage_error(message: &Message, deliver_at: Option<Timestamp>) -> Option<String> {
    let key = message.key.as_ref().map(|key| key.to_string_lossy());
    let text_fields = [
        ("topic", Some(&*message.topic), 255),
        ("key", key.as_deref(), 1024),
        ("tag", message.tag.as_deref(), 255),
        ("content type", message.content_type.as_deref(), 255),
    ];
    for (field_name, text, max_bytes) in text_fields {
        if text.is_some_and(|text| text.len() > max_bytes || text.contains('\0')) {
            return Some(format!("the {field_name} must have at most {max_bytes} bytes, and no NUL character"));
        }
    }
    if !message.headers.is_empty() {
        let header_bytes = serde_json::to_vec(&message.headers).map_or(0, |json| json.len());
        if header_bytes > MAX_HEADER_BYTES {
            return Some(format!(
                "the headers have {} bytes, and the limit on headers is 60,000 bytes",
                format_number(header_bytes)
            ));
        }
    }
    let deliver_at = deliver_at.filter(|time| *time > Timestamp::now() + MAX_DELAY)?;
    Some(format!("delivery time {deliver_at} exceeds the maximum delay of 366d"))
}

#[cfg(test)]
mod tests {
    use mqwarden_api::outboxes::MessageInput;

    use super::*;
    use crate::outbox::convert_input;

    #[test]
    fn typed_headers_keep_the_fingerprint_of_stored_receipts() {
        let json_line = br#"{"topic":"t","key":"k","headers":{"a":[1, true],"n":5,"no":null,"s":"x"},"body":"hi"}"#;
        let input = MessageInput::parse_line(json_line).unwrap().unwrap();
        let new_message = convert_input(input, None, Timestamp::now()).unwrap();
        let stored_input = concat!(
            r#"[{"id":"","sequence":null,"topic":"t","key":"k","tag":null,"content_type":null,"#,
            r#""headers":[["a","[1,true]"],["n","5"],["s","x"]],"tombstone":false,"flaw":null,"undecided":false},2]hi"#
        );
        assert_eq!(compute_fingerprint(&[new_message]), hex::encode(Sha256::digest(stored_input)));
    }
}
