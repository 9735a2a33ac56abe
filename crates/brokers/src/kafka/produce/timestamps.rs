//! Decides whether a topic can hold a message's timestamp in the record's own field.

use anyhow::Result;
use kafka_protocol::messages::{DescribeConfigsRequest, describe_configs_request::DescribeConfigsResource};

use crate::kafka::{cluster::Cluster, encode::TimestampEncoding};

const TOPIC_RESOURCE: i8 = 2;
const TIMESTAMP_TYPE: &str = "message.timestamp.type";
const CLEANUP_POLICY: &str = "cleanup.policy";
const RETENTION: &str = "retention.ms";

#[derive(Clone, Copy, Debug, Default)]
pub enum TimestampPolicy {
    /// The topic's configuration could not be read.
    #[default]
    Unknown,
    /// The broker overwrites each record's timestamp.
    LogAppendTime,
    CreateTime {
        retention_ms: Option<i64>,
    },
}

impl TimestampPolicy {
    pub fn select_encoding(self, timestamp: Option<i64>, now_ms: i64) -> TimestampEncoding {
        match (self, timestamp) {
            (_, None) => TimestampEncoding::Field,
            (_, Some(..0)) | (Self::LogAppendTime, _) => TimestampEncoding::Header,
            (Self::Unknown, _) => TimestampEncoding::FieldAndHeader,
            // Retention goes by record timestamps, so the broker could delete the record before it is consumed.
            (Self::CreateTime { retention_ms: Some(retention_ms) }, Some(timestamp))
                if now_ms - timestamp >= retention_ms =>
            {
                TimestampEncoding::Header
            }
            (Self::CreateTime { .. }, _) => TimestampEncoding::Field,
        }
    }
}

pub async fn fetch_policy(cluster: &Cluster, topic: &str) -> Result<TimestampPolicy> {
    let resource = DescribeConfigsResource::default()
        .with_resource_type(TOPIC_RESOURCE)
        .with_resource_name(topic.to_owned().into())
        .with_configuration_keys(Some([TIMESTAMP_TYPE, CLEANUP_POLICY, RETENTION].map(Into::into).to_vec()));
    let mut pooled = cluster.acquire_any().await?;
    let response = pooled.connection.call(&DescribeConfigsRequest::default().with_resources(vec![resource]), 4).await;
    let response = pooled.release(response)?;
    let get_value = |name: &str| {
        let mut configs = response.results.iter().flat_map(|result| &result.configs);
        configs.find(|config| config.name.as_str() == name)?.value.as_deref()
    };
    Ok(match get_value(TIMESTAMP_TYPE) {
        None => TimestampPolicy::Unknown,
        Some("LogAppendTime") => TimestampPolicy::LogAppendTime,
        Some(_) => {
            let deletes_records = get_value(CLEANUP_POLICY).is_none_or(|policy| policy.contains("delete"));
            let retention_ms = get_value(RETENTION).and_then(|value| value.parse::<i64>().ok());
            TimestampPolicy::CreateTime { retention_ms: retention_ms.filter(|value| deletes_records && *value >= 0) }
        }
    })
}
