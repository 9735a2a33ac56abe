//! Insert-only tables: progress without write access, order, and what polling cannot see.

use mqwarden_lab::databases::Server;

use super::*;

const SETTINGS: &str = "format = \"debezium\"\ntopic_template = \"${routedByValue}\"\n";

/// Creates Debezium's table, with `extra_columns`. Does not start the instance.
fn create_fixture(mut broker: BrokerFixture, database: Database, extra_columns: &str, settings: &str) -> OutboxFixture {
    broker.generate_name();
    let fixture = OutboxFixture::new_topic(broker, database, &format!("{SETTINGS}{settings}"));
    let id_type = if fixture.is_postgres() { "UUID" } else { "CHAR(36)" };
    fixture.run_sql(&format!(
        "CREATE TABLE outbox (id {id_type} PRIMARY KEY, aggregatetype VARCHAR(255) NOT NULL, \
         aggregateid VARCHAR(255) NOT NULL, payload TEXT {extra_columns})"
    ));
    fixture
}

fn get_random_id_sql(fixture: &OutboxFixture) -> &'static str {
    if fixture.is_postgres() { "gen_random_uuid()" } else { "MD5(CONCAT(UUID(), RAND()))" }
}

fn format_insert(fixture: &OutboxFixture, key: &str, body: &str) -> String {
    format!(
        "INSERT INTO outbox (id, aggregatetype, aggregateid, payload) VALUES ({}, '{}', '{key}', '{body}')",
        get_random_id_sql(fixture),
        fixture.name
    )
}

fn run_init(fixture: &OutboxFixture) {
    fixture.instance.run_cli(&["outbox", "init", "shop"]).assert_success();
}

fn run_check(fixture: &OutboxFixture) -> CommandOutput {
    fixture.instance.run_cli(&["check", "--connect"])
}

/// Creates an account that can only read `outbox`, and returns the config that uses it.
fn create_read_only_account(fixture: &OutboxFixture, settings: &str) -> String {
    let (create, account) = if fixture.is_postgres() {
        ("CREATE ROLE TOPIC LOGIN", "TOPIC")
    } else {
        ("CREATE USER TOPIC@'127.0.0.1'", "TOPIC@'127.0.0.1'")
    };
    let grants = ["leases", "values", "shelf", "receipts", "relayed"]
        .map(|table| format!("GRANT SELECT, INSERT, UPDATE, DELETE ON mqwarden_{table} TO {account}"));
    fixture.run_sql(&format!("{create}; GRANT SELECT ON outbox TO {account}; {}", grants.join("; ")));
    let login = format!("://{}@", fixture.name);
    fixture.format_config(settings).replace("://lab@", &login).replace("://root@", &login)
}

#[test]
fn store_relays_late_commits_of_read_only_table_once() {
    let mut broker = BrokerFixture::connect_shared("rabbitmq");
    for database in [get_lab().postgres, get_lab().mysql] {
        let mut fixture = create_fixture(broker, database, "", "");
        let mut application = database.start_client(&fixture.name).unwrap();
        let mut run_in_session =
            |session: &str, sql: &str| application.call("sql", json!({"session": session, "sql": sql}));
        for session in ["late", "never"] {
            for sql in ["BEGIN", "SAVEPOINT nested", &format_insert(&fixture, session, session)] {
                run_in_session(session, sql);
            }
        }
        fixture.run_sql(&format_insert(&fixture, "k", "sent by Debezium"));
        run_init(&fixture);
        run_check(&fixture).assert_failure(69, &["holds rows at the first start", "start = \"new\""]);
        let settings = format!("{SETTINGS}start = \"new\"");
        fixture.instance.write_config(&fixture.format_config(&settings));
        run_init(&fixture);
        fixture.run_sql(&format_insert(&fixture, "k", "after init"));
        let config = create_read_only_account(&fixture, &settings);
        fixture.instance.write_config(&config);
        let expected_order = if fixture.is_postgres() { "by transaction id" } else { "none" };
        assert_contains_all(
            &run_check(&fixture).assert_success(),
            &[&format!("1 waiting; order within a key: {expected_order}")],
        );

        fixture.instance.start();
        fixture.wait_for_status(json!({"delivered": 1, "waiting": 0}));
        fixture.instance.stop();
        fixture.run_sql(&format_insert(&fixture, "k", "before restart"));
        fixture.instance.start();
        fixture.read_messages(2);
        run_in_session("never", "ROLLBACK");
        run_in_session("late", "COMMIT");
        assert_eq!(get_bodies(&fixture.read_messages(3)), ["after init", "before restart", "late"]);
        assert_eq!(fixture.run_sql("SELECT COUNT(*) FROM outbox"), "4");
        if !fixture.is_postgres() {
            fixture.run_sql("DELETE FROM outbox WHERE aggregateid = 'k'");
        }
        // The horizon replaces every entry on PostgreSQL. On MySQL an entry lasts as long as its row.
        fixture.wait_for_rows("SELECT COUNT(*) FROM mqwarden_relayed", if fixture.is_postgres() { "0" } else { "1" });
        fixture.run_sql(&format_insert(&fixture, "k", "pruned"));
        assert_eq!(get_bodies(&fixture.read_messages(4)), ["after init", "before restart", "late", "pruned"]);

        fixture.instance.write_config(&format!("{config}\ndelete_sent = true"));
        run_check(&fixture).assert_failure(69, &["DELETE on table", "privilege"]);
        broker = fixture.broker;
    }
}

