//! The contract of a broker adapter, tested identically on Kafka, RocketMQ and RabbitMQ.

use std::time::Instant;

use crate::support::*;

test_on_every_broker!(
    stall_after_idle_period_notifies_once_on_open_and_once_on_recovery,
    slow_consumer_is_not_stalled_and_reports_rates,
    one_stalled_partition_among_progressing_ones_stalls_the_group,
    backlog_without_consumers_is_offline_and_reports_age,
    stall_timer_persists_across_server_restart_and_rebalance,
    unresponsive_broker_fails_scan_within_timeout,
);

fn stall_after_idle_period_notifies_once_on_open_and_once_on_recovery(mut broker: BrokerFixture) {
    let mut mailbox = SmtpFixture::start();
    let chat = MockDingTalk::start();
    let name = broker.name.clone();
    start_healthy_consumer(&mut broker, 1, json!({}));
    let rule = "min_consumers = 1\nmax_lag = 10\nnotify = [\"ops\"]\nat_mobiles = [\"13800000000\"]\nemail = \"a@example.com, b@example.com\"";
    let sections = [
        broker.target.format_section("trade"),
        mailbox.format_section(),
        chat.format_section("ops"),
        format_isolation_rules(&name),
    ]
    .concat();
    let instance = InstanceFixture::start_new(&format!(
        "{ADMIN_CONFIG}public_url = \"https://ops.example.com/mq\"\n{sections}{rule}"
    ));
    instance.wait_for_metric("mqwarden_group_verdict", &[&name, "ok"], 1.0);
    instance.wait_for_observed_seconds("trade", STALL_AFTER_SECONDS * 1.5);
    assert_eq!(instance.get_metric("mqwarden_group_verdict", &[&name, "ok"]), Some(1.0));
    assert_eq!(chat.find_messages("").len(), 0);

    let sent_at = Instant::now();
    let message_ids = broker.call("send", json!({"body": "hang", "key": "order-1042"}));
    let mail = mailbox.wait_for_mails("a@example.com", 1).remove(0);
    assert!(sent_at.elapsed().as_secs_f64() >= STALL_AFTER_SECONDS, "the idle time was added to the stall timer");
    let stall_duration = mail.subject.strip_prefix("[Alert] stalled for ");
    assert!(
        stall_duration.is_some_and(|remainder| remainder.ends_with(&format!("s: trade / {name}"))),
        "{}",
        mail.subject
    );
    let console_url = format!("https://ops.example.com/mq/group?cluster=trade&name={name}");
    let expected_details = [
        "Consumers: 1 (minimum 1)",
        "Backlog: 1 (limit 10)",
        "Next: take a thread dump",
        "owner 127.0.0.1",
        &console_url,
    ];
    assert_contains_all(&mail.body, &expected_details);
    assert_contains_all(
        &chat.wait_for_messages(&name, 1)[0],
        &[&expected_details[..], &[&mail.subject, "@13800000000"]].concat(),
    );
    assert_eq!(chat.lock_state().messages[0]["at"]["atMobiles"], json!(["13800000000"]));
    match broker.target.kind {
        "kafka" => {
            assert_contains_all(&mail.body, &[&format!("{name}[0] stuck at 1 for "), "offset 1, key order-1042"])
        }
        "rocketmq" => assert_contains_all(
            &mail.body,
            &[&format!("offset 1, key order-1042, id {}", message_ids[0].as_str().unwrap())],
        ),
        _ => assert_contains_all(&mail.body, &["with no ack"]),
    }
    assert!(!mail.body.contains("hang"), "the notification contains the message body: {}", mail.body);

    broker.call("release", json!({}));
    assert_eq!(
        mailbox.wait_for_mails("a@example.com", 2)[1].subject,
        format!("[Resolved] back to normal: trade / {name}")
    );
    chat.wait_for_messages("[Resolved]", 1);
    instance.wait_for_scans("trade", 3);
    for queue in ["ops", "@email"] {
        instance.wait_for_metric("mqwarden_notices_pending", &[queue], 0.0);
    }
    assert_eq!(
        [
            mailbox.list_mails("a@example.com").len(),
            mailbox.list_mails("b@example.com").len(),
            chat.find_messages("").len()
        ],
        [2; 3]
    );
    assert_eq!(chat.lock_state().error_codes, [0; 0]);
}

