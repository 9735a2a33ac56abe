//! Connection pools, failovers, poolers, URL options and server limits.

use std::time::{Duration, Instant};

use mqwarden_lab::{
    Certificates, Endpoint,
    databases::{Database, MARIADB, Server},
};

use crate::{routes, support::*};

const MAX_RECOVERY_TIME: Duration = Duration::from_secs(15);
const MAX_CONNECTIONS: usize = 8;

/// A server whose store and outbox `shop` are in one new database, and which relays to a Kafka topic.
struct RelayFixture {
    kafka: BrokerFixture,
    instance: InstanceFixture,
    config: String,
    row_count: usize,
}

impl RelayFixture {
    fn start(database: Database) -> Self {
        let mut kafka = BrokerFixture::connect_shared("kafka");
        let name = kafka.name.clone();
        kafka.create_topic(&name);
        let url = database.create(&name).unwrap();
        let config = format!(
            "{ADMIN_CONFIG}store = \"{url}\"\n{}[outboxes.shop]\ncluster = \"kafka\"\ndatabase = \"{url}\"\n",
            kafka.format_section("kafka")
        );
        let mut instance = InstanceFixture::new(&config);
        instance.run_cli(&["outbox", "init", "shop"]).assert_success();
        instance.start();
        Self { kafka, instance, config, row_count: 0 }
    }

    #[track_caller]
    fn run_sql(&self, database: Database, sql: &str) -> String {
        database.run_sql(Some(&self.kafka.name), sql).unwrap()
    }

    /// Inserts a row, waits until the relay has deleted it and the store accepts a write, and returns how long that took.
    #[track_caller]
    fn relay_row(&mut self, database: Database) -> Duration {
        let started_at = Instant::now();
        self.row_count += 1;
        let row = format!("('{}', '{}')", self.kafka.name, self.row_count);
        self.run_sql(database, &format!("INSERT INTO mqwarden_outbox (topic, payload) VALUES {row}"));
        wait_until(|| self.run_sql(database, "SELECT COUNT(*) FROM mqwarden_outbox"), |count| count == "0");
        let silence = json!({"group": "other", "for": "1h"});
        wait_until(
            || self.instance.call_api(ADMIN_TOKEN, "POST", "silences", silence.clone()),
            |(status, _)| *status < 300,
        );
        started_at.elapsed()
    }

    #[track_caller]
    fn assert_recovers(&mut self, database: Database) {
        let recovery_time = self.relay_row(database);
        eprintln!("recovered in {recovery_time:?}");
        assert!(recovery_time < MAX_RECOVERY_TIME, "{recovery_time:?}");
    }

    /// Waits until the log and `check --connect` name `reason`.
    #[track_caller]
    fn assert_reports_read_only(&self, reason: &str) {
        let output = self.instance.run_cli(&["check", "--connect"]);
        assert_eq!(output.status, 69, "{output:?}");
        assert_contains_all(&format!("{}{}", output.stdout, output.stderr), &["the database is read-only", reason]);
        self.instance.wait_for_log("database is read-only; reconnecting");
    }

    #[track_caller]
    fn assert_all_rows_arrived(&mut self) {
        let messages = self.kafka.call("read", json!({"count": self.row_count}));
        let bodies = crate::outbox::get_bodies(messages.as_array().unwrap());
        assert!((1..=self.row_count).all(|number| bodies.contains(&&*number.to_string())), "{bodies:?}");
    }
}

