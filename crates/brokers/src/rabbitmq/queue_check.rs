//! Checks the queues and exchanges of a subscription, without changing them.

use anyhow::{Context, Result, ensure};
use mqwarden_core::glob::Glob;
use serde_json::Value;

use super::{api::Api, subscription_context::SubscriptionContext};

pub async fn check_subscription(context: &SubscriptionContext) -> Result<Vec<String>> {
    let api = Api::from_settings(&context.settings)?;
    let vhost = context.vhost();
    context.connector.connect().await?.close_connection().await;
    for (exchange, _) in &context.bindings {
        let not_found_message = || format!("exchange {exchange} does not exist in vhost {vhost}; declare it");
        api.get_optional::<Value>(&["exchanges", vhost, exchange], "name").await?.with_context(not_found_message)?;
    }
    let listed_names = context.list_readable_queues().await?;
    let listed_names = Vec::from_iter(listed_names.iter().map(String::as_str));
    let mut warnings = context.selector.list_unmatched_warnings(&listed_names);
    for name in context.select_queues(listed_names) {
        warnings.extend(check_queue(context, &api, &name).await?);
    }
    Ok(warnings)
}

/// Fails if a binding routes the messages for `exchange` and `key` to one of the subscription's queues. A `key` of
/// `None` stands for any key.
pub async fn check_loop(context: &SubscriptionContext, exchange: &str, key: Option<&str>) -> Result<()> {
    if exchange.is_empty() {
        return Ok(());
    }
    let api = Api::from_settings(&context.settings)?;
    let vhost = context.vhost();
    let exchange_info = api.get_optional::<Value>(&["exchanges", vhost, exchange], "type").await?.unwrap_or_default();
    let matches_binding = |binding_key: &str| match (exchange_info["type"].as_str(), key) {
        (Some("fanout"), _) | (_, None) => true,
        (Some("topic"), Some(key)) => {
            Glob::new(&binding_key.replace(".#", "*").replace("#.", "*").replace('#', "*")).matches(key)
        }
        (_, Some(key)) => binding_key == key,
    };
    let is_loop = |binding: &Value| {
        binding["source"] == exchange && matches_binding(binding["routing_key"].as_str().unwrap_or_default())
    };
    let listed_names = context.list_readable_queues().await?;
    for name in context.select_queues(listed_names.iter().map(String::as_str)) {
        let path = ["queues", vhost, &name, "bindings"];
        let bindings = api.get_optional::<Vec<Value>>(&path, "source,routing_key").await?.unwrap_or_default();
        ensure!(
            !bindings.iter().any(is_loop),
            "the route would form a loop: queue {name} is bound to exchange {exchange}"
        );
    }
    Ok(())
}

async fn check_queue(context: &SubscriptionContext, api: &Api, name: &str) -> Result<Vec<String>> {
    let vhost = context.vhost();
    let Some(queue) = api.get_optional::<Value>(&["queues", vhost, name], "type,arguments,delivery_limit").await?
    else {
        // A queue that a pattern matched may have been deleted since it was listed.
        let is_optional = context.declares_queues || !context.selector.has_name(name);
        ensure!(is_optional, "queue {name} does not exist in vhost {vhost}; create it, or set declare = true");
        return Ok(Vec::new());
    };
    ensure!(queue["type"] != "stream", "queue {name} is a stream, which a route cannot read");
    let is_shared = queue["type"] == "quorum" && queue["arguments"]["x-single-active-consumer"] != true;
    let limit = queue["delivery_limit"].as_i64().filter(|limit| (0..1000).contains(limit));
    let shared_warning = is_shared.then(|| {
        format!(
            "queue {name} has no x-single-active-consumer, so two instances that start concurrently may both consume it"
        )
    });
    let limit_warning = limit.map(|limit| {
        format!("queue {name} drops a message after {limit} deliveries, and each restart counts as a delivery")
    });
    Ok(shared_warning.into_iter().chain(limit_warning).collect())
}
