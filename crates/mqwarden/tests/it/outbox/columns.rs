//! Mapped tables with the column types, ids and values of real applications.

use super::*;

/// Returns an outbox's section for `table`, whose columns are `id`, `body`, `topic`, `status` and `extra_columns`.
fn build_mapping(table: &str, extra_columns: &str, settings: &str) -> String {
    format!(
        "table = \"{table}\"\ncolumns = {{ payload = \"body\", topic = \"topic\", status = \"status\"{extra_columns} }}\n{settings}"
    )
}

struct StatusCase {
    column_type: &'static str,
    config: &'static str,
    /// SQL literals.
    pending: &'static str,
    sent: &'static str,
    /// The status of a dead letter's row.
    dead: &'static str,
}

fn assert_status_columns_work(database: Database, setup: &str, cases: &[StatusCase]) -> OutboxFixture {
    let mut fixture = OutboxFixture::new_topic(BrokerFixture::connect_shared("rabbitmq"), database, "");
    fixture.run_sql(setup);
    fixture.instance.run_cli(&["outbox", "init", "shop"]).assert_success();
    fixture.instance.start();
    for (index, StatusCase { column_type, config, pending, sent, dead }) in cases.iter().enumerate() {
        let table = format!("events{index}");
        fixture.run_sql(&format!(
            "CREATE TABLE {table} (id INT PRIMARY KEY, topic TEXT, body TEXT, status {column_type})"
        ));
        let settings = format!("start = \"all\"\npoll_every = \"50ms\"\nmax_message_size = 9\n{config}");
        fixture.instance.reload_config(&fixture.format_config(&build_mapping(&table, "", &settings)));
        let select_ids = |status: &str| format!("SELECT id FROM {table} WHERE status = {status} ORDER BY id");
        fixture.run_sql(&format!("INSERT INTO {table} VALUES (1, 'TOPIC', 'over the limit', {pending})"));
        wait_until(|| fixture.list_dead_letters().len(), |count| *count == 1);
        fixture.run_sql(&format!("INSERT INTO {table} VALUES (2, 'TOPIC', 'small', {pending})"));
        fixture.wait_for_rows(&select_ids(sent), "2");
        fixture.wait_for_rows(&select_ids(dead), "1");
        assert_eq!(fixture.list_dead_letters().len(), 1, "{column_type}");

        // A dropped dead letter is not read again, even if its row had to stay pending.
        fixture.instance.run_cli(&["dead", "drop", "shop", "--all"]).assert_success();
        fixture.wait_for_rows(&select_ids(pending), "");
        assert_eq!(fixture.list_dead_letters().len(), 0, "{column_type}");
    }
    fixture.read_messages(cases.len());
    fixture.wait_for_rows("SELECT name FROM mqwarden_values WHERE name LIKE 'dead:%'", "");
    fixture
}

#[track_caller]
fn assert_status_is_rejected(fixture: &OutboxFixture, table: &str, config: &str, expected: &[&str]) {
    fixture.instance.write_config(&fixture.format_config(&build_mapping(
        table,
        "",
        &format!("start = \"all\"\n{config}"),
    )));
    fixture.instance.run_cli(&["check", "--connect"]).assert_failure(69, expected);
}

const TWO_TEXT_STATUSES: &str = "status = { pending = \"NEW\", sent = \"SENT\" }";
const THREE_TEXT_STATUSES: &str = "status = { pending = \"NEW\", sent = \"SENT\", failed = \"FAILED\" }";

