//! The released metric names, types and labels. Each line of `metrics.txt` is `NAME TYPE LABEL...`.

use std::collections::{BTreeMap, BTreeSet};

use regex::Regex;

use super::{read_fixture, stores::StoreFixture};
use crate::support::*;

/// Returns the type and the label names of each metric that has a sample in `exposition`.
fn parse_metrics(exposition: &str) -> BTreeMap<&str, (&str, BTreeSet<&str>)> {
    let label_pattern = Regex::new(r#"(\w+)="(?:[^"\\]|\\.)*""#).unwrap();
    let mut metrics = BTreeMap::new();
    let mut metric_type = "";
    for line in exposition.lines() {
        if let Some(declaration) = line.strip_prefix("# TYPE ") {
            metric_type = declaration.rsplit(' ').next().unwrap();
        } else if !line.starts_with('#') {
            let name = line.split(['{', ' ']).next().unwrap();
            let label_names = label_pattern.captures_iter(line).map(|label| label.get(1).unwrap().as_str());
            metrics.insert(name, (metric_type, BTreeSet::from_iter(label_names)));
        }
    }
    metrics
}

/// Returns the lines of `released` whose metric `exposition` lacks, or has with another type or without a label.
fn find_incompatible_metrics<'a>(released: &'a str, exposition: &str) -> Vec<&'a str> {
    let metrics = parse_metrics(exposition);
    let is_compatible = |line: &str| {
        let argv = Vec::from_iter(line.split(' '));
        metrics.get(argv[0]).is_some_and(|(metric_type, label_names)| {
            // A running total that was declared a gauge has the same samples as a counter.
            let is_same_type = *metric_type == argv[1] || (argv[1] == "gauge" && *metric_type == "counter");
            is_same_type && argv[2..].iter().all(|label_name| label_names.contains(label_name))
        })
    };
    released.lines().filter(|line| !is_compatible(line)).collect()
}

/// Another instance holds the leases of the Kafka and RocketMQ clusters, so their stored reports are served.
#[test]
fn released_metrics_are_exposed() {
    let fixture = StoreFixture::start(Some(get_lab().postgres));
    let released = read_fixture("metrics.txt");
    wait_until(|| find_incompatible_metrics(&released, &fixture.instance.http_get("/metrics").1), Vec::is_empty);
}

#[test]
fn changed_names_types_and_labels_are_detected() {
    let exposition = "# TYPE lag gauge\nlag{cluster=\"a\",group=\"topic=\\\"b\\\"\"} 1\n";
    let released = "lag gauge group\nlag counter group\nlag gauge topic\nage gauge group";
    assert_eq!(
        find_incompatible_metrics(released, exposition),
        ["lag counter group", "lag gauge topic", "age gauge group"]
    );
}
