use std::time::Duration;

use axum::{
    body::{Body, Bytes, HttpBody},
    extract::RawQuery,
    http::{HeaderMap, StatusCode, header},
};
use futures::StreamExt;
use jiff::Timestamp;
use mqwarden_api::{
    ServiceError,
    dead_letters::DeadLetterView,
    outboxes::{BatchRequest, BatchResponse, MAX_BATCH_MESSAGES, MessageInput, MessageQuery, SendQuery, SendResponse},
    paging::{List, PageQuery},
};
use mqwarden_config::MAX_MESSAGE_BYTES;
use mqwarden_i18n::format_number;
use mqwarden_relay::{
    PipelineKind,
    outbox::{Outbox, Reservation, convert_input},
};
use mqwarden_server::services::{dead_letters::DeadLetterService, outboxes::OutboxService, pipelines::PipelineService};
use serde_json::value::RawValue;

use crate::{
    auth::{Authenticated, Reader},
    error::{ApiError, Result},
    extract::{Json, Path, Query, Service},
};

/// Large enough for a message of `MAX_MESSAGE_BYTES` in base64.
const MAX_BATCH_BYTES: usize = MAX_MESSAGE_BYTES * 3 / 2;
/// The size of the shortest message in a batch, `{"body":1}`.
const MIN_MESSAGE_JSON_BYTES: usize = 10;
/// Bounds how long a client that stops sending holds its memory reservation.
const BODY_IDLE_TIMEOUT: Duration = Duration::from_secs(15);

struct BodyLimit {
    name: &'static str,
    max_bytes: usize,
    max_messages: usize,
}

/// Reserves memory in `outbox`, then reads `body`. A body whose declared length exceeds `limit` is rejected unread.
async fn read_body(outbox: &Outbox, body: Body, limit: BodyLimit) -> Result<(Bytes, Reservation)> {
    let build_size_error = || {
        ServiceError::TooLarge(format!(
            "the request body exceeds {}, {} bytes",
            limit.name,
            format_number(limit.max_bytes)
        ))
    };
    let size_hint = body.size_hint();
    if size_hint.lower() > limit.max_bytes as u64 {
        return Err(build_size_error().into());
    }
    let max_bytes = size_hint.exact().map_or(limit.max_bytes, |size| size as usize);
    let max_messages = limit.max_messages.min(max_bytes / MIN_MESSAGE_JSON_BYTES + 1);
    let reservation = outbox.reserve_memory(max_bytes, max_messages).await?;
    let mut bytes = Vec::with_capacity(size_hint.lower() as usize);
    let mut chunks = body.into_data_stream();
    loop {
        let chunk = match tokio::time::timeout(BODY_IDLE_TIMEOUT, chunks.next()).await {
            Ok(Some(Ok(chunk))) => chunk,
            Ok(None) => break,
            Ok(Some(Err(error))) => {
                let message = format!("reading the request body failed after {} bytes: {error}", bytes.len());
                return Err(ApiError::new(StatusCode::BAD_REQUEST, "bad_request", message));
            }
            Err(_) => {
                let message = format!("reading the request body timed out: no data for {BODY_IDLE_TIMEOUT:?}");
                return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "timeout", message));
            }
        };
        if bytes.len() + chunk.len() > limit.max_bytes {
            return Err(build_size_error().into());
        }
        bytes.extend_from_slice(&chunk);
    }
    bytes.shrink_to_fit();
    Ok((bytes.into(), reservation))
}

fn get_idempotency_key(headers: &HeaderMap) -> Option<&[u8]> {
    headers.get("idempotency-key").map(|key| key.as_bytes()).filter(|key| !key.is_empty())
}

/// Ignores the form content type, which curl and other clients send by default.
fn get_content_type(headers: &HeaderMap) -> Option<String> {
    let content_type = headers.get(header::CONTENT_TYPE)?.to_str().ok()?;
    (content_type != "application/x-www-form-urlencoded").then(|| content_type.to_owned())
}

/// Send the request body as one message. The server responds once the message is durable
#[utoipa::path(post, path = "/outboxes/{name}/messages",
    params(("name" = String, Path), SendQuery, ("Idempotency-Key" = Option<String>, Header, description = "Valid for 24 hours")),
    request_body(content = String, content_type = "*/*"), responses((status = ACCEPTED, body = SendResponse)))]
