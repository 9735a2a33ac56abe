//! Sends batches to their leaders, in requests below the leader's size limit.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::atomic::{AtomicUsize, Ordering},
};

use anyhow::Result;
use futures::future::join_all;
use kafka_protocol::messages::{
    ProduceRequest, ProduceResponse,
    produce_request::{PartitionProduceData, TopicProduceData},
};
use mqwarden_core::delivery::DeliveryResult;

use super::batch::{PORTABLE_REQUEST_BYTES, PartitionBatch, ProduceResult, classify_topic_error};
use crate::kafka::cluster::{Cluster, to_topic_name};

const INITIAL_MAX_REQUEST_BYTES: usize = 16 << 20;
/// The first attempt may be on an idle connection that had been closed already.
const MAX_SEND_ATTEMPTS: usize = 3;
/// Version 13 takes topic ids instead of names.
const MAX_PRODUCE_VERSION: i16 = 11;

pub struct Transport {
    /// Lowered once a broker has closed the connection on a large request.
    max_request_bytes: AtomicUsize,
}

enum Exchange {
    Response(ProduceResponse),
    /// The broker accepts connections, and closes each one that carries this request.
    ConnectionClosed(String),
}

impl Transport {
    pub fn new() -> Self {
        Self { max_request_bytes: INITIAL_MAX_REQUEST_BYTES.into() }
    }

    /// Sets the `result` of each of `batches`.
    pub async fn send_batches(&self, cluster: &Cluster, batches: &mut [PartitionBatch<'_>]) {
        let mut by_leader = BTreeMap::<i32, Vec<&mut PartitionBatch>>::new();
        for batch in batches {
            by_leader.entry(batch.leader).or_default().push(batch);
        }
        let mut sends = Vec::new();
        for (leader, batches) in by_leader {
            sends.push(self.send_to_leader(cluster, leader, batches));
        }
        join_all(sends).await;
    }

    async fn send_to_leader(&self, cluster: &Cluster, leader: i32, mut batches: Vec<&mut PartitionBatch<'_>>) {
        let mut max_bytes = self.max_request_bytes.load(Ordering::Relaxed);
        while !batches.is_empty() {
            let batch_count = count_request_batches(&batches, max_bytes);
            let selected = &mut batches[..batch_count];
            match send_request(cluster, leader, selected).await {
                Ok(Exchange::Response(response)) => {
                    selected.iter_mut().for_each(|batch| apply_response(batch, &response))
                }
                Ok(Exchange::ConnectionClosed(reason)) if batch_count == 1 => {
                    selected[0].result =
                        Some(ProduceResult::RecordError(DeliveryResult::Inconclusive { reason, retry_in: None }));
                }
                Ok(Exchange::ConnectionClosed(_)) => {
                    let request_bytes = selected.iter().map(|batch| batch.bytes.len()).sum::<usize>();
                    max_bytes = (request_bytes / 2).min(PORTABLE_REQUEST_BYTES);
                    self.max_request_bytes.store(PORTABLE_REQUEST_BYTES, Ordering::Relaxed);
                }
                Err(error) => {
                    let result = ProduceResult::Unreachable(format!("{error:#}"));
                    batches.iter_mut().for_each(|batch| batch.result = Some(result.clone()));
                }
            }
            batches.retain(|batch| batch.result.is_none());
        }
    }
}

/// Returns how many of `batches` fit in one request, which is at least one. A request names a partition only once.
fn count_request_batches(batches: &[&mut PartitionBatch], max_bytes: usize) -> usize {
    let mut byte_count = 0;
    let mut partitions = BTreeSet::new();
    let fitting = batches.iter().take_while(|batch| {
        byte_count += batch.bytes.len();
        byte_count <= max_bytes && partitions.insert((batch.topic, batch.partition))
    });
    fitting.count().max(1)
}

fn build_request(cluster: &Cluster, batches: &[&mut PartitionBatch]) -> ProduceRequest {
    let mut by_topic = BTreeMap::<&str, Vec<PartitionProduceData>>::new();
    for batch in batches {
        let data = PartitionProduceData::default().with_index(batch.partition).with_records(Some(batch.bytes.clone()));
        by_topic.entry(batch.topic).or_default().push(data);
    }
    let topics = by_topic
        .into_iter()
        .map(|(topic, data)| TopicProduceData::default().with_name(to_topic_name(topic)).with_partition_data(data));
    // The broker's timeout for its replicas expires before the client's timeout for the broker.
    let timeout_ms = (cluster.timeout().as_millis() * 3 / 4) as i32;
    ProduceRequest::default().with_acks(-1).with_timeout_ms(timeout_ms).with_topic_data(topics.collect())
}

/// Resends the same request if its connection breaks. Fails on a timeout, or if no connection can be opened.
async fn send_request(cluster: &Cluster, leader: i32, batches: &mut [&mut PartitionBatch<'_>]) -> Result<Exchange> {
    let request = build_request(cluster, batches);
    let mut last_error = String::new();
    for _ in 0..MAX_SEND_ATTEMPTS {
        let mut pooled = cluster.acquire(leader).await?;
        batches.iter_mut().for_each(|batch| batch.unconfirmed_send_count += 1);
        let response = pooled.connection.call(&request, MAX_PRODUCE_VERSION).await;
        if let Ok(response) = &response {
            pooled.connection.apply_throttle(response.throttle_time_ms);
        }
        match pooled.release(response) {
            Err(error) if error.is::<std::io::Error>() => last_error = format!("{error:#}"),
            response => return response.map(Exchange::Response),
        }
    }
    cluster.acquire(leader).await?.release(Ok(()))?;
    let byte_count = batches.iter().map(|batch| batch.bytes.len()).sum::<usize>();
    Ok(Exchange::ConnectionClosed(format!(
        "the broker closes the connection on a request of {byte_count} bytes; check its socket.request.max.bytes ({last_error})"
    )))
}

fn apply_response(batch: &mut PartitionBatch, response: &ProduceResponse) {
    let topics = response.responses.iter().filter(|topic| topic.name.as_str() == batch.topic);
    let partition = topics.flat_map(|topic| &topic.partition_responses).find(|entry| entry.index == batch.partition);
    match partition {
        Some(partition) => batch.apply_response(partition),
        None => batch.result = Some(ProduceResult::PartitionError(classify_topic_error(batch.topic, 0))),
    }
}
