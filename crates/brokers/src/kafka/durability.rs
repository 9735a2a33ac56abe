//! Finds Kafka settings under which an acknowledged message can be lost.

use anyhow::{Context, Result, bail};
use kafka_protocol::{
    messages::{DescribeConfigsRequest, describe_configs_request::DescribeConfigsResource},
    protocol::StrBytes,
};

use super::{
    cluster::{Cluster, to_topic_name},
    codes,
};

const TOPIC_RESOURCE: i8 = 2;
const BROKER_RESOURCE: i8 = 4;

/// Returns a warning for each such setting of `topics`. If `topics` is empty, checks one broker's defaults.
pub async fn check_durability(cluster: &mut Cluster, topics: &[&str]) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    for topic in cluster.fetch_metadata(topics.iter().map(|topic| to_topic_name(topic))).await?.topics {
        let name = topic.name.as_ref().map_or("", |name| name.as_str());
        match topic.error_code {
            0 if topic.partitions.iter().all(|partition| partition.replica_nodes.len() > 1) => {}
            0 => warnings.push(format!("topic {name} has one replica, and Kafka acknowledges before it syncs to disk")),
            codes::UNKNOWN_TOPIC => bail!("topic {name} does not exist; create it"),
            code => bail!("topic {name}: {}", codes::describe_error(code)),
        }
    }
    let node = *cluster.brokers.keys().next().context("the cluster metadata lists no brokers")?;
    let build_resource = |resource_type, name: String| {
        let resource =
            DescribeConfigsResource::default().with_resource_type(resource_type).with_configuration_keys(None);
        resource.with_resource_name(StrBytes::from_string(name))
    };
    let mut resources = Vec::from_iter(topics.iter().map(|topic| build_resource(TOPIC_RESOURCE, topic.to_string())));
    resources.extend(topics.is_empty().then(|| build_resource(BROKER_RESOURCE, node.to_string())));
    let mut pooled = cluster.acquire(node).await?;
    let response = pooled.connection.call(&DescribeConfigsRequest::default().with_resources(resources), 4).await;
    for result in pooled.release(response)?.results {
        let resource_label = format!(
            "{} {}",
            if result.resource_type == TOPIC_RESOURCE { "topic" } else { "broker" },
            result.resource_name
        );
        if result.error_code != 0 {
            warnings.push(format!(
                "the settings of {resource_label} could not be read; this account needs DescribeConfigs"
            ));
        }
        warnings.extend(result.configs.iter().filter_map(|config| {
            let name = config.name.as_str();
            let value = config.value.as_deref()?;
            let effect = match (name, value) {
                ("min.insync.replicas" | "default.replication.factor", "1") => {
                    "an acknowledged message may have only one replica"
                }
                ("unclean.leader.election.enable", "true") => "a replica that lacks messages may become the leader",
                _ => return None,
            };
            Some(format!("{resource_label} has {name}={value}, so {effect}"))
        }));
    }
    Ok(warnings)
}