#[test]
fn forty_outboxes_and_store_share_one_pool_across_reloads() {
    let database = get_lab().postgres;
    let mut fixture = RelayFixture::start(database);
    let name = fixture.kafka.name.clone();
    let url = database.get_url(&name);
    let mut config = fixture.config.clone();
    let mut create_tables = String::new();
    for index in 1..40 {
        config += &format!("[outboxes.o{index}]\ncluster = \"kafka\"\ndatabase = \"{url}\"\ntable = \"o{index}\"\n");
        create_tables += &format!("CREATE TABLE o{index} (LIKE mqwarden_outbox INCLUDING ALL);");
    }
    fixture.run_sql(database, &create_tables);
    let lease_count_query = "SELECT COUNT(*) FROM mqwarden_leases \
                        WHERE name LIKE 'table:%' AND expires_at > date_part('epoch', now()) * 1000";
    let connection_count_query =
        format!("SELECT COUNT(*) FROM pg_stat_activity WHERE datname = '{name}' AND backend_type = 'client backend'");
    for poll_interval in ["30ms", "20ms"] {
        fixture
            .instance
            .reload_config(&config.replace("table =", &format!("poll_every = \"{poll_interval}\"\ntable =")));
        wait_until(|| fixture.run_sql(database, lease_count_query), |count| count == "40");
        fixture.relay_row(database);
        let connection_count: usize = database.run_sql(None, &connection_count_query).unwrap().parse().unwrap();
        assert!(connection_count <= MAX_CONNECTIONS, "{connection_count} connections");
    }

    // Polls of the locked tables occupy every general connection, and the leases must still be renewed.
    // The lock time of 12 s is the input: it exceeds the lease TTL.
    let tables = Vec::from_iter((1..40).map(|index| format!("o{index}"))).join(",");
    let lock_statement = format!(
        "BEGIN; LOCK TABLE {tables}; SELECT pg_sleep(12); {}; COMMIT",
        lease_count_query.replace("now()", "clock_timestamp()")
    );
    wait_until(|| fixture.run_sql(database, lease_count_query), |count| count == "40");
    assert_eq!(fixture.run_sql(database, &lock_statement), "40");
    fixture.relay_row(database);
    fixture.assert_all_rows_arrived();
}

#[test]
#[ignore = "starts databases of its own"]
fn postgres_failover_and_tls() {
    let mut primary = Server::start_postgres().unwrap();
    let (forwarded, proxy) = primary.database.start_proxy().unwrap();
    let mut fixture = RelayFixture::start(forwarded);
    fixture.relay_row(primary.database);

    // Sessions that start while the default is read-only stay read-only after it is reset.
    let alter_database = format!("ALTER DATABASE {} SET default_transaction_read_only", fixture.kafka.name);
    primary.database.run_sql(None, &format!("{alter_database} = on")).unwrap();
    proxy.set_disconnected(false);
    fixture.assert_reports_read_only("default_transaction_read_only");
    primary.database.run_sql(None, &format!("{alter_database} TO DEFAULT")).unwrap();
    fixture.assert_recovers(primary.database);

    // The former primary keeps its sessions open, and new ones reach the promoted standby.
    let standby = Server::start_standby(primary.database).unwrap();
    primary.database.run_sql(None, "ALTER SYSTEM SET default_transaction_read_only = on").unwrap();
    proxy.set_target(standby.database.get_port());
    primary.database.run_sql(None, "SELECT pg_reload_conf()").unwrap();
    fixture.assert_reports_read_only("standby");
    standby.database.run_sql(None, "SELECT pg_promote()").unwrap();
    fixture.assert_recovers(standby.database);
    fixture.assert_all_rows_arrived();
    fixture.instance.kill();

    primary.database.run_sql(None, "ALTER SYSTEM RESET default_transaction_read_only").unwrap();
    let url = primary.database.get_url(&fixture.kafka.name);
    for query in ["ssl=true", "sslMode=require"] {
        open_store(&format!("{url}?{query}")).assert_failure(69, &["TLS"]);
    }
    check_tls_options(&mut primary, &url, "sslmode=verify-full", "sslrootcert");
}

fn open_store(url: &str) -> CommandOutput {
    run_command(build_mqwarden_command().args(["silence", "list", "--store", url]))
}

fn check_tls_options(server: &mut Server, url: &str, verify_option: &str, ca_key: &str) {
    let certificates = Certificates::new().unwrap();
    server.enable_tls(&certificates).unwrap();
    open_store(&format!("{url}?{verify_option}")).assert_failure(69, &["certificate"]);
    open_store(&format!("{url}?{verify_option}&{ca_key}={}", certificates.path("ca.pem"))).assert_success();
    let rejected = open_store(&format!("{url}?trustStorePassword=hunter2"));
    assert!(rejected.status != 0, "{rejected:?}");
    assert!(rejected.stderr.contains("`trustStorePassword`"), "{rejected:?}");
    assert!(!rejected.stderr.contains("hunter2"), "{rejected:?}");
}

