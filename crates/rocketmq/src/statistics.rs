//! Requests for the rates that brokers and clients measure themselves.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::{
    Command, Connection, Error, Result,
    admin::BulkResult,
    json,
    request_code::{GET_BROKER_RUNTIME_INFO, VIEW_BROKER_STATS_DATA},
    response_code::SYSTEM_ERROR,
};

/// A client's measurements for one topic. Rates and latencies cover the last minute.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct ClientStatus {
    #[serde(rename = "consumeOKTPS")]
    pub success_rate: Option<f64>,
    #[serde(rename = "consumeFailedTPS")]
    pub failure_rate: Option<f64>,
    /// Over the last hour.
    #[serde(rename = "consumeFailedMsgs")]
    pub failure_count: Option<f64>,
    #[serde(rename = "consumeRT")]
    pub consume_latency_ms: Option<f64>,
    #[serde(rename = "pullTPS")]
    pub pull_rate: Option<f64>,
    #[serde(rename = "pullRT")]
    pub pull_latency_ms: Option<f64>,
}

fn parse_rate(response: Result<Command>) -> Result<f64> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct StatsData {
        stats_minute: StatsItem,
    }
    #[derive(Deserialize)]
    struct StatsItem {
        tps: f64,
    }
    match response {
        // A broker creates a counter at its first increment.
        Err(Error::Response { code: SYSTEM_ERROR, remark }) if remark.ends_with("not exist") => Ok(0.0),
        response => Ok(json::parse::<StatsData>(&response?.body)?.stats_minute.tps),
    }
}

impl Connection {
    /// Returns the increase per second, over the last minute, of the broker's counter `counter_name` for each of
    /// `keys`.
    pub async fn get_rates(&self, counter_name: &str, keys: &[&str]) -> BulkResult<f64> {
        let requests = Vec::from_iter(keys.iter().map(|key| {
            Command::request(VIEW_BROKER_STATS_DATA).with_field("statsName", counter_name).with_field("statsKey", key)
        }));
        self.call_all(requests, self.timeout, parse_rate).await
    }

    /// Returns the table that `mqadmin brokerStatus` prints.
    pub async fn get_runtime_info(&self) -> Result<BTreeMap<String, String>> {
        #[derive(Deserialize)]
        struct RuntimeInfo {
            table: BTreeMap<String, String>,
        }
        let response = self.call(Command::request(GET_BROKER_RUNTIME_INFO), self.timeout).await?;
        Ok(json::parse::<RuntimeInfo>(&response.body)?.table)
    }

    /// Returns a client's measurements by topic. A frozen client blocks one of the broker's admin threads for
    /// ten seconds.
    pub async fn get_client_status(&self, group: &str, client_id: &str) -> Result<BTreeMap<String, ClientStatus>> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct RunningInfo {
            #[serde(default, deserialize_with = "json::null_as_default")]
            status_table: BTreeMap<String, ClientStatus>,
        }
        Ok(self.query_client::<RunningInfo>(group, client_id).await?.status_table)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_missing_counter_is_a_rate_of_zero() {
        let parse_error =
            |remark: &str| parse_rate(Err(Error::Response { code: SYSTEM_ERROR, remark: remark.into() })).ok();
        assert_eq!(parse_error("The stats <TOPIC_PUT_NUMS> <orders> not exist"), Some(0.0));
        assert_eq!(parse_error("java.lang.NullPointerException"), None);
        assert!(parse_rate(Err(Error::Denied("no permission".into()))).is_err());
    }
}
