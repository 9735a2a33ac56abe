//! Publishing and consuming over TLS, with an account that has only Pub and Sub.

use mqwarden_lab::{Certificates, Endpoint, rocketmq::Options};

use super::{
    cluster::{ADMINISTRATOR, enable_acl, start_cluster},
    fixture::*,
};
use crate::support::*;

#[test]
#[ignore = "starts a secured cluster"]
fn delivery_works_with_tls_and_acl_and_denied_topic_blocks_no_other() {
    let certificates = Certificates::new().unwrap();
    let java = vec![
        "-Dtls.test.mode.enable=false".to_owned(),
        format!("-Dtls.server.certPath={}", certificates.path("server.pem")),
        format!("-Dtls.server.keyPath={}", certificates.path("server.key")),
    ];
    let account = "- {accessKey: relay-user, secretKey: relay-secret, defaultTopicPerm: DENY, defaultGroupPerm: DENY, \
                   topicPerms: ['orders=PUB|SUB'], groupPerms: ['orders=SUB']}\n";
    let options = enable_acl(Options { jvm_options: java, ..get_lab().versions.rocketmq_options() }, account);
    let (cluster, mut broker) = start_cluster(options, &ADMINISTRATOR, &[]);
    broker.name = "orders".into();
    broker.create_topic("orders");
    broker.create_topic("denied");
    if !cluster.options.version.starts_with("4.") {
        broker.call("user", json!({"user": "relay-user", "password": "relay-secret"}));
        let resources = ["Topic:orders", "Group:orders"];
        broker.call("allow", json!({"user": "relay-user", "resources": resources, "rights": ["Pub", "Sub"]}));
    }
    send_numbered_messages(&mut broker, "early", 3);
    let endpoint = Endpoint::start(|_| 200).unwrap();
    let instance = InstanceFixture::start_new(&format!(
        "{}username = \"relay-user\"\npassword = \"relay-secret\"\nca_file = \"{}\"\n{OUTBOX}{}",
        format_cluster(&broker),
        certificates.path("ca.pem"),
        format_route(&broker, "latest", &endpoint),
    ));
    let administrator = broker.target.with_credentials(ADMINISTRATOR[0], ADMINISTRATOR[1]);
    administrator.wait_for_group("orders", json!({"consumers": 1, "lag": 0}));
    enqueue_messages(&instance, "denied", [json!({"key": "k", "body": "denied"})]);
    let mut sent_count = 0;
    // The rejection counts as a failed attempt only while other messages are delivered.
    let send_batch = || {
        enqueue_messages(
            &instance,
            "orders",
            (0..10).map(|index| json!({"key": format!("k{index}"), "body": "order"})),
        );
        sent_count += 10;
        instance.wait_for_outbox(json!({"delivered": sent_count}))
    };
    wait_until(send_batch, |outbox| outbox["dead"] == 1);
    wait_for_deliveries(&endpoint, &[("order", sent_count)]);
    administrator.wait_for_group("orders", json!({"lag": 0}));
    assert_contains_all(
        &instance.run_cli(&["dead", "list", "shop", "--output", "json"]).assert_success(),
        &["Pub on the topic"],
    );
    assert!(!instance.read_log().contains("relay-secret"));
}
