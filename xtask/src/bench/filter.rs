//! `cargo xtask bench filter`

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use mqwarden_lab::{process, rocketmq::EVALUATOR};
use serde_json::{Value, json};

use super::measure::{self, median};

const MESSAGE_COUNT: usize = 1000;
const ORIGINS: [&str; 3] = ["mainland", "island", "海外"];

fn format_nanoseconds(nanoseconds: f64) -> String {
    format!("{nanoseconds:.0} ns")
}

/// Returns the median nanoseconds per message, and the match results.
fn time_rounds(workload: &Value, mut run: impl FnMut() -> Result<String>) -> Result<(f64, String)> {
    let mut times = Vec::new();
    let mut results = String::new();
    for _ in 0..5 {
        let output = run()?;
        let (round_results, time) =
            output.trim().rsplit_once(' ').context("the driver's response has no elapsed time")?;
        times.push(
            time.parse::<f64>()?
                / MESSAGE_COUNT as f64
                / workload["rounds"].as_f64().context("the workload has no rounds")?,
        );
        round_results.clone_into(&mut results);
    }
    ensure!(
        results.contains('T') && results.contains('F'),
        "{} has the same result for every message",
        workload["expression"]
    );
    Ok((median(times), results))
}

pub fn run(binary: &Path) -> Result<()> {
    let probe = crate::build_probe("time_filter")?;
    let directory = mqwarden_lab::create_temp_directory("filter")?;
    let run_probe = |workload: &Value| {
        fs::write(directory.path().join("work"), workload.to_string())?;
        time_rounds(workload, || process::run(Command::new(&probe).arg("work").current_dir(&directory)))
    };
    let mut java = EVALUATOR.start(&[], &[])?;
    measure::print_heading("Filters, for one message");
    let packed = Vec::from_iter((0..MESSAGE_COUNT).map(|index| {
        format!(
            "KEYS\x01order-{index}\x02UNIQ_KEY\x017F0000010A2C18B4AAC2{index:012X}\x02WAIT\x01true\x02TAGS\x01Tag{}\x02\
             shop\x01s{}\x02origin\x01{}\x02level\x01{}\x02price\x01{}\x02",
            index % 4,
            index % 17,
            ORIGINS[index % 3],
            index % 5,
            index * 7 % 200
        )
    }));
    for expression in ["origin = 'mainland'", "origin <> 'island' AND price > 100 AND level BETWEEN 1 AND 3"] {
        let workload = json!({"expression": expression, "messages": packed, "rounds": 3000});
        let peer_result = time_rounds(&workload, || {
            Ok(java.try_call("time", workload.clone())?[0]
                .as_str()
                .context("the Java evaluator returned no result")?
                .into())
        })?;
        let own_result = run_probe(&workload)?;
        ensure!(own_result.1 == peer_result.1, "the results of {expression} differ from the peer's");
        measure::print_comparison(
            &format!("`{expression}`"),
            format_nanoseconds,
            own_result.0,
            ("RocketMQ 5.5.1", peer_result.0),
            Some(4.0),
        );
    }
    let bodies = Vec::from_iter((0..MESSAGE_COUNT).map(|index| {
        let build_item = |line| json!({"sku": format!("SKU-{index}-{line}"), "name": "桂味荔枝 5 kg", "price": (index + line) % 20, "quantity": line, "tags": ["fresh", "cold"]});
        let buyer = json!({"id": index, "name": "Buyer", "address": "1 Example Road, Example City", "vip": index % 2 == 0});
        json!({"buyer": buyer, "id": index, "items": Vec::from_iter((0..10).map(build_item)), "total": index % 20}).to_string()
    }));
    for (field, pointer) in [("items[0].price", "/items/0/price"), ("total", "/total")] {
        let mut workload = json!({"expression": format!("body.{field} > 10"), "messages": bodies, "rounds": 50});
        let own_result = run_probe(&workload)?;
        workload["whole"] = json!([pointer, 10]);
        let peer_result = run_probe(&workload)?;
        ensure!(own_result.1 == peer_result.1, "the results for {field} differ from serde_json's");
        let label = format!("`body.{field} > 10` in {} bytes", bodies[0].len());
        measure::print_comparison(&label, format_nanoseconds, own_result.0, ("serde_json", peer_result.0), Some(3.0));
    }

    const LINE_COUNT: usize = 600_000;
    let format_line = |index: usize| {
        format!(
            "{}\n",
            json!({"key": format!("k{index}"), "properties": {"origin": ORIGINS[index % 3]}, "body": "lychee"})
        )
    };
    fs::write(directory.path().join("lines"), String::from_iter((0..LINE_COUNT).map(format_line)))?;
    fs::write(directory.path().join("a.js"), "function match(m) { return m.properties.origin === 'mainland' }")?;
    let expected = String::from_iter((0..LINE_COUNT).step_by(3).map(format_line));
    for (arguments, max_value) in [(&["origin = 'mainland'"][..], None), (&["--script", "a.js"], Some(5000.0))] {
        let (seconds, output) = measure::time_runs(3, || {
            let mut command = Command::new("taskset");
            command.args(["-c", "0"]).arg(binary).args(["filter", "test"]).args(arguments).current_dir(&directory);
            Ok(command.stdin(fs::File::open(directory.path().join("lines"))?).output()?.stdout)
        })?;
        ensure!(output == expected.as_bytes(), "filter test {arguments:?} printed unexpected lines");
        measure::print_limit(
            &format!("`filter test {}` on one core", arguments.join(" ")),
            format_nanoseconds,
            seconds * 1e9 / LINE_COUNT as f64,
            max_value,
        );
    }
    Ok(())
}