#[test]
fn store_and_outbox_work_through_pgbouncer() {
    let pgbouncer = Server::start_pgbouncer(get_lab().postgres).unwrap();
    let mut fixture = RelayFixture::start(pgbouncer.database);
    fixture.instance.run_cli(&["check", "--connect"]).assert_success();
    let instance = &fixture.instance;
    std::thread::scope(|scope| {
        for path in ["incidents", "silences", "audit", "accounts"] {
            scope.spawn(move || (0..20).for_each(|_| drop(instance.call_admin_api("GET", path, Value::Null))));
        }
    });
    for _ in 0..3 {
        fixture.relay_row(get_lab().postgres);
    }
    fixture.assert_all_rows_arrived();
    assert!(!fixture.instance.read_log().contains("error returned from database"), "{}", fixture.instance.read_log());
    let url = pgbouncer.database.get_url(&fixture.kafka.name);
    fixture.instance.run_cli(&["store", "copy", &url, "sqlite://backup.db"]).assert_success();
}

fn check_mysql_server(version: &str) {
    let mut server = Server::start_mysql(version).unwrap();
    let database = server.database;
    let set_global = |assignment: &str| drop(database.run_sql(None, &format!("SET GLOBAL {assignment}")).unwrap());
    if version == MARIADB {
        set_global("innodb_force_primary_key = ON");
    } else if !version.starts_with("5.") {
        set_global("sql_require_primary_key = ON");
    }
    set_global("max_allowed_packet = 262144");
    let (forwarded, proxy) = database.start_proxy().unwrap();
    let mut fixture = RelayFixture::start(forwarded);
    fixture.relay_row(database);

    let variable = if version == MARIADB { "tx_read_only" } else { "transaction_read_only" };
    set_global(&format!("{variable} = ON"));
    proxy.set_disconnected(false);
    fixture.assert_reports_read_only("_read_only is on");
    set_global(&format!("{variable} = OFF"));
    fixture.assert_recovers(database);
    fixture.assert_all_rows_arrived();

    // A dead letter over max_allowed_packet is stored once the limit is raised, and is read after it is lowered.
    let topic = make_unique_name("large");
    fixture.kafka.create_topic(&topic);
    routes::publish_messages(&mut fixture.kafka, &topic, json!([{"body": "x".repeat(400_000)}]));
    let source = routes::format_source(&fixture.kafka, &topic, "earliest");
    let format_config = |endpoint: &Endpoint| {
        format!("{}[routes.large]\n{source}to = {{ url = \"{}\" }}\nattempts = 1\n", fixture.config, endpoint.url)
    };
    let rejecting_endpoint = Endpoint::start(|_| 400).unwrap();
    fixture.instance.reload_config(&format_config(&rejecting_endpoint));
    fixture.instance.wait_for_route("large", json!({"error": "~max_allowed_packet of 262144 bytes"}));
    set_global("max_allowed_packet = 4194304");
    fixture.instance.wait_for_route("large", json!({"dead": 1, "error": null}));
    fixture.instance.kill();
    set_global("max_allowed_packet = 262144");
    let accepting_endpoint = Endpoint::start(|_| 200).unwrap();
    fixture.instance.write_config(&format_config(&accepting_endpoint));
    database.run_sql(Some(&fixture.kafka.name), "UPDATE mqwarden_leases SET expires_at = 0").unwrap();
    fixture.instance.start();
    fixture.instance.run_cli(&["dead", "retry", "large", "--all"]).assert_success();
    fixture.instance.wait_for_route("large", json!({"dead": 0, "waiting": 0}));
    assert_eq!(accepting_endpoint.get_accepted_requests()[0].body.len(), 400_000);
    fixture.instance.kill();

    let url = database.get_url(&fixture.kafka.name);
    // MySQL generates a certificate when it is initialized.
    if version == MARIADB {
        open_store(&format!("{url}?useSSL=true")).assert_failure(69, &["TLS"]);
    }
    open_store(&format!("{url}?sslMode=VERIFY_IDENTITY")).assert_failure(69, &["TLS"]);
    // This build of 5.7 uses yaSSL, which cannot load the lab's certificate and has no TLS 1.2.
    if version != "5.7" {
        check_tls_options(&mut server, &url, "sslMode=VERIFY_IDENTITY", "ssl-ca");
    }
}

#[test]
#[ignore = "starts databases of its own"]
fn mysql_required_primary_key_failover_packet_limit_and_tls() {
    check_mysql_server(&get_lab().versions.mysql);
}

mod current {
    #[test]
    #[ignore = "installs MySQL 8.4"]
    fn mysql_8_required_primary_key_failover_packet_limit_and_tls() {
        super::check_mysql_server("8.4");
    }
}
