//! A database account that can read an outbox's rows but cannot delete or update them.

use super::*;

/// Returns the config with the account that has the same name as the database.
fn build_restricted_config(fixture: &OutboxFixture, settings: &str) -> String {
    let login = format!("://{}@", fixture.name);
    fixture.format_config(settings).replace("://lab@", &login).replace("://root@", &login)
}

#[test]
fn store_of_postgres_that_suppresses_deletes_stops_outbox() {
    let mut fixture = OutboxFixture::new_topic(BrokerFixture::connect_shared("rabbitmq"), get_lab().postgres, "");
    fixture.instance.run_cli(&["outbox", "init", "shop"]).assert_success();
    fixture.run_sql("CREATE ROLE TOPIC LOGIN; GRANT SELECT, INSERT, UPDATE ON ALL TABLES IN SCHEMA public TO TOPIC");
    fixture.instance.write_config(&build_restricted_config(&fixture, ""));
    let run_check = |fixture: &OutboxFixture| fixture.instance.run_cli(&["check", "--connect"]);
    run_check(&fixture).assert_failure(69, &["DELETE on table \"mqwarden_outbox\"", "privilege"]);
    fixture.run_sql("GRANT DELETE ON mqwarden_outbox TO TOPIC");
    run_check(&fixture).assert_failure(69, &["DELETE on table mqwarden_shelf"]);
    fixture.run_sql(
        "GRANT DELETE ON ALL TABLES IN SCHEMA public TO TOPIC; GRANT USAGE ON ALL SEQUENCES IN SCHEMA public TO TOPIC",
    );
    run_check(&fixture).assert_success();

    fixture.run_sql("ALTER TABLE mqwarden_outbox ENABLE ROW LEVEL SECURITY; CREATE POLICY reads ON mqwarden_outbox FOR SELECT USING (TRUE)");
    fixture.insert_rows("('TOPIC', 'k', 'once')");
    run_check(&fixture).assert_failure(69, &["row-level security", "DELETE"]);
    fixture.instance.start();
    fixture.wait_for_status(json!({"error": "~no policy that allows DELETE"}));

    fixture.run_sql("CREATE POLICY deletes ON mqwarden_outbox FOR DELETE USING (FALSE)");
    fixture.wait_for_status(json!({"error": "~DELETE~had no effect on 1 row"}));
    run_check(&fixture).assert_failure(69, &["had no effect"]);
    fixture.run_sql("ALTER POLICY deletes ON mqwarden_outbox USING (TRUE)");
    fixture.wait_for_status(json!({"error": null, "waiting": 0}));
    assert_eq!(get_bodies(&fixture.read_messages(1)), ["once"]);
}

#[test]
fn store_of_mysql_that_suppresses_updates_stops_outbox() {
    let mapping =
        "table = \"events\"\nstart = \"all\"\ncolumns = { payload = \"body\", topic = \"topic\", status = \"status\" }";
    let mut fixture = OutboxFixture::new_topic(BrokerFixture::connect_shared("rabbitmq"), get_lab().mysql, mapping);
    fixture.run_sql("CREATE TABLE events (id INT PRIMARY KEY, topic TEXT, body TEXT, status INT)");
    fixture.instance.run_cli(&["outbox", "init", "shop"]).assert_success();
    fixture.run_sql("CREATE USER TOPIC@'127.0.0.1'; GRANT SELECT, INSERT, DELETE ON TOPIC.* TO TOPIC@'127.0.0.1'");
    fixture.instance.write_config(&build_restricted_config(&fixture, mapping));
    fixture.instance.run_cli(&["check", "--connect"]).assert_failure(69, &["UPDATE on table `events`", "privilege"]);
    fixture.run_sql("GRANT UPDATE ON TOPIC.* TO TOPIC@'127.0.0.1'");
    fixture.instance.run_cli(&["check", "--connect"]).assert_success();

    fixture.run_sql("CREATE TRIGGER keep_status BEFORE UPDATE ON events FOR EACH ROW SET NEW.status = OLD.status");
    fixture.run_sql("INSERT INTO events VALUES (1, 'TOPIC', 'once', 0)");
    fixture.instance.start();
    fixture.wait_for_status(json!({"error": "~UPDATE~had no effect on 1 row"}));
    fixture.run_sql("DROP TRIGGER keep_status");
    fixture.wait_for_status(json!({"error": null, "waiting": 0}));
    assert_eq!(get_bodies(&fixture.read_messages(1)), ["once"]);
}
