//! An outbox that is mapped to an application's existing `mq_message` table.

use super::*;

const MAPPING: &str = r#"table = "mq_message"
columns = { payload = "msg_data", topic = "exchange_name", tag = "routing_key", status = "status", attempts = "retry_times", retry_at = "next_retry_date_time" }
status = { pending = [0, 3], sent = 1, failed = 9 }
attempts = 2
"#;

fn format_shanghai_time(offset_seconds: i64) -> String {
    (jiff::Timestamp::now() + jiff::SignedDuration::from_secs(offset_seconds + 8 * 3600))
        .strftime("'%F %T'")
        .to_string()
}

#[test]
fn store_mapped_table_is_relayed_in_its_configured_time_zone() {
    for (database, id, time_type) in
        [(get_lab().mysql, "VARCHAR(36)", "DATETIME"), (get_lab().postgres, "BIGINT", "TIMESTAMP")]
    {
        let mut fixture = OutboxFixture::new_topic(BrokerFixture::connect_shared("rabbitmq"), database, MAPPING);
        let charset = if let Database::MySql(_) = database { "CHARSET gbk" } else { "" };
        fixture.run_sql(&format!(
            "CREATE TABLE mq_message (id {id} PRIMARY KEY, msg_data TEXT, exchange_name VARCHAR(99), routing_key VARCHAR(99), \
             status SMALLINT, retry_times INT, next_retry_date_time {time_type}) {charset}"
        ));
        let insert_row = |fixture: &OutboxFixture, id: u32, exchange: &str, status: u32, due_in_seconds: i64| {
            fixture.run_sql(&format!(
                "INSERT INTO mq_message VALUES ('{id}', '消息{id}', '{exchange}', 'r', {status}, 0, {})",
                format_shanghai_time(due_in_seconds)
            ))
        };
        insert_row(&fixture, 1, "TOPIC", 0, -86_400);
        insert_row(&fixture, 2, "TOPIC", 3, -60);
        insert_row(&fixture, 3, "TOPIC", 1, -60);
        fixture.instance.run_cli(&["outbox", "init", "shop"]).assert_success();
        fixture.instance.run_cli(&["check", "--connect"]).assert_failure(69, &["set `timezone`"]);
        let mapping_with_timezone = format!("{MAPPING}timezone = \"Asia/Shanghai\"\n");
        fixture.instance.write_config(&fixture.format_config(&mapping_with_timezone));
        fixture.instance.start();
        fixture.wait_for_status(json!({"error": "~2 pending row(s)~start = \"all\""}));
        fixture.instance.reload_config(&fixture.format_config(&format!(
            "{mapping_with_timezone}start = \"{}\"",
            format_shanghai_time(-3600).trim_matches('\'')
        )));
        assert_eq!(get_bodies(&fixture.read_messages(1)), ["消息2"]);

        // The `start` cutoff is stored. The application marks row 4 as sent before it is due, and row 7 between retries.
        fixture.instance.reload_config(
            &fixture.format_config(&mapping_with_timezone).replace("retry_after = \"1s\"", "retry_after = \"4s\""),
        );
        insert_row(&fixture, 4, "TOPIC", 0, 5);
        fixture.run_sql("UPDATE mq_message SET status = 1 WHERE id = '4'");
        for (id, exchange, due_in_seconds) in
            [(5, "TOPIC", 5), (6, "TOPIC-new", -1), (7, "TOPIC-new", -1), (10, "TOPIC", 3600)]
        {
            insert_row(&fixture, id, exchange, 0, due_in_seconds);
        }
        let retrying_count_query = format!(
            "SELECT COUNT(*) FROM mq_message WHERE retry_times = 1 AND next_retry_date_time BETWEEN {} AND {}",
            format_shanghai_time(1),
            format_shanghai_time(90)
        );
        wait_until(|| fixture.run_sql(&retrying_count_query), |count| count == "2");
        fixture.run_sql("UPDATE mq_message SET status = 1 WHERE id = '7'");
        fixture.wait_for_status(json!({"dead": 1, "waiting": 0}));
        let list_rows = |fixture: &OutboxFixture| {
            fixture
                .run_sql("SELECT CONCAT(id, ':', status, ':', retry_times) FROM mq_message ORDER BY msg_data")
                .replace('\n', " ")
        };
        wait_until(|| list_rows(&fixture), |rows| rows == "1:0:0 10:0:0 2:1:0 3:1:0 4:1:0 5:1:0 6:9:2 7:1:1");
        assert_eq!(get_bodies(&fixture.read_messages(2)), ["消息2", "消息5"]);
        let new_topic = format!("{}-new", fixture.name);
        fixture.broker.create_topic(&new_topic);
        fixture.instance.run_cli(&["dead", "retry", "shop", "--all"]).assert_success();
        assert_eq!(get_bodies(&fixture.broker.read_messages(&new_topic, 1)), ["消息6"]);
        wait_until(|| list_rows(&fixture), |rows| rows.contains("6:1:2"));
    }
}
