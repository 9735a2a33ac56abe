//! Finds RabbitMQ settings under which a confirmed message can be lost.

use anyhow::{Context, Result};
use serde_json::Value;

use super::api::Api;
use crate::Settings;

const MAX_LISTED_QUEUES: usize = 5;

struct DurabilityCheck {
    is_affected: fn(&Value) -> bool,
    warning: &'static str,
}

const CHECKS: [DurabilityCheck; 4] = [
    DurabilityCheck {
        is_affected: |queue| queue["durable"] == false || queue["auto_delete"] == true,
        warning: "the queue is not durable, or is deleted with its last consumer",
    },
    DurabilityCheck {
        is_affected: |queue| queue["type"] == "classic",
        warning: "a classic queue confirms before it syncs to disk, and has one copy; use a quorum queue",
    },
    DurabilityCheck {
        is_affected: |queue| {
            get_setting(queue, "max-length").or(get_setting(queue, "max-length-bytes")).is_some()
                && get_setting(queue, "dead-letter-exchange").is_none()
                && get_setting(queue, "overflow").is_none_or(|overflow| overflow == "drop-head")
        },
        warning: "a full queue drops the oldest messages; set overflow to reject-publish",
    },
    DurabilityCheck {
        is_affected: |queue| {
            get_setting(queue, "message-ttl").is_some() && get_setting(queue, "dead-letter-exchange").is_none()
        },
        warning: "messages expire, with no dead-letter exchange",
    },
];

/// Returns the argument `x-NAME` of `queue`, or else its policy key `NAME`.
fn get_setting<'a>(queue: &'a Value, name: &str) -> Option<&'a Value> {
    let values = [&queue["arguments"][format!("x-{name}")], &queue["effective_policy_definition"][name]];
    values.into_iter().find(|value| !value.is_null())
}
/// Checks the queues that are bound to `exchanges`, or all queues in `vhost` if no exchange is named.
pub async fn check_durability(settings: &Settings, vhost: &str, exchanges: &[&str]) -> Result<Vec<String>> {
    let api = Api::from_settings(settings)?;
    let mut bindings = Vec::new();
    for exchange in exchanges.iter().filter(|name| !name.is_empty()) {
        let not_found_message = || format!("exchange {exchange} does not exist in vhost {vhost}; declare it");
        api.get_optional::<Value>(&["exchanges", vhost, exchange], "name").await?.with_context(not_found_message)?;
        bindings
            .extend(api.get::<Vec<Value>>(&["exchanges", vhost, exchange, "bindings", "source"], "destination").await?);
    }
    let columns = "name,type,durable,auto_delete,arguments,effective_policy_definition";
    let mut queues = api.get::<Vec<Value>>(&["queues", vhost], columns).await?;
    if exchanges.iter().any(|name| !name.is_empty()) {
        queues.retain(|queue| bindings.iter().any(|binding| binding["destination"] == queue["name"]));
    }
    let warnings = CHECKS.iter().filter_map(|check| {
        let affected = Vec::from_iter(queues.iter().filter(|queue| (check.is_affected)(queue)));
        let names = Vec::from_iter(affected.iter().take(MAX_LISTED_QUEUES).filter_map(|queue| queue["name"].as_str()))
            .join(", ");
        let suffix = if affected.len() > MAX_LISTED_QUEUES {
            format!(" and {} more", affected.len() - MAX_LISTED_QUEUES)
        } else {
            String::new()
        };
        (!affected.is_empty()).then(|| format!("queue {names}{suffix}: {}", check.warning))
    });
    Ok(warnings.collect())
}
