//! RabbitMQ, against its management API with all columns and with only the columns that mqwarden reads.

use anyhow::{Context, Result};
use mqwarden_lab::{
    FaultProxy, Versions,
    rabbitmq::{self, Options, RabbitMq},
    retry_until_ok,
};
use serde_json::{Value, json};

use super::{ClusterFixture, Lags, ScanBenchmark, verify_lags};
use crate::bench::measure::{self, format_megabytes, format_milliseconds, print_comparison};

const COLUMNS: &str = "name,vhost,type,state,consumers,messages_ready,messages_unacknowledged,auto_delete,exclusive,\
    head_message_timestamp,online,members,arguments,effective_policy_definition,delivery_limit,message_stats.ack,message_stats.publish,\
    message_stats.redeliver,message_stats.deliver_no_ack,message_stats.get_no_ack";

pub(super) fn run(benchmark: &ScanBenchmark) -> Result<()> {
    let size = benchmark.size;
    let count = benchmark.size.get_group_count(5000);
    let cluster = RabbitMq::start(Options {
        settings: "vm_memory_high_watermark.relative = 0.7".into(),
        ..Versions::current().rabbitmq_options()
    })?;
    let node = &cluster.nodes[0];
    let names = Vec::from_iter((0..count).map(|n| format!("queue-{n}")));
    let mut client = rabbitmq::start_client(node.amqp)?;
    client.try_call("create", json!({"topic": names}))?;
    client.try_call("send", json!({"topic": Vec::from_iter(names.iter().step_by(10)), "count": 5, "age_ms": 0}))?;
    let expected =
        &Lags::from_iter(names.into_iter().enumerate().map(|(n, name)| (name, if n % 10 == 0 { 5 } else { 0 })));

    let address = |port| format!("http://guest:guest@127.0.0.1:{port}");
    let list = |query: &str| measure::get_text(&format!("{}/api/queues{query}", address(node.management)), &[]);
    let check = |text: &str| {
        let queues: Vec<Value> = serde_json::from_str(text)?;
        verify_lags(
            "the API",
            expected,
            queues.iter().filter_map(|queue| Some((queue["name"].as_str()?, queue["messages_ready"].as_f64()?))),
        )
    };
    retry_until_ok("statistics", 600, || check(&list("?columns=name,messages_ready")?))?;
    let subject = ClusterFixture {
        kind: "rabbitmq",
        address: address(node.management),
        expected,
        broker: node.process.as_ref().context("the broker process is not running")?,
    };
    measure::print_heading(&format!("RabbitMQ: {count} queues"));
    benchmark.time_cold_lag(&subject, &subject.address)?;
    let text = list("")?;
    check(&text)?;
    // Interleaved, since the broker's response time varies by 50% from one minute to the next.
    let mut times = [const { Vec::new() }; 3];
    for _ in 0..if count > 5000 { 3 } else { 21 } {
        times[0]
            .push(measure::time_runs(1, || benchmark.run_lag(&subject, &subject.address, &["--output", "json"]))?.0);
        times[1].push(measure::time_runs(1, || list(""))?.0);
        times[2].push(measure::time_runs(1, || list(&format!("?columns={COLUMNS}")))?.0);
    }
    let [cold, plain, narrow] = times.map(measure::median);
    print_comparison("Cold `lag`", format_milliseconds, cold, ("plain `GET /api/queues`", plain), size.get_target(2.0));
    print_comparison(
        "Cold `lag`",
        format_milliseconds,
        cold,
        ("one request for our columns", narrow),
        size.get_target(0.91),
    );
    let proxy = FaultProxy::start(node.management)?;
    benchmark.run_lag(&subject, &address(proxy.port), &[])?;
    print_comparison(
        "Bytes received",
        format_megabytes,
        proxy.take_received_bytes() as f64 / 1e6,
        ("plain `GET /api/queues`", text.len() as f64 / 1e6),
        size.get_target(5.0),
    );
    benchmark.measure_steady_scans(&subject, cold)?;
    benchmark.measure_added_delay(&subject, &address(proxy.port), &[&proxy])
}