#[test]
fn store_keeps_order_of_random_ids_and_deletes_only_when_configured() {
    let mut broker = BrokerFixture::connect_shared("rabbitmq");
    for (database, counter) in
        [(get_lab().postgres, ""), (get_lab().mysql, ", position BIGINT NOT NULL AUTO_INCREMENT UNIQUE")]
    {
        let mut fixture = create_fixture(broker, database, counter, "delete_sent = true\nkey_template = '\"${key}\"'");
        run_init(&fixture);
        fixture.run_sql(&format!("BEGIN; {}; DELETE FROM outbox; COMMIT", format_insert(&fixture, "k", "invisible")));
        wait_until(|| run_check(&fixture).assert_success(), |output| output.contains("polling never sees the row"));

        let bodies = Vec::from_iter((0..20).map(|index| format!("m{index}")));
        let inserts = Vec::from_iter(bodies.iter().map(|body| format_insert(&fixture, "k", body)));
        fixture.run_sql(&format!("BEGIN; {}; COMMIT", inserts[..10].join("; ")));
        for insert in inserts[10..].chunks(5) {
            fixture.run_sql(&insert.join("; "));
        }
        fixture.instance.start();
        let messages = fixture.read_in_order(20);
        assert_eq!(get_bodies(&messages), bodies);
        assert_eq!(messages[0]["key"], "\"k\"");
        fixture.wait_for_rows("SELECT COUNT(*) FROM outbox", "0");
        broker = fixture.broker;
    }
}

#[test]
fn store_check_warns_about_id_without_unique_index() {
    const WARNING: &str = "column aggregateid has no unique index";
    let mut broker = BrokerFixture::connect_shared("rabbitmq");
    for database in [get_lab().postgres, get_lab().mysql] {
        let fixture = create_fixture(broker, database, "", "columns = { id = \"aggregateid\" }");
        run_init(&fixture);
        assert_contains_all(&run_check(&fixture).assert_success(), &[WARNING]);
        fixture.run_sql("CREATE UNIQUE INDEX by_aggregateid ON outbox (aggregateid)");
        assert!(!run_check(&fixture).assert_success().contains(WARNING));
        broker = fixture.broker;
    }
}

#[test]
#[ignore = "waits for the retries of a missing topic"]
fn failed_row_blocks_its_key_and_is_not_read_again() {
    for (kind, database) in [("rocketmq", get_lab().mysql), ("kafka", get_lab().postgres)] {
        let mut fixture =
            create_fixture(BrokerFixture::connect_shared(kind), database, ", position SERIAL", "attempts = 2");
        run_init(&fixture);
        fixture.instance.start();
        let missing_topic = format!("{}-new", fixture.name);
        for body in ["first", "second"] {
            fixture.run_sql(&format_insert(&fixture, "k", body).replace(&fixture.name, &missing_topic));
        }
        fixture.run_sql(&format_insert(&fixture, "k", &"x".repeat(20_000)));
        fixture.wait_for_status(json!({"dead": 1, "behind": 1, "waiting": 1, "delivered": 1}));
        let message = fixture.read_messages(1).remove(0);
        assert_eq!(message["size"], 20_000);
        assert_eq!(message["properties"]["id"], fixture.run_sql("SELECT id FROM outbox WHERE payload LIKE 'x%'"));
        fixture.broker.create_topic(&missing_topic);
        fixture.instance.run_cli(&["dead", "retry", "shop", "--all"]).assert_success();
        fixture.wait_for_status(json!({"dead": 0, "waiting": 0, "delivered": 3}));
        let redriven = fixture.broker.call("read", json!({"topic": missing_topic, "count": 2}));
        assert_eq!(get_bodies(redriven.as_array().unwrap()), ["first", "second"]);
    }
}