fn slow_consumer_is_not_stalled_and_reports_rates(mut broker: BrokerFixture) {
    start_healthy_consumer(&mut broker, 1, json!({"delay_ms": 1000, "threads": 1}));
    // Under load, RocketMQ's stock client has committed nothing for over `STALL_AFTER_SECONDS`, which is a real stall.
    let watch = WatchFixture::start_with_stall_after(&broker.target, &broker.name, STALL_AFTER_SECONDS * 3.0);
    watch.wait_for_report(json!({"lag": 0}));
    broker.call("send", json!({"count": 200}));
    // A stock client that reconnects under load is briefly absent from its group, so other verdicts are not failures.
    for report in watch.collect_reports() {
        assert!(!["stalled", "lagging", "blocked"].contains(&report["verdict"].as_str().unwrap()), "{report}");
    }
    let report = watch.wait_for_report(json!({"verdict": "ok"}));
    assert!((0.1..1.3).contains(&report["consume_rate"].as_f64().unwrap()), "{report}");
    assert!(report["produce_rate"].as_f64().unwrap() > 1.3, "{report}");
    assert!(report["lag"].as_u64() > Some(100), "{report}");
    // A new `lag --watch` has not observed the burst, so its produce rate is 0 and it can estimate a catch-up time.
    let watch = broker.start_watch();
    let report = wait_until(
        || watch.wait_for_report(json!({"produce_rate": 0.0})),
        |report| report["catch_up_seconds"].is_u64(),
    );
    let expected_seconds = report["lag"].as_f64().unwrap() / report["consume_rate"].as_f64().unwrap();
    assert!((0.9..1.1).contains(&(report["catch_up_seconds"].as_f64().unwrap() / expected_seconds)), "{report}");
}

fn one_stalled_partition_among_progressing_ones_stalls_the_group(mut broker: BrokerFixture) {
    start_healthy_consumer(&mut broker, 2, json!({}));
    broker.call("send", json!({"partition": 1, "body": "hang"}));
    // RabbitMQ has no partitions. Its equivalent is one consumer's prefetched messages, while a second consumer acks.
    let evidence = match broker.target.kind {
        "kafka" => "~[1] stuck at 1",
        "rocketmq" => "~[broker-a:1] stuck at 1",
        _ => {
            broker.wait_for_group(json!({"lag": 1}));
            broker.call("consume", json!({"id": "sibling"}));
            &format!("~one consumer of~1 unacknowledged~({})", broker.name)
        }
    };
    let watch = broker.start_watch();
    let send_and_scan = || {
        broker.call("send", json!({"partition": 0}));
        watch.wait_for_report(json!({}))
    };
    let report = wait_until(send_and_scan, |report| report["verdict"] == "stalled");
    assert_matches_json(&report, json!({"evidence": evidence}));
    assert!(report["consume_rate"].as_f64() > Some(0.0), "{report}");
}

fn backlog_without_consumers_is_offline_and_reports_age(mut broker: BrokerFixture) {
    start_healthy_consumer(&mut broker, 1, json!({}));
    broker.call("close", json!({}));
    broker.wait_for_group(json!({"verdict": "ok", "consumers": 0, "age_seconds": 0}));
    let sent_at = Instant::now();
    broker.call("send", json!({"age_ms": 0}));
    // The oldest message must be measurably older than the others.
    let get_age =
        || find_group(&broker.target.run_lag(&broker.name).parse_json(), &broker.name)["age_seconds"].as_u64();
    wait_until(get_age, |age_seconds| *age_seconds >= Some(3));
    broker.call("send", json!({"count": 6, "age_ms": 0}));
    let group = broker.wait_for_group(
        json!({"verdict": "offline", "consumers": 0, "lag": 7, "evidence": "~no consumer is connected; 7 waiting"}),
    );
    assert!((3..=sent_at.elapsed().as_secs() + 1).contains(&group["age_seconds"].as_u64().unwrap()), "{group}");
    broker.start_watch().wait_for_report(json!({"verdict": "offline", "evidence": "~stuck"}));
}

