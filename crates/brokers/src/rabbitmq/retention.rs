//! Derives a queue's retention from the arguments and the effective policy that each scan reads.

use std::time::Duration;

use mqwarden_core::expiry::{Capacity, QueueState, Retention};

use super::api::{Queue, QueueSettings};

/// Returns `None` if `queue` is empty, or discards no ready message.
pub fn build_retention(queue: &Queue) -> Option<Retention> {
    queue.get_depth().filter(|depth| *depth > 0)?;
    let ready_count = queue.messages_ready?;
    // The lower of an argument and a policy applies to each of these limits.
    let get_limit = |field: fn(&QueueSettings) -> Option<u64>| {
        queue.arguments.iter().chain(&queue.effective_policy_definition).filter_map(field).min()
    };
    let max_age = get_limit(|settings| settings.ttl).map(Duration::from_millis);
    // The other modes refuse new messages, and retain the old ones. A quorum queue does not support
    // `reject-publish-dlx`, and drops the head instead.
    let drops_head = match queue.get_setting(|settings| settings.overflow.as_deref()) {
        Some("reject-publish") => false,
        Some("reject-publish-dlx") => queue.kind.as_deref() == Some("quorum"),
        _ => true,
    };
    let max_length = get_limit(|settings| settings.max_length).filter(|_| drops_head);
    let max_bytes = get_limit(|settings| settings.max_length_bytes).filter(|_| drops_head);
    let capacity = match (max_bytes, queue.message_bytes_ready) {
        (Some(_), None) => Capacity::Unreadable("the broker does not report the size of the queue's messages".into()),
        (Some(max_bytes), Some(ready_bytes @ 1..)) => {
            let message_count = (max_bytes as f64 * ready_count as f64 / ready_bytes as f64) as u64;
            Capacity::Messages(message_count.min(max_length.unwrap_or(u64::MAX)))
        }
        _ => max_length.map_or(Capacity::Unlimited, Capacity::Messages),
    };
    let state = QueueState { ready_count, published_count: queue.message_stats.and_then(|stats| stats.publish) };
    (max_age.is_some() || capacity != Capacity::Unlimited).then_some(Retention {
        max_age,
        capacity,
        queue: Some(state),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read_limits(arguments: Value, policy: Value) -> Option<(Option<Duration>, Capacity)> {
        let queue = json!({
            "messages_ready": 10, "messages_unacknowledged": 2, "message_bytes_ready": 1000,
            "arguments": arguments, "effective_policy_definition": policy,
        });
        let retention = build_retention(&serde_json::from_value(queue).unwrap())?;
        Some((retention.max_age, retention.capacity))
    }

    #[test]
    fn lowest_limit_applies_unless_the_queue_rejects_publishes() {
        assert_eq!(read_limits(json!({}), json!([])), None);
        assert_eq!(
            read_limits(json!({"x-message-ttl": 9000, "x-max-length": 70}), json!({"message-ttl": 2000})),
            Some((Some(Duration::from_secs(2)), Capacity::Messages(70)))
        );
        assert_eq!(
            read_limits(json!({"x-max-length": 70}), json!({"max-length-bytes": 5000})),
            Some((None, Capacity::Messages(50)))
        );
        assert_eq!(read_limits(json!({"x-max-length": 70}), json!({"overflow": "reject-publish"})), None);
    }
}
