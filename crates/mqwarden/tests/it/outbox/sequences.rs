//! `mqwarden-sequence`, for a consumer that discards each message whose sequence does not exceed the previous one.

use super::*;

/// Returns the bodies that such a consumer processes, for `messages` of one key.
fn apply_consumer_rule(messages: &[Value]) -> Vec<&str> {
    let mut last_sequence = 0;
    let mut processed = Vec::new();
    for message in messages {
        if message["properties"].get("mqwarden-sequence").is_some() {
            if get_sequence(message) <= last_sequence {
                continue;
            }
            last_sequence = get_sequence(message);
        }
        processed.push(message["body"].as_str().unwrap());
    }
    processed
}

fn insert_with_id(fixture: &OutboxFixture, id: u32) {
    fixture.run_sql(&format!(
        "INSERT INTO mqwarden_outbox (id, topic, message_key, payload) VALUES ({id}, 'TOPIC', 'k', 'r{id}')"
    ));
}

#[test]
fn store_sequence_is_monotonic_across_upgrade_late_commits_and_crash() {
    const FORMAT_1_BASE: u64 = 8_000_000_000_000_000;
    for database in [get_lab().postgres, get_lab().mysql] {
        let mut fixture = OutboxFixture::new_topic(BrokerFixture::connect_shared("rabbitmq"), database, "");
        fixture.instance.run_cli(&["outbox", "init", "shop"]).assert_success();
        let numbering =
            json!({"format": 1, "salt": 5, "base": FORMAT_1_BASE, "high": 70, "high_at": 1, "cutoff": null});
        fixture
            .run_sql(&format!("INSERT INTO mqwarden_values VALUES ('numbering:table:mqwarden_outbox', '{numbering}')"));
        fixture.instance.start();
        for id in [20, 10] {
            insert_with_id(&fixture, id);
            fixture.wait_for_rows("SELECT COUNT(*) FROM mqwarden_outbox", "0");
        }
        let messages = fixture.read_in_order(2);
        assert!(FORMAT_1_BASE + 70 < get_sequence(&messages[0]), "{messages:#?}");
        assert_eq!(apply_consumer_rule(&messages), ["r20", "r10"]);

        // Row 40 is sent and cannot be deleted. Rows 30 and 50 commit while no relay is running.
        fixture.run_sql(if fixture.is_postgres() {
            "CREATE FUNCTION skip_row() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'; \
             CREATE TRIGGER keep_rows BEFORE DELETE ON mqwarden_outbox FOR EACH ROW EXECUTE FUNCTION skip_row()"
        } else {
            "CREATE TRIGGER keep_rows BEFORE DELETE ON mqwarden_outbox FOR EACH ROW \
             SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = 'a trigger refuses DELETE'"
        });
        insert_with_id(&fixture, 40);
        fixture.wait_for_status(json!({"error": "~DELETE~trigger"}));
        fixture.instance.kill();
        fixture.run_sql(if fixture.is_postgres() {
            "DROP TRIGGER keep_rows ON mqwarden_outbox"
        } else {
            "DROP TRIGGER keep_rows"
        });
        fixture.run_sql("UPDATE mqwarden_leases SET expires_at = 0");
        insert_with_id(&fixture, 30);
        insert_with_id(&fixture, 50);
        fixture.instance.start();
        let messages = fixture.read_in_order(6);
        assert_eq!(get_bodies(&messages), ["r20", "r10", "r40", "r30", "r40", "r50"]);
        assert_eq!(messages[2]["properties"], messages[4]["properties"]);
        assert_eq!(apply_consumer_rule(&messages), ["r20", "r10", "r40", "r30", "r50"]);
    }
}