fn stall_timer_persists_across_server_restart_and_rebalance(mut broker: BrokerFixture) {
    start_healthy_consumer(&mut broker, 2, json!({}));
    let name = broker.name.clone();
    let mut instance = InstanceFixture::start_new(&format!(
        "{}[[rules]]\ngroups = \"{name}\"\nstall_after = \"12s\"",
        broker.target.format_section("c")
    ));
    broker.call("send", json!({"body": "hang"}));
    let get_stall_seconds = |instance: &InstanceFixture| instance.get_metric("mqwarden_group_stall_seconds", &[&name]);
    let before = wait_until(|| get_stall_seconds(&instance), |seconds| *seconds >= Some(4.0)).unwrap();
    instance.kill();
    // The downtime is the input: it must not be added to the stall timer.
    sleep(Duration::from_secs(6));
    instance.start();
    let after = wait_until(|| get_stall_seconds(&instance), Option::is_some).unwrap();
    assert!(
        (before - 2.0..before + 5.0).contains(&after),
        "stall timer was {before} s before the restart and is {after} s after it"
    );

    broker.call("consume", json!({"id": "second"}));
    let read_metrics = || {
        assert!(
            get_stall_seconds(&instance).is_none_or(|seconds| seconds >= after),
            "the stall timer fell below {after} s"
        );
        (
            instance.get_metric("mqwarden_group_verdict", &[&name, "stalled"]),
            instance.get_metric("mqwarden_group_consumers", &[&name]),
        )
    };
    wait_until(read_metrics, |state| *state == (Some(1.0), Some(2.0)));
}

fn unresponsive_broker_fails_scan_within_timeout(broker: BrokerFixture) {
    let proxy = FaultProxy::start(broker.target.address.rsplit(':').next().unwrap().parse().unwrap()).unwrap();
    proxy.set_blackhole(true);
    let output = BrokerTarget::new(broker.target.kind, proxy.port)
        .with_flags(&["--timeout", "1s"])
        .run_lag("*")
        .assert_failure(69, &["timed out after 1s"]);
    assert_matches_json(&output.parse_json(), json!({"clusters": [{"error": "~timed out after"}], "groups": []}));
    BrokerTarget::new(broker.target.kind, find_free_port()).run_lag("*").assert_failure(69, &["127.0.0.1", "refused"]);
}

/// Asserts that an outage of the private `cluster`, from `stop_cluster` to `start_cluster`, opens exactly one incident.
pub fn assert_outage_opens_one_incident<B>(
    mut broker: BrokerFixture,
    mut cluster: B,
    stop_cluster: fn(&mut B),
    start_cluster: fn(&mut B),
) {
    let chat = MockDingTalk::start();
    for _ in 0..3 {
        broker.generate_name();
        start_healthy_consumer(&mut broker, 1, json!({}));
    }
    let rule = "[[rules]]\ngroups = \"*\"\nstall_after = \"4s\"\nmax_lag = 5";
    let instance = InstanceFixture::start_new(&format!(
        "notify = [\"ops\"]\n{}{}{rule}",
        broker.target.format_section("trade"),
        chat.format_section("ops")
    ));
    instance.wait_for_metric("mqwarden_group_lag", &[&broker.name], 0.0);
    stop_cluster(&mut cluster);
    assert_contains_all(
        &chat.wait_for_messages("", 1)[0],
        &["[Alert] cluster cannot be read", ": trade\nError: ", "lag --cluster trade"],
    );
    instance.wait_for_metric("mqwarden_group_verdict", &[&broker.name, "unknown"], 1.0);
    assert_eq!(instance.get_metric("mqwarden_group_lag", &[&broker.name]), None);
    assert_eq!(instance.get_metric("mqwarden_cluster_up", &[]), Some(0.0));
    assert_eq!(instance.http_get("/-/healthy").0, 200);
    assert_eq!(instance.http_get("/-/ready").0, 200);
    // Longer than `stall_after`.
    instance.wait_for_observed_seconds("trade", 6.0);
    assert_eq!(chat.find_messages("").len(), 1);
    start_cluster(&mut cluster);
    chat.wait_for_messages("[Resolved] cluster can be read again: trade", 1);
    instance.wait_for_metric("mqwarden_group_verdict", &[&broker.name, "ok"], 1.0);
    assert_eq!(chat.find_messages("cluster can").len(), 2);
}

/// Asserts that `serve`, `lag` and `check`, on existing and missing groups, leave the result of `read_state` unchanged.
pub fn assert_scans_are_read_only(broker: &mut BrokerFixture, mut read_state: impl FnMut(&mut BrokerFixture) -> Value) {
    let before = read_state(broker);
    let instance = InstanceFixture::start_new(&format!(
        "{}[[rules]]\ngroups = \"no-such-group\"",
        broker.target.format_section("c")
    ));
    for group_pattern in ["*", &broker.name, "no-such-group"] {
        broker.target.run_lag(group_pattern).assert_success();
    }
    instance.run_cli(&["check", "--connect"]).assert_success();
    instance.wait_for_metric("mqwarden_group_verdict", &["no-such-group", "unknown"], 1.0);
    instance.wait_for_scans("c", 3);
    assert_eq!(read_state(broker), before);
}
