//! Redrives through the API: who may do what, and a background redrive that outlives its instance.

use mqwarden_lab::databases::Database;

use super::*;
use crate::rabbitmq::{call_management_api, create_vhost};

const REDRIVES_PATH: &str = "clusters/trade/redrives";
const PREVIEW_PATH: &str = "clusters/trade/redrives/preview";

fn format_config(fixture: &DeadLetterFixture, settings: &str, allow_writes: bool) -> String {
    format!("{ADMIN_CONFIG}{settings}{}allow_writes = {allow_writes}\n", fixture.broker.format_section("trade"))
}

#[track_caller]
fn wait_for_plan(instance: &InstanceFixture, request: &Value, count: usize) -> Value {
    let preview = || instance.call_api(ADMIN_TOKEN, "POST", PREVIEW_PATH, request.clone()).1;
    wait_until(preview, |plan| plan["count"] == count)
}

#[track_caller]
fn wait_for_redrive(instance: &InstanceFixture, redrive: &Value, predicate: impl Fn(&Value) -> bool) -> Value {
    wait_until(|| instance.call_admin_api("GET", &format!("{REDRIVES_PATH}/{}", redrive["id"]), Value::Null), predicate)
}

#[test]
fn kafka_redrive_is_authorized_pinned_cancelled_and_audited() {
    let mut fixture = DeadLetterFixture::new(BrokerFixture::connect_shared("kafka"));
    let group = fixture.group.clone();
    fixture.create_dead_letters(200);
    let instance = InstanceFixture::start_new(&format_config(&fixture, "", false));
    let viewer = instance.create_token("viewer", "");
    let owner = instance.create_token("editor", &group);
    let other_editor = instance.create_token("editor", "other-*");
    let listing_path = format!("clusters/trade/dead-letters?name={group}&limit=2");
    let call_get = |token: &str, path: &str| instance.call_api(token, "GET", path, Value::Null);
    let (_, listing) = wait_until(|| call_get(&owner, &listing_path), |(_, listing)| listing["count"] == 200);
    assert_matches_json(
        &listing,
        json!({"next": "2", "items": [{"key": "k0", "cause": "~1042 has secret-detail"}, {}]}),
    );

    let message_path = format!("clusters/trade/dead-letters/message?name={group}&id={}", list_ids(&listing)[0]);
    assert_eq!(call_get(&owner, &message_path).1["message"]["body"], format_body(0));
    let request = json!({"name": group, "action": "retry", "rate": 1});
    for token in [&viewer, &other_editor] {
        let (_, listing) = call_get(token, &listing_path);
        assert_matches_json(&listing, json!({"count": 200, "causes": [{"cause": "java.lang.IllegalStateException"}]}));
        assert!(!listing.to_string().contains("secret-detail") && !listing.to_string().contains("k0"), "{listing}");
        assert_eq!(call_get(token, &message_path).0, 403);
        assert_eq!(call_get(token, &format!("{listing_path}&filter=key%3D%27k0%27")).0, 403);
        assert_eq!(instance.call_api(token, "POST", PREVIEW_PATH, request.clone()).0, 403);
    }
    instance
        .run_through_server(&["dead", "drop", &group, "--all", "--cluster", "trade"])
        .assert_failure(69, &["allow_writes"]);

    instance.reload_config(&format_config(&fixture, "", true));
    let plan = wait_for_plan(&instance, &request, 200);
    let call_start = |token: &str, plan: &Value| instance.call_api(token, "POST", REDRIVES_PATH, plan.clone());
    assert_eq!(call_start(&viewer, &plan).0, 403);
    let mut edited_plan = plan.clone();
    edited_plan["sources"][0]["group"] = Value::Null;
    assert_eq!(call_start(&owner, &edited_plan).0, 409);
    edited_plan["request"]["to"] = "other-topic".into();
    assert_eq!(call_start(&owner, &edited_plan).0, 403);
    let range = &plan["sources"][0]["ranges"][0];
    let mut duplicate_range_plan = plan.clone();
    duplicate_range_plan["sources"][0]["ranges"] = json!([range, range]);
    assert_eq!(call_start(&owner, &duplicate_range_plan).0, 422);
    let (_, redrive) = call_start(&owner, &plan);
    assert_eq!(call_start(&owner, &plan).0, 409);
    wait_for_redrive(&instance, &redrive, |redrive| redrive["done_count"].as_u64() > Some(0));
    let cancel_path = format!("{REDRIVES_PATH}/{}/cancel", redrive["id"]);
    assert_eq!(instance.call_api(&other_editor, "POST", &cancel_path, json!({})).0, 403);
    assert_eq!(instance.call_api(&owner, "POST", &cancel_path, json!({})).0, 200);
    let cancelled = wait_for_redrive(&instance, &redrive, |redrive| redrive["state"] == "cancelled");
    let done_count = cancelled["done_count"].as_u64().unwrap() as usize;
    fixture.read_redriven_messages(done_count);

    // The drop does not cover what arrives after its preview.
    let drop_request = json!({"name": group, "action": "drop", "filter": "key <> 'secret-detail'"});
    let plan = wait_for_plan(&instance, &drop_request, 200 - done_count);
    fixture.send_kafka_dead_letters(1, &group, json!({}));
    wait_for_redrive(&instance, &call_start(&owner, &plan).1, |redrive| redrive["state"] == "finished");
    let overview = || instance.run_through_server(&["dead", "list"]).assert_success();
    wait_until(overview, |table| table.lines().any(|line| line.contains(&fixture.source) && line.contains(" 1 ")));
    let output =
        instance.run_through_server(&["dead", "retry", &group, "--all", "--cluster", "trade"]).assert_success();
    assert_contains_all(&output, &["1 of 1 dead letter(s) retried"]);

    let audit_log = instance.call_admin_api("GET", "audit", Value::Null).to_string();
    assert_contains_all(
        &audit_log,
        &["dead.retry", "offsets 0@0..200", "dead.cancel", "dead.drop", "finished: 1 done"],
    );
    assert!(!(audit_log + &instance.read_log()).contains("secret-detail"));
}