pub async fn send_message(
    outboxes: Service<OutboxService>,
    Authenticated(principal): Authenticated,
    Path(name): Path<String>,
    Query(query): Query<SendQuery>,
    RawQuery(raw_query): RawQuery,
    headers: HeaderMap,
    body: Body,
) -> Result<(StatusCode, Json<SendResponse>)> {
    let pipeline = outboxes.authorize_send(&principal, &name)?;
    let outbox = pipeline.as_outbox()?;
    if percent_encoding::percent_decode_str(&raw_query.unwrap_or_default()).decode_utf8().is_err() {
        return Err(ServiceError::invalid("key", "the query string is not percent-encoded UTF-8").into());
    }
    let max_bytes = outbox.settings.delivery.queue_settings.max_payload_bytes;
    let limit = BodyLimit { name: "`max_message_size`", max_bytes, max_messages: 1 };
    let (payload, reservation) = read_body(outbox, body, limit).await?;
    let properties = query.headers.map(RawValue::from_string).transpose();
    let properties =
        properties.map_err(|error| ServiceError::invalid("headers", format!("expected a JSON object: {error}")))?;
    let input = MessageInput {
        topic: query.topic,
        key: query.key,
        tag: query.tag,
        content_type: get_content_type(&headers),
        properties,
        delay: query.delay,
        deliver_at: query.deliver_at,
        ..MessageInput::default()
    };
    let message = convert_input(input, Some(payload), Timestamp::now()).map_err(ServiceError::for_field("message"))?;
    let BatchResponse { mut ids, repeated } =
        pipeline.ingest_messages(vec![message], reservation, get_idempotency_key(&headers)).await?;
    Ok((StatusCode::ACCEPTED, Json(SendResponse { id: ids.remove(0), repeated })))
}

/// Send up to 1,000 messages atomically. The server responds once they are durable
#[utoipa::path(post, path = "/outboxes/{name}/batches",
    params(("name" = String, Path), ("Idempotency-Key" = Option<String>, Header, description = "Valid for 24 hours")),
    request_body = BatchRequest, responses((status = ACCEPTED, body = BatchResponse)))]
pub async fn send_batch(
    outboxes: Service<OutboxService>,
    Authenticated(principal): Authenticated,
    Path(name): Path<String>,
    headers: HeaderMap,
    body: Body,
) -> Result<(StatusCode, Json<BatchResponse>)> {
    let pipeline = outboxes.authorize_send(&principal, &name)?;
    let limit =
        BodyLimit { name: "the batch size limit", max_bytes: MAX_BATCH_BYTES, max_messages: MAX_BATCH_MESSAGES };
    let (json, reservation) = read_body(pipeline.as_outbox()?, body, limit).await?;
    let batch = serde_json::from_slice::<BatchRequest>(&json);
    drop(json);
    let batch = batch.map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, "bad_request", error))?;
    let response = pipeline.ingest_inputs(batch.messages, reservation, get_idempotency_key(&headers)).await?;
    Ok((StatusCode::ACCEPTED, Json(response)))
}

/// Find messages by `id` or `key`, with their delivery state. Sent messages are retained for `keep_sent`
#[utoipa::path(get, path = "/outboxes/{name}/messages", params(("name" = String, Path), MessageQuery, PageQuery), responses((status = OK, body = List<DeadLetterView>)))]
pub async fn find_messages(
    pipelines: Service<PipelineService>,
    dead_letters: Service<DeadLetterService>,
    Reader(reader): Reader,
    Path(name): Path<String>,
    Query(query): Query<MessageQuery>,
    Query(page): Query<PageQuery>,
) -> Result<Json<List<DeadLetterView>>> {
    let range = page.to_row_range()?;
    let outbox = pipelines.get_pipeline(&reader, PipelineKind::Outbox, &name)?;
    let messages = dead_letters
        .find_outbox_messages(&reader, &outbox, query.id.as_deref(), query.key.as_deref(), range.offset, range.limit)
        .await?;
    Ok(Json(range.build_page(messages)))
}