#[test]
#[ignore = "waits for a lease to expire on each database"]
fn takeover_after_crash_loses_no_row_of_large_backlog() {
    const ROW_COUNT: usize = 30_000;
    let mut broker = BrokerFixture::connect_shared("kafka");
    for database in [get_lab().postgres, get_lab().mysql] {
        let mut fixture = create_fixture(broker, database, ", position SERIAL", "");
        run_init(&fixture);
        let digits = Vec::from_iter((0..10).map(|digit| format!("SELECT {digit} n"))).join(" UNION ALL ");
        fixture.run_sql(&format!(
            "INSERT INTO outbox (id, aggregatetype, aggregateid, payload) \
             SELECT {}, 'TOPIC', CONCAT('k', n % 100), CONCAT('k', n % 100, '-', FLOOR(n / 100)) FROM \
             (SELECT a.n + 10 * b.n + 100 * c.n + 1000 * d.n + 10000 * e.n AS n \
             FROM ({digits}) a, ({digits}) b, ({digits}) c, ({digits}) d, ({digits}) e) numbers \
             WHERE n < {ROW_COUNT} ORDER BY n",
            get_random_id_sql(&fixture)
        ));
        fixture.instance.start();
        fixture.broker.call("filled", json!({"count": 3000}));
        fixture.instance.kill();
        let standby = InstanceFixture::start_new(&fixture.format_config(SETTINGS));
        fixture.run_sql(&format_insert(&fixture, "k0", &format!("k0-{}", ROW_COUNT / 100)));
        standby.wait_for_outbox(json!({"waiting": 0, "error": null}));
        let arrivals: Vec<String> =
            serde_json::from_value(fixture.broker.call("read", json!({"brief": true}))).unwrap();
        mqwarden_lab::delivery_verifier::DeliveryVerifier::from_generated_labels(0..ROW_COUNT + 1, 100)
            .check(&arrivals)
            .unwrap();
        broker = fixture.broker;
    }
}

#[test]
#[ignore = "starts a server that records commit times"]
fn postgres_with_commit_times_keeps_commit_order() {
    let mut server = Server::start_postgres().unwrap();
    server.restart_with_options(&["-c", "track_commit_timestamp=on"]).unwrap();
    let mut fixture = create_fixture(BrokerFixture::connect_shared("rabbitmq"), server.database, "", "");
    run_init(&fixture);
    let mut application = server.database.start_client(&fixture.name).unwrap();
    let mut run_in_session = |sql: &str| application.call("sql", json!({"session": "older", "sql": sql}));
    run_in_session("BEGIN; SELECT txid_current()");
    fixture.run_sql(&format_insert(&fixture, "k", "first"));
    run_in_session(&format!("SAVEPOINT nested; {}; RELEASE nested", format_insert(&fixture, "k", "second")));
    run_in_session(&format!("{}; COMMIT", format_insert(&fixture, "k", "third")));
    assert_contains_all(&run_check(&fixture).assert_success(), &["3 waiting; order within a key: by commit"]);
    fixture.instance.start();
    assert_eq!(get_bodies(&fixture.read_in_order(3)), ["first", "second", "third"]);
}

