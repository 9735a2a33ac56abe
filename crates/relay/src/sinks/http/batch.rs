//! Posts several messages in one request.
//!
//! A batch of the delivery loop is usually one request. It becomes several concurrent ones if it exceeds the byte limit
//! or has suspects. A key is in only one of them, so that its order is kept. Messages that fit none are left unsent.

use std::{
    collections::{HashMap, HashSet},
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use futures::future::join_all;
use http::{
    HeaderValue, Method,
    header::{ACCEPT_ENCODING, CONTENT_TYPE},
};
use mqwarden_config::BatchSettings;
use mqwarden_core::delivery::{DeliveryResult, InFlight};
use mqwarden_store::retry_queue::Row;
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::Instant};

use super::{
    batch_format::{BodyEncoder, parse_statuses},
    client::HttpClient,
    connection::Request,
    headers::{add_signature, encode_value},
    isolation::{Isolation, SPLIT_FACTOR},
};

/// One more than a failed request is split into, for the messages that are not suspects.
const MAX_REQUESTS_PER_BATCH: usize = SPLIT_FACTOR + 1;
/// How long a 413 lowers the byte limit.
const REDUCED_LIMIT_TTL: Duration = Duration::from_secs(60);
/// An estimate of what the JSON adds to a message.
const MESSAGE_OVERHEAD_BYTES: usize = 300;
const CONTENT_TOO_LARGE: u16 = 413;

type Batch = [InFlight<Arc<Row>>];

pub struct BatchSink<'a> {
    pub settings: BatchSettings,
    client: HttpClient<'a>,
    route_name: &'a str,
    request_permits: Semaphore,
    hasher: RandomState,
    isolation: Mutex<Isolation>,
    /// The byte limit after a 413, with its expiry.
    reduced_limit: Mutex<Option<(usize, Instant)>>,
}

struct PlannedRequest {
    /// Indexes in the batch.
    indexes: Vec<usize>,
    /// Set if the messages are suspects.
    max_size: Option<usize>,
    is_full: bool,
    encoder: BodyEncoder,
}

enum RequestResult {
    /// The result of each message, or `None` if the response has none for it.
    PerMessage(Vec<Option<DeliveryResult>>),
    Failure(DeliveryResult),
}

impl<'a> BatchSink<'a> {
    pub fn new(client: HttpClient<'a>, route_name: &'a str, settings: BatchSettings, concurrency: usize) -> Self {
        Self {
            settings,
            client,
            route_name,
            request_permits: Semaphore::new(concurrency),
            hasher: RandomState::new(),
            isolation: Mutex::default(),
            reduced_limit: Mutex::default(),
        }
    }

    pub async fn send_batch(&self, batch: &Batch) -> Vec<Option<DeliveryResult>> {
        let mut results = vec![None; batch.len()];
        let requests = self.plan_requests(batch, &mut results);
        let responses = join_all(requests.into_iter().map(|request| self.post_request(batch, request))).await;
        let has_delivery = responses.iter().any(|(_, result)| {
            matches!(result, RequestResult::PerMessage(results) if results.contains(&Some(DeliveryResult::Delivered)))
        });
        let mut isolation = self.isolation.lock();
        if has_delivery {
            isolation.record_success();
        }
        for (indexes, result) in responses {
            let request_size = indexes.len();
            let (failed_indexes, failure) = match result {
                RequestResult::Failure(failure) => (indexes, failure),
                RequestResult::PerMessage(message_results) => {
                    indexes.iter().zip(message_results).for_each(|(index, result)| results[*index] = result);
                    if isolation.has_suspects() {
                        let answered_indexes = indexes.iter().filter(|index| results[**index].is_some());
                        answered_indexes.for_each(|index| isolation.clear_suspect(self.hash_identity(batch, *index)));
                    }
                    let reason = "the endpoint's response has no result with the message's id";
                    (find_missing_results(batch, &indexes, &results), DeliveryResult::Failed(reason.into()))
                }
            };
            let identities = Vec::from_iter(failed_indexes.iter().map(|index| self.hash_identity(batch, *index)));
            let result = match identities[..] {
                [] => continue,
                [identity] if request_size == 1 => {
                    isolation.record_single_failure(identity, &failure);
                    Some(failure)
                }
                _ => isolation.record_shared_failure(&identities, failure),
            };
            failed_indexes.into_iter().for_each(|index| results[index].clone_from(&result));
        }
        results
    }

    /// A producer can give several messages the same id.
    fn hash_identity(&self, batch: &Batch, index: usize) -> u64 {
        let row = &batch[index].item;
        self.hasher.hash_one((&row.message.id, row.partition, row.row_id))
    }

    /// Returns for each message the most messages in its request, if it is a suspect or has failed an attempt.
    fn list_size_limits(&self, batch: &Batch) -> Vec<Option<usize>> {
        let isolation = self.isolation.lock();
        let get_limit = |index: usize| match batch[index].attempt_count {
            0 if isolation.has_suspects() => isolation.get_max_request_size(self.hash_identity(batch, index)),
            0 => None,
            _ => Some(1),
        };
        (0..batch.len()).map(get_limit).collect()
    }