#[test]
fn store_sequence_of_mapped_table_is_monotonic_when_snowflake_ids_decrease() {
    const SNOWFLAKE: u64 = 2_140_000_000_000_000_000;
    let mapping =
        "table = \"events\"\ntopic = \"TOPIC\"\ncolumns = { payload = \"body\", key = \"k\", status = \"status\" }";
    for database in [get_lab().postgres, get_lab().mysql] {
        let mut fixture = OutboxFixture::new_topic(BrokerFixture::connect_shared("rabbitmq"), database, "");
        fixture.instance.write_config(&fixture.format_config(&mapping.replace("TOPIC", &fixture.name)));
        fixture.run_sql("CREATE TABLE events (id BIGINT PRIMARY KEY, k VARCHAR(9), body TEXT, status INT)");
        fixture.instance.run_cli(&["outbox", "init", "shop"]).assert_success();
        fixture.run_sql(r#"INSERT INTO mqwarden_values VALUES ('numbering:table:events', '{"format":1,"salt":5}')"#);
        fixture.run_sql(&format!("INSERT INTO events VALUES ({}, 'k', 'sent by format 1', 1)", SNOWFLAKE + 900));
        fixture.instance.start();
        for offset in [100, 50] {
            fixture.run_sql(&format!("INSERT INTO events VALUES ({}, 'k', 'r{offset}', 0)", SNOWFLAKE + offset));
            fixture.wait_for_rows("SELECT COUNT(*) FROM events WHERE status = 0", "0");
        }
        let messages = fixture.read_in_order(2);
        assert!(SNOWFLAKE + 900 < get_sequence(&messages[0]), "{messages:#?}");
        assert_eq!(apply_consumer_rule(&messages), ["r100", "r50"]);
        assert_eq!(messages[1]["properties"]["mqwarden-row-id"], (SNOWFLAKE + 50).to_string());
    }
}

#[test]
fn store_rows_with_random_ids_follow_order_column_across_pages() {
    const ROW_COUNT: usize = 2300;
    for (database, id_type) in [(get_lab().postgres, "UUID"), (get_lab().mysql, "BINARY(16)")] {
        let mut fixture = OutboxFixture::new_topic(BrokerFixture::connect_shared("rabbitmq"), database, "");
        let build_config = |fixture: &OutboxFixture, order: &str| {
            fixture.format_config(&format!(
                "table = \"events\"\ntopic = \"{}\"\nstart = \"all\"\nkeep_sent = \"1h\"\n\
                 columns = {{ payload = \"body\", key = \"k\", status = \"status\"{order} }}",
                fixture.name
            ))
        };
        fixture.run_sql(&format!(
            "CREATE TABLE events (id {id_type} PRIMARY KEY, k VARCHAR(9), body TEXT, status INT, \
             whole_seconds TIMESTAMP(0) NULL, inserted_at TIMESTAMP(6) NULL)"
        ));
        let get_id = |index: usize| {
            format!("{:032x}", (index as u128 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835))
        };
        let literal_prefix = if fixture.is_postgres() { "" } else { "x" };
        // Each time is shared by seven keys, so a page ends between rows with equal times. The last rows have none.
        let rows = Vec::from_iter((0..ROW_COUNT).map(|index| {
            let time =
                if index < ROW_COUNT - 3 { format!("'2027-01-01 00:00:00.{:06}'", index / 7) } else { "NULL".into() };
            let key = if index < ROW_COUNT - 3 { format!("'k{}'", index % 7) } else { "NULL".into() };
            format!("({literal_prefix}'{}', {key}, '{index:04}', 0, NULL, {time})", get_id(index))
        }));
        for chunk in rows.chunks(800) {
            fixture.run_sql(&format!("INSERT INTO events VALUES {}", chunk.join(",")));
        }
        fixture.instance.write_config(&build_config(&fixture, ""));
        fixture.instance.run_cli(&["outbox", "init", "shop"]).assert_success();
        fixture
            .instance
            .run_cli(&["check", "--connect"])
            .assert_failure(69, &["cannot order the rows", "`columns.order`"]);
        fixture.instance.write_config(&build_config(&fixture, ", order = \"whole_seconds\""));
        fixture.instance.run_cli(&["check", "--connect"]).assert_failure(69, &["no fractions of a second"]);
        fixture.instance.write_config(&build_config(&fixture, ", order = \"inserted_at\""));
        fixture.instance.start();
        fixture.wait_for_rows("SELECT COUNT(*) FROM events WHERE status = 0", "0");
        let messages = fixture.read_in_order(ROW_COUNT);
        for key in 0..7 {
            let key_messages =
                Vec::from_iter(messages.iter().filter(|message| message["key"] == format!("k{key}")).cloned());
            let expected = Vec::from_iter((key..ROW_COUNT - 3).step_by(7).map(|index| format!("{index:04}")));
            assert_eq!(apply_consumer_rule(&key_messages), expected);
        }

        let message = messages.iter().find(|message| message["body"] == "0005").unwrap();
        let row_id = message["properties"]["mqwarden-row-id"].as_str().unwrap();
        assert_eq!(row_id.replace('-', ""), get_id(5));
        assert_matches_json(
            &fixture.instance.call_admin_api("GET", &format!("outboxes/shop/messages?id={row_id}"), Value::Null)["items"],
            json!([{"state": "sent", "id": message["properties"]["mqwarden-id"]}]),
        );
    }
}