#[test]
#[ignore = "waits for the horizon several times"]
fn postgres_table_with_replaced_transaction_ids_stops_outbox() {
    let mut fixture =
        create_fixture(BrokerFixture::connect_shared("rabbitmq"), get_lab().postgres, "", "start = \"new\"");
    run_init(&fixture);
    fixture.instance.start();
    let copies = [
        "ALTER TABLE outbox ALTER aggregateid TYPE VARCHAR(100)",
        "CREATE TABLE copy AS TABLE mqwarden_values; TRUNCATE mqwarden_values; INSERT INTO mqwarden_values TABLE copy",
    ];
    for (copy, round) in copies.into_iter().zip(1..) {
        fixture.run_sql("VACUUM FULL outbox");
        fixture.run_sql(&format_insert(&fixture, "k", "after vacuum"));
        fixture.read_messages(round);
        fixture.wait_for_status(json!({"delivered": round}));
        fixture.wait_for_rows("SELECT COUNT(*) FROM mqwarden_relayed", "0");
        fixture.instance.stop();
        fixture.run_sql(copy);
        fixture.instance.start();
        let status = fixture.instance.wait_for_outbox(json!({"error": "~was restored or rewritten"}));
        fixture.run_sql(status["error"].as_str().unwrap().split_once("and then run ").unwrap().1);
        fixture.wait_for_rows("SELECT COUNT(*) FROM mqwarden_values WHERE name LIKE 'progress:%'", "1");
        fixture.wait_for_status(json!({"error": null, "waiting": 0, "delivered": round}));
    }
}

#[test]
#[ignore = "starts a server, and changes its transaction counter"]
fn postgres_wraparound_neither_resends_nor_skips_rows() {
    const ID_CYCLE: u64 = 1 << 32;
    let mut server = Server::start_postgres().unwrap();
    let mut fixture = create_fixture(BrokerFixture::connect_shared("rabbitmq"), server.database, "", "start = \"new\"");
    fixture.run_sql(&format_insert(&fixture, "k", "skipped"));
    run_init(&fixture);
    let old_xmin: u64 = fixture.run_sql("SELECT xmin FROM outbox").parse().unwrap();
    server.set_next_transaction_id(u32::MAX - 2000).unwrap();
    fixture.run_sql(&format_insert(&fixture, "k", "1 before"));
    fixture.instance.start();
    fixture.wait_for_status(json!({"delivered": 1}));
    fixture.wait_for_rows("SELECT relayed_xid FROM mqwarden_relayed", &(ID_CYCLE + old_xmin).to_string());

    let last_id = ID_CYCLE + old_xmin + 100;
    fixture.run_sql(&format!(
        "DO $$ BEGIN WHILE txid_current() < {last_id} LOOP SET LOCAL synchronous_commit = off; COMMIT; END LOOP; END $$"
    ));
    fixture.run_sql(&format_insert(&fixture, "k", "2 after"));
    fixture.wait_for_status(json!({"delivered": 2}));
    fixture.wait_for_rows("SELECT COUNT(*) FROM mqwarden_relayed", "0");
    assert_eq!(get_bodies(&fixture.read_messages(2)), ["1 before", "2 after"]);
}

#[test]
fn contradictory_table_settings_are_rejected() {
    for (settings, expected) in [
        ("format = \"debezum\"", "debezium"),
        ("format = \"debezium\"\ncolumns = { status = \"state\" }", "cannot be mapped together with this `format`"),
        ("format = \"debezium\"\nstart = \"2027-01-01T00:00:00Z\"", "needs `columns.created_at`"),
        ("format = \"debezium\"\nkey_template = \"constant\"", "must contain ${key}"),
        ("format = \"debezium\"\nheader_columns = { mqwarden-id = \"id\" }", "writes the header mqwarden-id itself"),
        ("format = \"spring-modulith\"", "the table holds no topics"),
        (
            "format = \"spring-modulith\"\nevents = { \"a.B\" = \"t::#{@keys.of(#this)}\" }",
            "not a property of the event",
        ),
        ("table = \"events\"\ncolumns = { payload = \"body\" }", "format = \"debezium\""),
    ] {
        let config = format!(
            "[clusters.trade]\nkind = \"kafka\"\naddress = \"127.0.0.1:1\"\n\
             [outboxes.shop]\ncluster = \"trade\"\ndatabase = \"postgres://shop@127.0.0.1:1/shop\"\n{settings}"
        );
        InstanceFixture::new(&config).run_cli(&["check"]).assert_failure(78, &[expected]);
    }
}
