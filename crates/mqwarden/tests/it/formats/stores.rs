//! Released stores and outbox tables, which the current binary must open and drain. The expected responses,
//! notifications and messages are the released binary's for the same fixtures, without their prose.

use mqwarden_lab::{Endpoint, databases::Database};
use mqwarden_store::{Location, Store};

use super::{database::TestDatabase, read_fixture, read_json_fixture, virtual_host::VirtualHost};
use crate::support::*;

/// A server that runs on a released store with the released config.
pub struct StoreFixture {
    pub instance: InstanceFixture,
    database: TestDatabase,
    virtual_host: VirtualHost,
    webhook: Endpoint,
    route_endpoint: Endpoint,
}

impl StoreFixture {
    /// Loads the store into a new database on `server`, or into a SQLite file if that is `None`.
    pub fn start(server: Option<Database>) -> Self {
        let mut instance = InstanceFixture::new("");
        let database = match server {
            Some(server) => TestDatabase::create_on(server),
            None => TestDatabase::Sqlite { path: instance.get_path("released.db") },
        };
        database.load_fixture("store");
        let virtual_host = VirtualHost::create();
        let webhook = Endpoint::start(|_| 200).unwrap();
        let route_endpoint = Endpoint::start(|_| 200).unwrap();
        let config = virtual_host
            .substitute_addresses(&read_fixture("store/config.toml"))
            .replace("{database_url}", &database.get_url())
            .replace("{webhook_url}", &webhook.url)
            .replace("{route_url}", &route_endpoint.url)
            .replace("{unused_port}", &find_free_port().to_string());
        instance.write_config(&format!("{ADMIN_CONFIG}{config}"));
        instance.start();
        Self { instance, database, virtual_host, webhook, route_endpoint }
    }

    fn assert_api_responses(&self) {
        for (path, expected) in read_json_fixture("store/responses.json").as_object().unwrap() {
            let get_response = || (path, expected, self.instance.call_api(ADMIN_TOKEN, "GET", path, Value::Null).1);
            wait_until(get_response, |(_, expected, response)| matches_json(response, expected));
        }
    }

    fn assert_credentials_are_accepted(&self) {
        let credentials = json!({"name": "用户", "password": "correct horse"});
        assert_eq!(self.instance.call_api("", "POST", "session", credentials).0, 204);
        assert_eq!(self.instance.call_api("fixture-token", "GET", "rules", Value::Null).0, 200);
        let request = mqwarden_lab::build_http_client().get(self.instance.get_url("/api/v1/rules"));
        assert_eq!(request.header("cookie", "mqwarden_session=fixture-session").call().unwrap().status(), 200);
    }

    fn assert_pending_notifications_are_sent(&self) {
        let list_notifications = || {
            let mut notifications = Vec::new();
            for request in self.webhook.get_accepted_requests() {
                let body: Value = serde_json::from_str(&request.body).unwrap();
                notifications.extend(body["notices"].as_array().unwrap().iter().cloned());
            }
            notifications
        };
        for expected in read_json_fixture("store/webhook.json").as_array().unwrap() {
            let find_notification =
                || list_notifications().into_iter().find(|notification| notification["id"] == expected["id"]);
            assert_matches_json(&wait_until(find_notification, Option::is_some).unwrap(), expected.clone());
        }
    }

    fn assert_route_is_drained(&self) {
        self.instance.run_cli(&["dead", "retry", "fruit", "--all"]).assert_success();
        let requests = wait_until(|| self.route_endpoint.get_accepted_requests(), |requests| requests.len() >= 3);
        let mut bodies = Vec::from_iter(requests.iter().map(|request| request.body.as_str()));
        assert_eq!(bodies.len(), 3, "{bodies:?}");
        bodies.retain(|body| *body != "retrying");
        assert_eq!(bodies, ["dead", "blocked"]);
    }
}

fn get_header<'a>(message: &'a Value, name: &str) -> Option<&'a str> {
    message["properties"]["headers"][name].as_str()
}

/// Asserts that `messages` are those in `expected`, in the same order for each key, with no lower sequence number.
fn assert_messages(mut messages: Vec<Value>, expected: &Value) {
    let get_sort_key = |message: &Value| match get_header(message, "mqwarden-key") {
        Some(key) => key.to_owned(),
        None => message["payload"].to_string(),
    };
    let mut expected = expected.as_array().unwrap().clone();
    expected.sort_by_key(get_sort_key);
    messages.sort_by_key(get_sort_key);
    assert_eq!(messages.len(), expected.len(), "{messages:#?}");
    for (message, mut expected_message) in messages.iter().zip(expected) {
        let parse_sequence =
            |message: &Value| get_header(message, "mqwarden-sequence").map(|text| text.parse::<u64>().unwrap());
        assert!(parse_sequence(message) >= parse_sequence(&expected_message), "{message}, expected {expected_message}");
        expected_message["properties"]["headers"].as_object_mut().unwrap().remove("mqwarden-sequence");
        assert_matches_json(message, expected_message);
    }
}

