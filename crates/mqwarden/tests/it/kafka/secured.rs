//! Publishing and consuming through secured listeners.

use mqwarden_lab::{
    Certificates,
    kafka::{Kafka, Options},
};

use super::fixture::*;
use crate::support::*;

#[test]
#[ignore = "starts a secured broker and outlasts several SASL sessions"]
fn routes_reauthenticate_over_sasl_and_tls_without_error() {
    let certificates = Certificates::new().unwrap();
    let [plain_port, tls_port] = [(); 2].map(|()| find_free_port());
    let settings = format!(
        "sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-512
connections.max.reauth.ms=4000
listener.name.sasl.sasl.enabled.mechanisms=PLAIN
listener.name.sasl.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required user_relay=\"pw-plain\";
listener.name.tls.sasl.enabled.mechanisms=SCRAM-SHA-512
listener.name.tls.scram-sha-512.sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required;
ssl.keystore.type=PKCS12\nssl.keystore.location={}\nssl.keystore.password={}",
        certificates.path("server.p12"),
        Certificates::PASSWORD,
    );
    let listeners = vec![("SASL", "SASL_PLAINTEXT", plain_port), ("TLS", "SASL_SSL", tls_port)];
    let cluster = Kafka::start(Options { listeners, settings, ..get_lab().versions.kafka_options() }).unwrap();
    let mut broker = connect_broker(&cluster);
    broker.call("scram", json!({"user": "relay", "password": "pw-scram", "mechanism": "SCRAM-SHA-512"}));
    let tls_options =
        format!("sasl = \"scram-sha-512\"\npassword = \"pw-scram\"\nca_file = \"{}\"", certificates.path("ca.pem"));
    let plain_options = "sasl = \"plain\"\npassword = \"pw-plain\"".to_owned();
    let mut routes = Vec::new();
    for (port, options) in [(plain_port, plain_options), (tls_port, tls_options)] {
        let [source, target] = [make_unique_name("source"), make_unique_name("target")];
        create_topic(&mut broker, &source, json!({}));
        create_topic(&mut broker, &target, json!({}));
        let instance = InstanceFixture::start_new(&format!(
            "{ADMIN_CONFIG}{}username = \"relay\"\n{options}\n{}",
            BrokerTarget::new("kafka", port).format_section("source"),
            format_route("copy", &source, "earliest", &format_topic_destination("source", &target)),
        ));
        // A new broker rejects its first InitProducerId request.
        send_series(&mut broker, &source, "first", 1);
        broker.target.wait_for_group(&source, json!({"consumers": 1, "lag": 0}));
        instance.wait_for_route("copy", json!({"delivered": 1, "error": null}));
        routes.push((source, target, instance));
    }
    let log_lengths = Vec::from_iter(routes.iter().map(|(_, _, instance)| instance.read_log().len()));

    let mut expected = Vec::from_iter(build_series("first", 1));
    // The idle times are the input. The longest lets the producer's SASL session expire on an idle connection.
    for (round, idle_seconds) in [2, 2, 5, 2, 0].into_iter().enumerate() {
        let prefix = format!("round{round}");
        expected.extend(build_series(&prefix, 20));
        for (source, ..) in &routes {
            send_series(&mut broker, source, &prefix, 20);
        }
        sleep(Duration::from_secs(idle_seconds));
    }
    for ((_, target, instance), log_length) in routes.iter().zip(log_lengths) {
        assert_eq!(read_bodies(&mut broker, target, expected.len()), expected);
        let log = instance.read_log();
        assert!(!log[log_length..].contains("WARN"), "{log}");
        assert!(!log[log_length..].contains("ERROR"), "{log}");
    }
}
