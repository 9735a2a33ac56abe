//! Times an expression on the messages of a file, for `cargo xtask bench filter`. Like the Java peer, it prints the
//! results, the match count over all rounds, and the nanoseconds. With `whole`, it times serde_json instead.

use std::{hint::black_box, time::Instant};

use anyhow::{Context, anyhow};
use mqwarden_core::fields::{MessageFields, Property};
use mqwarden_filter::Expression;
use serde_json::Value;

/// The same bytes serve as packed properties or as a body.
struct RawMessage<'a>(&'a [u8]);

impl MessageFields for RawMessage<'_> {
    fn get_property(&self, name: &Property) -> Option<&[u8]> {
        name.find_value(self.0)
    }

    fn tag(&self) -> Option<&[u8]> {
        None
    }

    fn key(&self) -> Option<&[u8]> {
        None
    }

    fn body(&self) -> &[u8] {
        self.0
    }
}

#[derive(serde::Deserialize)]
struct Workload {
    expression: String,
    messages: Vec<String>,
    rounds: usize,
    /// A JSON pointer, and the number that the value there must exceed.
    #[serde(rename = "whole")]
    json_comparison: Option<(String, f64)>,
}

fn main() -> anyhow::Result<()> {
    let workload: Workload =
        serde_json::from_slice(&std::fs::read(std::env::args().nth(1).context("usage: time_filter FILE")?)?)?;
    let expression: Expression = workload.expression.parse().map_err(|error| anyhow!("{error}"))?;
    let matches = |message: &String| match &workload.json_comparison {
        None => expression.matches(&RawMessage(black_box(message.as_bytes()))),
        Some((pointer, threshold)) => serde_json::from_slice::<Value>(black_box(message.as_bytes()))
            .is_ok_and(|body| body.pointer(pointer).and_then(Value::as_f64) > Some(*threshold)),
    };
    let verdicts = String::from_iter(workload.messages.iter().map(|message| if matches(message) { 'T' } else { 'F' }));
    let start = Instant::now();
    let matched: usize =
        (0..workload.rounds).map(|_| workload.messages.iter().filter(|message| matches(message)).count()).sum();
    println!("{verdicts} {matched} {}", start.elapsed().as_nanos());
    Ok(())
}