#[test]
fn store_status_columns_of_postgres_work_or_are_rejected() {
    let cases = [
        StatusCase { column_type: "BOOLEAN", config: "", pending: "FALSE", sent: "TRUE", dead: "FALSE" },
        StatusCase { column_type: "BIT(2)", config: "", pending: "B'00'", sent: "B'01'", dead: "B'10'" },
        StatusCase {
            column_type: "state",
            config: THREE_TEXT_STATUSES,
            pending: "'NEW'",
            sent: "'SENT'",
            dead: "'FAILED'",
        },
        StatusCase {
            column_type: "VARCHAR(9) CHECK (status IN ('NEW', 'SENT'))",
            config: TWO_TEXT_STATUSES,
            pending: "'NEW'",
            sent: "'SENT'",
            dead: "'NEW'",
        },
    ];
    let fixture =
        assert_status_columns_work(get_lab().postgres, "CREATE TYPE state AS ENUM ('NEW', 'SENT', 'FAILED')", &cases);
    assert_status_is_rejected(&fixture, "events0", "status = { failed = 2 }", &["`status.failed`", "boolean"]);
    assert_status_is_rejected(&fixture, "events2", "", &["`status.pending`", "\"NEW\", \"SENT\""]);
    assert_status_is_rejected(&fixture, "events3", THREE_TEXT_STATUSES, &["`status.failed`", "violates CHECK"]);
}

#[test]
fn store_status_columns_of_mysql_work_or_are_rejected() {
    let booleans = "status = { pending = false, sent = true }";
    let cases = [
        StatusCase { column_type: "BIT(1)", config: "", pending: "0", sent: "1", dead: "0" },
        StatusCase { column_type: "BOOLEAN", config: booleans, pending: "0", sent: "1", dead: "0" },
        StatusCase {
            column_type: "ENUM('NEW', 'SENT')",
            config: TWO_TEXT_STATUSES,
            pending: "'NEW'",
            sent: "'SENT'",
            dead: "'NEW'",
        },
        StatusCase {
            column_type: "VARCHAR(6) CHECK (status IN ('NEW', 'SENT', 'FAILED'))",
            config: THREE_TEXT_STATUSES,
            pending: "'NEW'",
            sent: "'SENT'",
            dead: "'FAILED'",
        },
    ];
    let fixture = assert_status_columns_work(get_lab().mysql, "SELECT 1", &cases);
    assert_status_is_rejected(&fixture, "events0", "status = { failed = 2 }", &["`status.failed`", "1 bit"]);
    assert_status_is_rejected(&fixture, "events2", THREE_TEXT_STATUSES, &["`status.failed`", "\"NEW\", \"SENT\""]);
    assert_status_is_rejected(
        &fixture,
        "events3",
        "status = { sent = \"DELIVERED\" }",
        &["`status.sent`", "maximum length is 6"],
    );
    // MySQL 5.7 ignores CHECK constraints.
    if !get_lab().versions.mysql.starts_with("5.") {
        let config = "status = { pending = \"NEW\", sent = \"DONE\" }";
        assert_status_is_rejected(&fixture, "events3", config, &["`status.sent`", "violates CHECK"]);
    }
}

#[test]
fn store_start_selects_rows_by_creation_time_or_is_rejected() {
    for (database, id_type) in [(get_lab().postgres, "BIGINT"), (get_lab().mysql, "VARCHAR(9)")] {
        let start = "timezone = \"UTC\"\nstart = \"2026-06-01 00:00\"";
        let mut fixture = OutboxFixture::new_topic(
            BrokerFixture::connect_shared("rabbitmq"),
            database,
            &build_mapping("events", "", start),
        );
        fixture.run_sql(&format!(
            "CREATE TABLE events (id {id_type} PRIMARY KEY, topic TEXT, body TEXT, status INT, created TIMESTAMP NULL); \
             INSERT INTO events VALUES ('1', 'TOPIC', 'before', 0, '2026-05-01'), ('2', 'TOPIC', 'after', 0, '2026-07-01')"
        ));
        fixture.instance.run_cli(&["outbox", "init", "shop"]).assert_success();
        fixture
            .instance
            .run_cli(&["check", "--connect"])
            .assert_failure(69, &["`start` cannot be applied", "`columns.created_at`"]);
        fixture.instance.write_config(&fixture.format_config(&build_mapping(
            "events",
            ", created_at = \"created\"",
            start,
        )));
        fixture.instance.start();
        fixture.wait_for_rows("SELECT status FROM events ORDER BY id", "0 1");
        assert_eq!(get_bodies(&fixture.read_messages(1)), ["after"]);
    }
}