#[test]
fn rabbitmq_destination_is_authorized_with_its_vhost() {
    let mut broker = BrokerFixture::connect_shared("rabbitmq");
    let vhost = make_unique_name("v");
    create_vhost(&vhost);
    broker.call("create", json!({"vhost": vhost}));
    let name = format!("{vhost}/{}", broker.name);
    let instance =
        InstanceFixture::start_new(&format!("{ADMIN_CONFIG}{}allow_writes = true\n", broker.format_section("trade")));
    let [vhost_editor, queue_editor] =
        [format!("{vhost}/*"), format!("{name},payments")].map(|scope| instance.create_token("editor", &scope));
    let request = json!({"name": name, "action": "retry", "to": "payments"});
    let get_status = |token: &str| instance.call_api(token, "POST", PREVIEW_PATH, request.clone()).0;
    wait_until(|| get_status(&vhost_editor), |status| *status == 200);
    assert_eq!(get_status(&queue_editor), 403);
    call_management_api("DELETE", &format!("vhosts/{vhost}"), Value::Null);
}

/// Kills the instance that runs a redrive, and checks that another one completes it.
fn assert_another_instance_resumes(mut fixture: DeadLetterFixture, database: Database, actions: &[&str]) {
    const MESSAGE_COUNT: usize = 40;
    fixture.create_dead_letters(MESSAGE_COUNT);
    let store = format!("store = \"{}\"\n", database.create(&make_unique_name("store")).unwrap());
    let config = format_config(&fixture, &store, true);
    let mut instance = InstanceFixture::start_new(&config);
    for action in actions {
        let plan =
            wait_for_plan(&instance, &json!({"name": fixture.source, "action": action, "rate": 5}), MESSAGE_COUNT);
        let redrive = instance.call_admin_api("POST", REDRIVES_PATH, plan);
        if *action == "retry" {
            wait_for_redrive(&instance, &redrive, |redrive| redrive["done_count"].as_u64() > Some(0));
            instance.kill();
            instance = InstanceFixture::start_new(&config);
        }
        wait_for_redrive(&instance, &redrive, |redrive| redrive["state"] == "finished");
    }
    let messages = fixture.broker.call("read", json!({"count": MESSAGE_COUNT}));
    let mut bodies = Vec::from_iter(messages.as_array().unwrap().iter().map(|message| message["body"].to_string()));
    assert!(bodies.len() <= MESSAGE_COUNT + 2, "{bodies:?}");
    bodies.sort_unstable();
    bodies.dedup();
    assert_eq!(bodies.len(), MESSAGE_COUNT);
    let list = || instance.run_through_server(&["dead", "list", &fixture.source, "--cluster", "trade"]).stdout;
    wait_until(list, |output| output == "no dead letters\n");
}

#[test]
#[ignore = "waits for a lease to expire"]
fn kafka_redrive_resumes_on_another_instance_with_postgres() {
    assert_another_instance_resumes(
        DeadLetterFixture::new(BrokerFixture::connect_shared("kafka")),
        get_lab().postgres,
        &["retry"],
    );
}

#[test]
#[ignore = "waits for a lease to expire"]
fn rabbitmq_redrive_of_collected_messages_resumes_on_another_instance_with_mysql() {
    let fixture = DeadLetterFixture::new(BrokerFixture::connect_shared("rabbitmq"));
    assert_another_instance_resumes(fixture, get_lab().mysql, &["collect", "retry"]);
}
