//! Bounds message loops that config validation cannot detect: through a consumer, an exchange binding, a second address
//! of a cluster, or another instance.
//!
//! A message that a route publishes to a broker carries a header that counts its passes through each route.

use mqwarden_core::message::{Header, Message};
use mqwarden_store::retry_queue::LOOP_ERROR_PREFIX;

use mqwarden_config::{Route, Target};

/// The value is a list of `SOURCE_ID=PASS_COUNT`, separated by commas.
const PASSES_HEADER: &str = "mqwarden-passes";
/// The maximum number of times that one route publishes one message.
const MAX_PASSES: u32 = 3;
/// The number of different routes that one message may pass through, which bounds the header's size.
const MAX_ROUTES: usize = 32;

/// Counts a pass of `message` through `route`, and makes it a dead letter if it exceeds a limit.
pub fn record_pass(route: &Route, message: &mut Message) {
    if matches!(route.target, Target::Topic { .. }) {
        increment_pass_count(&route.source_id, message);
    }
}

fn increment_pass_count(source_id: &str, message: &mut Message) {
    // The last header counts if a client has repeated it.
    let previous_header = message.headers.extract_if(.., |header| header.name == PASSES_HEADER).last();
    let Some(previous_header) = previous_header else {
        return message.headers.push(Header::new(PASSES_HEADER, format!("{source_id}=1")));
    };
    let previous_value = previous_header.value.to_string_lossy();
    let mut pass_counts = parse_pass_counts(&previous_value);
    let error = match pass_counts.iter().position(|(id, _)| *id == source_id) {
        Some(index) => {
            let previous_count = pass_counts[index].1;
            pass_counts[index].1 = previous_count.saturating_add(1);
            (previous_count >= MAX_PASSES).then(|| {
                format!(
                    "{LOOP_ERROR_PREFIX}: it has passed through this route {previous_count} times; fix what sends \
                     it back to the route's source, then retry it"
                )
            })
        }
        None if pass_counts.len() >= MAX_ROUTES => {
            Some(format!("{LOOP_ERROR_PREFIX}, or has passed through the maximum of {MAX_ROUTES} routes"))
        }
        None => {
            pass_counts.push((source_id, 1));
            None
        }
    };
    let value = Vec::from_iter(pass_counts.iter().map(|(id, count)| format!("{id}={count}"))).join(",");
    message.headers.push(Header::new(PASSES_HEADER, value));
    if error.is_some() {
        // Only a redrive clears `decode_error`, and the count is kept, so each redrive allows one more pass.
        message.decode_error = error;
    }
}

/// Ignores malformed entries, and those after the first `MAX_ROUTES`.
fn parse_pass_counts(value: &str) -> Vec<(&str, u32)> {
    let entries = value.split(',').filter_map(|entry| entry.split_once('='));
    entries.filter_map(|(id, count)| Some((id, count.parse().ok()?))).take(MAX_ROUTES).collect()
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// Passes `message` through `source_ids` in turn, and returns how many of them published it.
    fn count_publications(mut message: Message, source_ids: impl Iterator<Item = String>) -> usize {
        let is_published = |source_id: &String| {
            increment_pass_count(source_id, &mut message);
            message.decode_error.is_none()
        };
        source_ids.take(1000).take_while(is_published).count()
    }

    #[test]
    fn cycle_is_limited_to_three_passes_and_chain_to_32_routes() {
        for route_count in [1, 2, 5] {
            let cycle = (0..route_count).cycle().map(|index| format!("route{index}"));
            assert_eq!(count_publications(Message::default(), cycle), 3 * route_count);
        }
        assert_eq!(count_publications(Message::default(), (0..).map(|index| format!("route{index}"))), 32);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn loop_is_bounded_for_arbitrary_header_values(value in "([ab]?=?-?[0-9]{0,11},?){0,40}") {
            let message = Message { headers: vec![Header::new(PASSES_HEADER, value)], ..Message::default() };
            prop_assert!(count_publications(message, std::iter::repeat("a".to_owned())) <= 3);
        }
    }
}
