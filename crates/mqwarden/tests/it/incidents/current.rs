//! Incident tests that need a private broker.

use mqwarden_lab::{
    kafka::{self, Kafka},
    rocketmq::{self, RocketMq},
};

use super::*;

#[test]
#[ignore = "a broker deletes no file in its first minute"]
fn rocketmq_retention_is_data_loss() {
    let hours = Vec::from_iter((0..24).map(|hour| format!("{hour:02}"))).join(";");
    let settings =
        format!("mappedFileSizeCommitLog=1048576\nfileReservedTime=0\ncleanResourceInterval=1000\ndeleteWhen={hours}");
    let cluster = RocketMq::start(rocketmq::Options { settings, ..get_lab().versions.rocketmq_options() }).unwrap();
    let mut broker = BrokerFixture::new(
        rocketmq::start_client(cluster.port, &[], &[]).unwrap(),
        BrokerTarget::new("rocketmq", cluster.port),
    );
    let chat = MockDingTalk::start();
    broker.call("create", json!({}));
    broker.call("send", json!({"count": 400, "size": 3000}));
    broker.commit_offsets(&[10]);
    let rule = "[[rules]]\ngroups = \"*\"\nmax_lag = 300\n";
    let instance = InstanceFixture::start_new(&format_config(&broker, &chat, rule));
    let incident =
        wait_for_incident(&instance, &broker.name, "data_loss", json!({"reason": "~[broker-a:0]~offset 10,"}));
    let lost_count = 390 - broker.call("read", json!({})).as_array().unwrap().len();
    assert_eq!(incident["state"], format!("{lost_count} message(s) lost"));
    instance.wait_for_metric("mqwarden_group_lost", &[&broker.name], lost_count as f64);
}

#[test]
#[ignore = "restarts a broker"]
fn kafka_restart_keeps_incidents_open_and_group_deletion_closes_them() {
    let mut cluster = Kafka::start(get_lab().versions.kafka_options()).unwrap();
    let mut broker =
        BrokerFixture::new(kafka::start_client(cluster.port).unwrap(), BrokerTarget::new("kafka", cluster.port));
    let chat = MockDingTalk::start();
    let names = [(); 2].map(|()| create_backlog(&mut broker, 10, 0));
    let rule = "[[rules]]\ngroups = \"*\"\nmax_lag = 0\nmay_vanish = true\n";
    let instance = InstanceFixture::start_new(&format_config(&broker, &chat, rule).replace("500ms", "200ms"));
    let incidents = names.each_ref().map(|name| wait_for_incident(&instance, name, "consumption", json!({})));
    cluster.nodes[0] = None;
    instance.wait_for_metric("mqwarden_group_verdict", &[&names[0], "unknown"], 1.0);
    cluster.start_node(0).unwrap();
    for (name, incident) in names.iter().zip(&incidents) {
        instance.wait_for_metric("mqwarden_group_lag", &[name], 10.0);
        wait_for_incident(&instance, name, "consumption", json!({"id": incident["id"], "closed_at": null}));
    }

    let group = json!({"group": names[0]});
    mqwarden_lab::retry_until_ok("a deletion", 30, || broker.client.try_call("delete_group", group.clone())).unwrap();
    wait_for_incident(&instance, &names[0], "consumption", json!({"close_reason": "group_deleted"}));
    wait_for_incident(&instance, &names[1], "consumption", json!({"closed_at": null}));
}
