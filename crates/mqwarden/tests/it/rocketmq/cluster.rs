//! Tests on private RocketMQ clusters: failures, security, and assertions on the whole broker state.

use mqwarden_lab::{
    Certificates,
    rocketmq::{self, Options, RocketMq},
};

use crate::{contract, support::*};

pub fn start_cluster(options: Options, credentials: &[&str], client_options: &[String]) -> (RocketMq, BrokerFixture) {
    let cluster = RocketMq::start(options).unwrap();
    let broker = BrokerFixture::new(
        rocketmq::start_client(cluster.port, credentials, client_options).unwrap(),
        BrokerTarget::new("rocketmq", cluster.port),
    );
    (cluster, broker)
}

pub const ADMINISTRATOR: [&str; 2] = ["administrator", "admin-secret"];

/// Enables ACL 1.0 on 4.9, with `accounts` appended to `plain_acl.yml`, and ACL 2.0 on 5.x.
pub fn enable_acl(options: Options, accounts: &str) -> Options {
    let is_version_4 = options.version.starts_with("4.");
    let providers = "org.apache.rocketmq.auth";
    let settings = format!(
        "aclEnable={is_version_4}\nauthenticationEnabled=true\nauthorizationEnabled=true
authenticationMetadataProvider={providers}.authentication.provider.LocalAuthenticationMetadataProvider
authorizationMetadataProvider={providers}.authorization.provider.LocalAuthorizationMetadataProvider
initAuthenticationUser={{\"username\":\"administrator\",\"password\":\"admin-secret\"}}
innerClientAuthenticationCredentials={{\"accessKey\":\"administrator\",\"secretKey\":\"admin-secret\"}}"
    );
    let accounts =
        format!("accounts:\n- {{accessKey: administrator, secretKey: admin-secret, admin: true}}\n{accounts}");
    Options { settings, files: vec![("conf/plain_acl.yml", accounts)], ..options }
}

fn create_backlog(broker: &mut BrokerFixture) {
    broker.call("create", json!({}));
    broker.call("send", json!({"count": 5}));
    broker.commit_offsets(&[2]);
}

#[test]
#[ignore = "starts a broker of its own"]
fn scans_are_read_only_and_outage_opens_one_incident() {
    let (cluster, mut broker) = start_cluster(get_lab().versions.rocketmq_options(), &[], &[]);
    create_backlog(&mut broker);
    // The admin client's first requests and heartbeat change the broker's state, so wait until the state is stable.
    let sample_twice = || {
        let before = broker.call("state", json!({}));
        // The poll interval exceeds the client's heartbeat interval of 2 s.
        sleep(Duration::from_millis(2500));
        [before, broker.call("state", json!({}))]
    };
    wait_until(sample_twice, |[before, after]| before == after);
    contract::assert_scans_are_read_only(&mut broker, |broker| broker.call("state", json!({})));
    broker.call("delete_group", json!({}));
    let stop_broker = |cluster: &mut RocketMq| {
        // SIGTERM flushes the consumer offsets, which are otherwise written only every five seconds.
        cluster.brokers[0].process.as_ref().unwrap().signal(Signal::TERM);
        cluster.brokers[0].process.take().unwrap().child.wait().unwrap();
    };
    contract::assert_outage_opens_one_incident(broker, cluster, stop_broker, |cluster| {
        cluster.start_broker(0).unwrap()
    });
}

#[test]
#[ignore = "starts a cluster of several brokers"]
fn lag_sums_masters_only_and_is_partial_when_master_fails() {
    let (mut cluster, mut broker) = start_cluster(get_lab().versions.rocketmq_options(), &[], &[]);
    cluster.add_broker("broker-b", 0, find_free_port(), "").unwrap();
    cluster.add_broker("broker-a", 1, find_free_port(), "").unwrap();
    create_backlog(&mut broker);
    broker.call("send", json!({"broker": "broker-b", "count": 12}));
    let complete = json!({"lag": 13, "partial": false, "partitions": [{"broker": "broker-a", "lag": 3}, {"broker": "broker-b", "lag": 10}]});
    broker.wait_for_group(complete.clone());
    broker.target = broker.target.with_flags(&["--timeout", "3s"]);
    let watch = broker.start_watch();
    watch.wait_for_report(complete.clone());

    let master = cluster.brokers[1].process.as_ref().unwrap();
    master.signal(Signal::STOP);
    let partial = json!({"lag": 3, "partial": true, "consumers": null, "partitions": [{"lag": 3}, {"broker": "broker-b", "lag": null}]});
    assert_matches_json(
        &broker.target.run_lag("*").assert_failure(69, &["broker broker-b", "timed out after"]).parse_json(),
        json!({"groups": [partial]}),
    );
    master.signal(Signal::CONT);
    watch.wait_for_report(complete);

    // The name server unregisters a killed master immediately, so only a long-running scanner still knows its queues.
    cluster.brokers[1].process = None;
    watch.wait_for_report(json!({"lag": 3, "partial": true, "evidence": "~the group's queues on broker broker-b"}));
    cluster.brokers[0].process = None;
    wait_until(|| broker.target.run_lag("*"), |output| output.stderr.contains("no master is registered"))
        .assert_failure(69, &[]);
    watch.wait_for_report(json!({"verdict": "unknown", "lag": null}));
}

#[test]
#[ignore = "starts a broker of its own"]
fn acl_works_and_each_error_names_required_permission() {
    let options = get_lab().versions.rocketmq_options();
    let is_version_4 = options.version.starts_with("4.");
    let accounts =
        "- {accessKey: monitor, secretKey: monitor-secret, defaultTopicPerm: DENY, defaultGroupPerm: DENY}\n";
    let (_cluster, mut broker) = start_cluster(enable_acl(options, accounts), &ADMINISTRATOR, &[]);
    create_backlog(&mut broker);
    let monitor = broker.target.with_credentials("monitor", "monitor-secret");
    let name = broker.name.clone();
    if !is_version_4 {
        broker.call("user", json!({"user": "monitor", "password": "monitor-secret"}));
        let mut grant_permissions = |resources: &[&str], permissions: &[&str]| {
            broker.call("allow", json!({"user": "monitor", "resources": resources, "rights": permissions}));
        };
        monitor.run_lag("*").assert_failure(69, &["List on groups"]);
        grant_permissions(&["Group:*", "Topic:*"], &["List"]);
        wait_until(|| monitor.run_lag("*"), |output| output.stderr.contains("Get on the cluster"))
            .assert_failure(69, &[]);
        grant_permissions(&["Cluster:*"], &["Get"]);
        monitor.wait_for_group(&name, json!({"verdict": "unknown", "consumers": null, "lag": null, "evidence": "~Get on the group~Get on the topic"}));
        grant_permissions(&["Group:*", "Topic:*"], &["List", "Get"]);
    }
    assert!(monitor.wait_for_group(&name, json!({"verdict": "offline", "lag": 3}))["age_seconds"].is_u64());
    broker.target.run_lag("*").assert_failure(69, &["access was refused", "set `username`"]);
    let rejected_output = broker
        .target
        .with_credentials("monitor", "wrong-secret")
        .run_lag("*")
        .assert_failure(69, &["access was refused", "check `username`"]);
    assert!(!format!("{rejected_output:?}").contains("wrong-secret"));
}

#[test]
#[ignore = "starts a broker of its own"]
fn tls_is_verified() {
    let certificates = Certificates::new().unwrap();
    let client_options = ["tls.enable=true", "tls.client.authServer=false"].map(|option| format!("-D{option}"));
    let server_options = [
        "-Dtls.server.mode=enforcing".to_owned(),
        "-Dtls.test.mode.enable=false".to_owned(),
        format!("-Dtls.server.certPath={}", certificates.path("server.pem")),
        format!("-Dtls.server.keyPath={}", certificates.path("server.key")),
    ];
    let mut cluster = RocketMq::start_name_server(get_lab().versions.rocketmq_options()).unwrap();
    cluster.options.jvm_options = server_options.to_vec();
    cluster.add_broker("broker-a", 0, find_free_port(), "").unwrap();
    BrokerTarget::new("rocketmq", cluster.port).run_lag("*").assert_failure(69, &["set `tls`"]);
    drop(cluster);

    // The name server also accepts plaintext requests, which the lab needs for its readiness check.
    let (_cluster, mut broker) = start_cluster(
        Options { jvm_options: server_options[1..].to_vec(), ..get_lab().versions.rocketmq_options() },
        &[],
        &client_options,
    );
    create_backlog(&mut broker);
    broker.target.with_flags(&["--tls"]).run_lag("*").assert_failure(69, &["not trusted", "ca_file"]);
    broker
        .target
        .with_flags(&["--ca-file", &certificates.path("ca.pem")])
        .wait_for_group(&broker.name, json!({"lag": 3}));
}
