//! Kafka groups whose offsets alone would suggest a wrong verdict.

use std::sync::atomic::{AtomicBool, Ordering};

use mqwarden_lab::kafka::{Kafka, Options};

use super::{fixture::connect_broker, send_transaction};
use crate::support::*;

#[test]
fn consumer_that_never_commits_is_unknown() {
    let mut broker = super::create_fixture(json!({}));
    broker.call("consume", json!({"never_commits": true}));
    let watch = broker.start_watch();
    watch.wait_for_report(json!({"verdict": "ok", "consumers": 1, "lag": 0}));
    broker.call("send", json!({"count": 5}));
    watch.assert_stable(
        json!({"verdict": "unknown", "consumers": 1, "lag": null, "evidence": "~has no commits~at most 5"}),
    );
}

#[test]
fn hang_inside_open_transaction_is_stall() {
    let mut broker = BrokerFixture::connect_shared("kafka");
    start_healthy_consumer(&mut broker, 1, json!({"settings": {"isolation.level": "read_uncommitted"}}));
    let producer = send_transaction(&mut broker, 2, None);
    let watch = broker.start_watch();
    watch.wait_for_report(json!({"verdict": "ok", "lag": 0, "partitions": [{"committed": 3}]}));
    broker.call("send", json!({"settings": producer["settings"], "body": "hang", "count": 20, "key": "k#"}));
    watch.wait_for_report(json!({"verdict": "stalled", "lag": 20, "evidence": "~stuck at 3~offset 3, key k0"}));
    broker.call("abort", producer);
    let group = watch.wait_for_report(json!({"partitions": [{"end": 24}]}));
    assert_matches_json(&group, json!({"verdict": "stalled"}));
}

mod current {
    use mqwarden_lab::{
        kafka,
        process::{self, Process},
    };

    use super::*;

    /// With ZooKeeper, the first scan after a restart can still be empty, as for a new cluster.
    #[test]
    #[ignore = "restarts a private broker twice"]
    fn scan_during_restart_lists_every_group_or_reports_error() {
        const GROUP_COUNT: usize = 200;
        let options =
            Options { settings: "offsets.topic.num.partitions=50".into(), ..get_lab().versions.kafka_options() };
        let mut kafka = Kafka::start(options).unwrap();
        let mut broker = connect_broker(&kafka);
        broker.call("create", json!({}));
        let commits = (0..GROUP_COUNT).map(|index| (format!("group-{index}"), json!({&broker.name: [0]})));
        let arguments = json!({"groups": Value::from_iter(commits)});
        mqwarden_lab::retry_until_ok("the commits", 60, || broker.client.try_call("commit", arguments.clone()))
            .unwrap();
        let count_groups = || {
            let output = broker.target.run_lag("*");
            (output.status != 69).then(|| output.parse_json()["groups"].as_array().unwrap().len())
        };
        wait_until(count_groups, |count| *count == Some(GROUP_COUNT));

        for _ in 0..2 {
            kafka.nodes[0] = None;
            let has_started = AtomicBool::new(false);
            std::thread::scope(|scope| {
                let scanner = scope.spawn(|| {
                    let mut deadline = None;
                    loop {
                        if let Some(count) = count_groups() {
                            return count;
                        }
                        if has_started.load(Ordering::Relaxed) {
                            let deadline = *deadline.get_or_insert_with(|| std::time::Instant::now() + WAIT_TIMEOUT);
                            assert!(std::time::Instant::now() < deadline, "every scan failed after the restart");
                        }
                        // A short poll interval, so that a scan runs while the broker is still loading its groups.
                        sleep(Duration::from_millis(20));
                    }
                });
                let result = kafka.start_node(0);
                has_started.store(true, Ordering::Relaxed);
                result.unwrap();
                assert_eq!(scanner.join().unwrap(), GROUP_COUNT, "the first scan without an error omitted groups");
            });
        }
    }

    #[test]
    #[ignore = "starts a Kafka Connect worker"]
    fn connect_worker_group_exists_and_has_members() {
        let name = make_unique_name("g");
        let directory = mqwarden_lab::create_temp_directory("connect").unwrap();
        let mut properties = format!(
            "bootstrap.servers=127.0.0.1:{}\ngroup.id={name}\nlisteners=http://127.0.0.1:{}\nplugin.discovery=service_load\n\
             offset.storage.partitions=1\nstatus.storage.partitions=1\n",
            get_lab().kafka,
            find_free_port()
        );
        for part in ["key", "value"] {
            properties += &format!("{part}.converter=org.apache.kafka.connect.json.JsonConverter\n");
        }
        for store in ["config", "offset", "status"] {
            properties += &format!("{store}.storage.topic={name}-{store}\n{store}.storage.replication.factor=1\n");
        }
        let properties_path = directory.path().join("worker.properties");
        std::fs::write(&properties_path, properties).unwrap();
        let mut java = process::build_java_command(
            &kafka::install_jars(&get_lab().versions.kafka).unwrap(),
            directory.path(),
            false,
        );
        java.arg("org.apache.kafka.connect.cli.ConnectDistributed").arg(properties_path);
        let _worker = Process::start(&mut java, &directory.path().join("log")).unwrap();

        let target = BrokerTarget::new("kafka", get_lab().kafka);
        target.wait_for_group(
            &name,
            json!({"verdict": "ok", "consumers": 1, "lag": null, "evidence": "~protocol type connect"}),
        );
        let instance = InstanceFixture::start_new(&format!(
            "{}[[rules]]\ngroups = \"{name}\"\nmin_consumers = 1",
            target.format_section("c")
        ));
        instance.wait_for_metric("mqwarden_group_verdict", &[&name, "ok"], 1.0);
        instance.wait_for_metric("mqwarden_group_consumers", &[&name], 1.0);
    }
}