    /// Encodes the requests for `batch`, and sets the result of each message that can never be sent.
    fn plan_requests(&self, batch: &Batch, results: &mut [Option<DeliveryResult>]) -> Vec<PlannedRequest> {
        let max_bytes = self.get_max_bytes(Instant::now());
        let mut requests = Vec::<PlannedRequest>::new();
        // The request that has the earlier messages of each key, or `None` if one of them is unsent.
        let mut requests_by_key = HashMap::<i64, Option<usize>>::new();
        for (index, max_size) in self.list_size_limits(batch).into_iter().enumerate() {
            let InFlight { item: row, attempt_count, .. } = &batch[index];
            let key = row.ordering_key_hash.filter(|_| self.settings.max_messages_per_key > 1);
            let try_add = |request: &mut PlannedRequest| {
                if request.is_full || request.max_size != max_size {
                    return false;
                }
                let is_added = request.encoder.try_add_message(&row.message, attempt_count + 1);
                request.indexes.extend(is_added.then_some(index));
                request.is_full = !is_added || Some(request.indexes.len()) == max_size;
                is_added
            };
            let request_index = match (key.and_then(|key| requests_by_key.get(&key)), &row.message.decode_error) {
                (Some(None), _) => None,
                (_, Some(decode_error)) => {
                    results[index] = Some(DeliveryResult::Rejected(decode_error.clone()));
                    None
                }
                (Some(&Some(request_index)), None) => try_add(&mut requests[request_index]).then_some(request_index),
                (None, None) => requests.iter_mut().position(try_add).or_else(|| {
                    if requests.len() == MAX_REQUESTS_PER_BATCH {
                        return None;
                    }
                    let candidates = batch[index..].iter().take(max_size.unwrap_or(usize::MAX));
                    let sizes = candidates.map(|other| other.item.message.payload.len() + MESSAGE_OVERHEAD_BYTES);
                    let encoder = BodyEncoder::new(max_bytes, sizes.sum());
                    let mut request = PlannedRequest { indexes: Vec::new(), max_size, is_full: false, encoder };
                    try_add(&mut request);
                    requests.push(request);
                    Some(requests.len() - 1)
                }),
            };
            requests_by_key.extend(key.map(|key| (key, request_index)));
        }
        requests
    }

    async fn post_request(&self, batch: &Batch, request: PlannedRequest) -> (Vec<usize>, RequestResult) {
        let PlannedRequest { indexes, encoder, .. } = request;
        let _permit = self.request_permits.acquire().await;
        let body = Bytes::from(encoder.into_bytes());
        let result = match self.client.send_request(self.build_request(&body, indexes.len())).await {
            Ok(response) if response.is_success() => {
                let ids = Vec::from_iter(indexes.iter().map(|index| &*batch[*index].item.message.id));
                let classify = |status: Option<u16>| status.map(|status| response.classify_message_status(status));
                match parse_statuses(&response, &ids) {
                    Ok(statuses) => RequestResult::PerMessage(statuses.into_iter().map(classify).collect()),
                    Err(error) => RequestResult::Failure(DeliveryResult::Failed(error.to_string())),
                }
            }
            Ok(response) => {
                if response.status == CONTENT_TOO_LARGE && indexes.len() > 1 {
                    self.reduce_max_bytes(body.len() / 2, Instant::now());
                }
                RequestResult::Failure(response.classify(self.client.has_credentials))
            }
            Err(error) => RequestResult::Failure(error.into()),
        };
        (indexes, result)
    }

    fn build_request(&self, body: &Bytes, message_count: usize) -> Request {
        let mut request = self.client.build_request(Method::POST, body.clone());
        let headers = request.headers_mut();
        headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
        // Without this header, a server may compress the results with any coding.
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        headers.insert("mqwarden-route", encode_value(self.route_name.as_bytes()));
        headers.insert("mqwarden-batch", HeaderValue::from(message_count));
        // A receiver that deduplicates by `webhook-id` must not discard the retry of a message that it has failed.
        add_signature(headers, self.client.target.secret.as_ref(), &uuid::Uuid::new_v4().to_string(), body);
        request
    }

    fn get_max_bytes(&self, now: Instant) -> usize {
        let reduced_limit = self.reduced_limit.lock().filter(|(_, expires_at)| now < *expires_at);
        reduced_limit.map_or(self.settings.max_bytes, |(max_bytes, _)| max_bytes)
    }

    fn reduce_max_bytes(&self, max_bytes: usize, now: Instant) {
        let max_bytes = max_bytes.min(self.get_max_bytes(now));
        *self.reduced_limit.lock() = Some((max_bytes, now + REDUCED_LIMIT_TTL));
    }
}

/// Returns those of `indexes` that have no result, except where the endpoint has failed an earlier message of the key.
fn find_missing_results(batch: &Batch, indexes: &[usize], results: &[Option<DeliveryResult>]) -> Vec<usize> {
    let mut failed_keys = HashSet::new();
    let mut missing_indexes = Vec::new();
    for &index in indexes {
        let key = batch[index].item.ordering_key_hash;
        match &results[index] {
            Some(DeliveryResult::Delivered) => {}
            Some(_) => failed_keys.extend(key),
            None if key.is_some_and(|key| failed_keys.contains(&key)) => {}
            None => missing_indexes.push(index),
        }
    }
    missing_indexes
}