#[test]
fn store_rows_with_any_id_are_retried_unless_application_cancels_them() {
    for database in [get_lab().postgres, get_lab().mysql] {
        let mapping = build_mapping("events", "", "start = \"all\"\nattempts = 1000\nkeep_sent = \"1h\"");
        let mut fixture = OutboxFixture::new_topic(BrokerFixture::connect_shared("rabbitmq"), database, &mapping);
        let charset = if fixture.is_postgres() { "" } else { "CHARSET utf8mb4" };
        fixture.run_sql(&format!(
            "CREATE TABLE events (id VARCHAR(300) UNIQUE, topic TEXT, body TEXT, status INT) {charset}"
        ));
        let long_id = "x".repeat(300);
        fixture.run_sql(&format!(
            "INSERT INTO events VALUES (NULL, 'TOPIC-new', 'no id', 0), ('', 'TOPIC-new', 'empty', 0), \
             ('it''s {{1}}, 订单?', 'TOPIC-new', REPEAT('p', 9000), 0), ('{long_id}', 'TOPIC-new', 'long', 0), \
             ('cancelled', 'TOPIC-new', 'x', 0), ('deleted', 'TOPIC-new', 'x', 0), ('failed', 'TOPIC-new', 'x', 0)"
        ));
        fixture.instance.run_cli(&["outbox", "init", "shop"]).assert_success();
        fixture.instance.start();
        fixture.wait_for_status(json!({"retrying": 6}));
        fixture.run_sql(
            "UPDATE events SET status = 9 WHERE id = 'cancelled'; UPDATE events SET status = 2 WHERE id = 'failed'",
        );
        fixture.run_sql("DELETE FROM events WHERE id = 'deleted'");
        fixture.wait_for_status(json!({"retrying": 3}));
        let topic = format!("{}-new", fixture.name);
        fixture.broker.create_topic(&topic);
        fixture.wait_for_rows("SELECT status FROM events ORDER BY status", "0 1 1 1 2 9");
        let messages = fixture.broker.read_messages(&topic, 3);
        let row_ids = Vec::from_iter(messages.iter().map(|message| &message["properties"]["mqwarden-row-id"]));
        assert!(row_ids.contains(&&json!("it's {1}, 订单?")), "{row_ids:?}");
        assert!(row_ids.contains(&&json!(long_id)), "{row_ids:?}");
        // `keep_sent` retains only the three rows that were sent.
        fixture.wait_for_rows("SELECT COUNT(*) FROM mqwarden_shelf", "3");
    }
}

#[test]
fn rows_that_are_cancelled_during_broker_outage_are_not_sent() {
    let mapping = build_mapping("events", ", key = \"topic\"", "start = \"all\"");
    let mut fixture = OutboxFixture::new_topic(BrokerFixture::connect_shared("rabbitmq"), get_lab().postgres, "");
    let proxy = FaultProxy::start(get_lab().amqp).unwrap();
    proxy.set_disconnected(true);
    let format_url = |port: u16| format!("amqp://127.0.0.1:{port}");
    fixture
        .instance
        .write_config(&fixture.format_config(&mapping).replace(&format_url(get_lab().amqp), &format_url(proxy.port)));
    fixture.run_sql(
        "CREATE TABLE events (id INT PRIMARY KEY, topic TEXT, body TEXT, status INT); \
         INSERT INTO events SELECT n, 'TOPIC', n, 0 FROM generate_series(1, 5) n",
    );
    fixture.instance.run_cli(&["outbox", "init", "shop"]).assert_success();
    fixture.instance.start();
    wait_until(
        || fixture.instance.read_log(),
        |log| log.lines().any(|line| line.contains("WARN") && line.contains("outbox=shop")),
    );
    fixture.run_sql("UPDATE events SET status = 9 WHERE id = 2; DELETE FROM events WHERE id = 4");
    proxy.set_disconnected(false);
    fixture.wait_for_rows("SELECT status FROM events ORDER BY id", "1 9 1 1");
    assert_eq!(get_bodies(&fixture.read_in_order(3)), ["1", "3", "5"]);
}