/// Asserts that the messages in `expected` arrive, and that those behind a dead letter wait for its redrive.
fn assert_outboxes_are_drained(
    instance: &InstanceFixture,
    virtual_host: &VirtualHost,
    outboxes: &[&str],
    expected: &Value,
) {
    let assert_phase = |phase: &str| {
        let message_count = expected[phase].as_array().unwrap().len();
        assert_messages(virtual_host.consume_messages(message_count), &expected[phase]);
    };
    assert_phase("before_redrive");
    for outbox in outboxes {
        instance.run_cli(&["dead", "retry", outbox, "--all"]).assert_success();
    }
    assert_phase("after_redrive");
    let drained = json!({"waiting": 0, "retrying": 0, "behind": 0, "delayed": 0, "dead": 0});
    let expected_status = json!({"items": vec![drained; outboxes.len()]});
    wait_until(
        || instance.call_admin_api("GET", "outboxes", Value::Null),
        |status| matches_json(status, &expected_status),
    );
    assert_eq!(virtual_host.consume_messages(0), Vec::<Value>::new());
}

fn assert_store_opens_and_drains(server: Option<Database>) {
    let fixture = StoreFixture::start(server);
    fixture.assert_api_responses();
    fixture.assert_credentials_are_accepted();
    fixture.assert_pending_notifications_are_sent();
    // The stored receipt must match this request: a different fingerprint is a conflict, a different name a duplicate.
    let repeated_request = ["send", "web", "sent", "--topic", "orders", "--key", "sent", "--header", "origin=east"];
    run_command(fixture.instance.build_command(&repeated_request).args(["--idempotency-key", "once"])).assert_success();
    let expected = read_json_fixture("store/messages.json");
    assert_outboxes_are_drained(&fixture.instance, &fixture.virtual_host, &["web"], &expected);
    fixture.assert_route_is_drained();
    assert!(fixture.database.read_value("sent:ops").is_string());
}

/// `shop` relays mqwarden's own table. `legacy` relays a mapped table, in which a stored cutoff excludes one row.
fn assert_outbox_tables_drain(server: Database, expected_messages_path: &str) {
    let database = TestDatabase::create_on(server);
    database.load_fixture("outbox");
    let numbering_names = ["numbering:table:mqwarden_outbox", "numbering:table:mq_message"];
    let released_numberings = numbering_names.map(|name| database.read_value(name));
    let virtual_host = VirtualHost::create();
    let config = virtual_host.substitute_addresses(&read_fixture("outbox/config.toml"));
    let instance =
        InstanceFixture::start_new(&format!("{ADMIN_CONFIG}{}", config.replace("{database_url}", &database.get_url())));

    assert_outboxes_are_drained(
        &instance,
        &virtual_host,
        &["shop", "legacy"],
        &read_json_fixture(expected_messages_path),
    );
    assert_eq!(database.execute("SELECT COUNT(*) FROM mqwarden_outbox"), "0");
    wait_until(|| database.execute("SELECT status FROM mq_message ORDER BY id"), |statuses| statuses == "0\n1\n1");
    for (name, released) in numbering_names.iter().zip(&released_numberings) {
        let current = database.read_value(name);
        for key in ["salt", "base", "high", "cutoff"] {
            assert_eq!(current[key], released[key], "{name}.{key}");
        }
    }
}

#[test]
fn sqlite_store_opens_and_drains() {
    assert_store_opens_and_drains(None);
}

#[test]
fn postgres_store_opens_and_drains() {
    assert_store_opens_and_drains(Some(get_lab().postgres));
}

#[test]
fn mysql_store_opens_and_drains() {
    assert_store_opens_and_drains(Some(get_lab().mysql));
}

#[test]
fn postgres_outbox_tables_drain() {
    assert_outbox_tables_drain(get_lab().postgres, "outbox/postgres-messages.json");
}

#[test]
fn mysql_outbox_tables_drain() {
    assert_outbox_tables_drain(get_lab().mysql, "outbox/mysql-messages.json");
}

/// Pins the chunk name, the hash of the group, the field order of a point and the index of every verdict.
#[tokio::test]
async fn binary_history_points_decode() {
    let directory = mqwarden_lab::create_temp_directory("released").unwrap();
    let path = directory.path().join("released.db");
    TestDatabase::Sqlite { path: path.clone() }.load_fixture("store");
    let store = Store::open(&Location::Sqlite(path)).await.unwrap();
    for tier_index in 0..3 {
        let points = store.get_history("trade", "billing", tier_index, 900_000..=900_059).await.unwrap();
        assert_matches_json(&json!(points), read_json_fixture("store/history.json"));
    }
    store.close().await;
}

/// A template can use every field of a webhook's notification except `id`.
#[test]
fn released_template_fields_are_defined() {
    let notifications = read_json_fixture("store/webhook.json");
    let field_names = notifications[0].as_object().unwrap().keys().filter(|name| *name != "id");
    let template = String::from_iter(field_names.map(|name| format!("{{{{ {name} }}}}")));
    let check_template = |template: &str| {
        let cluster = BrokerTarget::new("kafka", find_free_port()).format_section("events");
        InstanceFixture::new(&format!("{cluster}[templates]\nbody = \"{template}\"\n")).run_cli(&["check"])
    };
    check_template(&template).assert_success();
    check_template("{{ undefined_field }}").assert_failure(78, &["undefined"]);
}