#[test]
fn store_rows_with_undecodable_text_or_times_do_not_block_table() {
    for database in [get_lab().postgres, get_lab().mysql] {
        let mut fixture = OutboxFixture::new_topic(BrokerFixture::connect_shared("rabbitmq"), database, "");
        let insert = "INSERT INTO mqwarden_outbox (topic, tag, created_at, payload) VALUES";
        if fixture.is_postgres() {
            database.run_sql(None, &format!("DROP DATABASE {}", fixture.name)).unwrap();
            database.create(&format!("{} ENCODING 'SQL_ASCII' TEMPLATE template0", fixture.name)).unwrap();
        }
        fixture.instance.run_cli(&["outbox", "init", "shop"]).assert_success();
        fixture.run_sql(&if fixture.is_postgres() {
            format!("{insert} ('TOPIC', E'\\xff', now(), 'bad'), ('TOPIC', NULL, 'infinity', 'good')")
        } else {
            // MariaDB and MySQL 5.7 accept an encoded surrogate as valid utf8mb4. MySQL 8 stores an empty string.
            format!("SET sql_mode = ''; {insert} ('TOPIC', x'eda080', now(), 'bad'), ('TOPIC', NULL, 0, 'good')")
        });
        let is_tag_discarded = !fixture.is_postgres() && get_lab().versions.mysql.starts_with("8.");
        if is_tag_discarded {
            fixture.wait_for_rows("SELECT LENGTH(tag) FROM mqwarden_outbox WHERE tag IS NOT NULL", "0");
        }
        fixture.instance.start();
        fixture.wait_for_rows("SELECT COUNT(*) FROM mqwarden_outbox", "0");
        if is_tag_discarded {
            assert_eq!(get_bodies(&fixture.read_messages(2)), ["bad", "good"]);
            continue;
        }
        assert_eq!(get_bodies(&fixture.read_messages(1)), ["good"]);
        assert_matches_json(&json!(fixture.list_dead_letters()), json!([{"reason": "~tag column is not valid UTF-8"}]));
    }
}

#[test]
fn store_row_that_is_deleted_before_its_payload_is_read_is_not_queued() {
    for database in [get_lab().postgres, get_lab().mysql] {
        let mut fixture =
            OutboxFixture::start(BrokerFixture::connect_shared("rabbitmq"), database, "max_message_size = 100");
        fixture.insert_rows("('TOPIC', NULL, 'first')");
        fixture.wait_for_rows("SELECT COUNT(*) FROM mqwarden_outbox", "0");
        // Without the retry queue's table, the relay keeps two oversized rows in memory, with their payloads unread.
        fixture.run_sql("ALTER TABLE mqwarden_shelf RENAME TO hidden_shelf");
        let payload = "x".repeat(20_000);
        fixture.insert_rows(&format!("('TOPIC', NULL, '{payload}'), ('TOPIC', NULL, 'y{payload}')"));
        wait_until(
            || fixture.instance.read_log(),
            |log| log.lines().any(|line| line.contains("outbox=shop") && line.contains("mqwarden_shelf")),
        );
        fixture.run_sql("DELETE FROM mqwarden_outbox WHERE LENGTH(payload) = 20000");
        fixture.run_sql("ALTER TABLE hidden_shelf RENAME TO mqwarden_shelf");
        fixture.wait_for_rows("SELECT LENGTH(payload) FROM mqwarden_shelf", "20001");
        assert_eq!(get_bodies(&fixture.read_messages(1)), ["first"]);
    }
}
