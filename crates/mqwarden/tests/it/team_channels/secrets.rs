//! The encryption of a channel's secrets, and the hosts to which it may send.

use super::*;

const SECOND_KEY: &str = "second-key-0123456789-0123456789-0123456789";

#[test]
fn secrets_are_write_only_and_stay_with_their_host() {
    let [chat, other_chat] = [(); 2].map(|()| MockDingTalk::start());
    let policy = format_policy(FIRST_KEY, &[chat.port, other_chat.port]);
    let mut instance = InstanceFixture::start_new(&format!("{ADMIN_CONFIG}{policy}"));
    let mut outputs = vec![instance.call_admin_api("POST", "team-channels", build_robot_request(chat.port))];
    let change = json!({"kind": "dingtalk", "url": "", "keyword": KEYWORD, "owners": ["order-*", "pay-*"]});
    outputs.push(instance.call_admin_api("PUT", "team-channels/orders", change.clone()));
    assert_matches_json(&outputs[1], json!({"secrets": ["secret", "url"], "owners": ["order-*", "pay-*"]}));
    assert_test_is_sent(&instance, ADMIN_TOKEN, "orders");
    for (fields, expected_errors) in [
        (
            json!({"url": format_robot_url(other_chat.port)}),
            json!([{"field": "secret", "message": "~host has changed"}]),
        ),
        (json!({"kind": "feishu"}), json!([{"field": "secret"}, {"field": "url", "message": "~kind has changed"}])),
        (json!({"url": format!("robot/send?access_token={TOKEN}")}), json!([{"field": "url"}])),
    ] {
        let request = merge_objects(change.clone(), fields);
        let (_, response) = instance.call_api(ADMIN_TOKEN, "PUT", "team-channels/orders", request);
        assert_matches_json(&response["error"]["fields"], expected_errors);
        outputs.push(response);
    }

    // The mock's error response echoes the URL.
    chat.lock_state().injected_errors.push(310000);
    outputs.push(instance.call_admin_api("POST", "channels/test", json!({"to": "orders"})));
    outputs
        .extend(["channels", "team-channels", "audit"].map(|path| instance.call_admin_api("GET", path, Value::Null)));
    assert_contains_all(&json!(outputs).to_string(), &["310000", "channel.create", "channel.update"]);
    instance.stop();
    instance.run_cli(&["store", "copy", "sqlite://mqwarden.db", "sqlite://backup.db"]).assert_success();
    let read_file = |name| String::from_utf8_lossy(&std::fs::read(instance.get_path(name)).unwrap()).into_owned();
    let texts = [json!(outputs).to_string(), read_file("log"), read_file("mqwarden.db"), read_file("backup.db")];
    assert_contains_all(&texts[3], &["encrypted_secrets"]);
    for (index, text) in texts.iter().enumerate() {
        assert!([TOKEN, SECRET, FIRST_KEY].iter().all(|secret| !text.contains(secret)), "text {index} has a secret");
    }
    assert_eq!(other_chat.lock_state().request_targets, [""; 0]);
}

#[test]
#[ignore = "waits for a channel's incident to open and close"]
fn wrong_key_loses_no_notification_and_key_can_be_rotated() {
    let [chat, file_chat] = [(); 2].map(|()| MockDingTalk::start());
    let first_policy = format_policy(FIRST_KEY, &[chat.port]);
    let second_policy = format_policy(SECOND_KEY, &[chat.port]);
    let mut instance = InstanceFixture::start_new(&format!("{ADMIN_CONFIG}{first_policy}"));
    instance.call_admin_api("POST", "team-channels", build_robot_request(chat.port));
    instance.call_admin_api("POST", "rules", json!({"groups": "order-*", "notify": "orders"}));
    let get_channel = |instance: &InstanceFixture| instance.call_admin_api("GET", "team-channels/orders", Value::Null);

    instance.stop();
    let cluster = format_unreachable_cluster("trade");
    instance.write_config(&format!("{ADMIN_CONFIG}{cluster}"));
    instance.start();
    assert_matches_json(&get_channel(&instance), json!({"error": "~no key"}));
    instance.wait_for_metric("mqwarden_notices_pending", &["orders"], 1.0);
    let config = format!("{ADMIN_CONFIG}notify = \"ops\"\n{cluster}{}", file_chat.format_section("ops"));
    instance.reload_config(&format!("{config}{second_policy}"));
    file_chat.wait_for_messages("[Alert] cannot send: Channel orders", 1);
    assert_contains_all(&instance.read_log(), &["a team's channel cannot send", "cannot be decrypted"]);
    let channels = instance.call_admin_api("GET", "channels", Value::Null);
    assert_matches_json(&channels["items"][1], json!({"failing": true, "last_error": "~cannot be decrypted"}));
    assert_eq!(chat.lock_state().request_targets, [""; 0]);

    instance.reload_config(&format!("{config}{second_policy}previous_secret_key = {FIRST_KEY:?}\n"));
    chat.wait_for_messages("--cluster trade", 1);
    file_chat.wait_for_messages("[Resolved] can send again: Channel orders", 1);
    assert_matches_json(&get_channel(&instance), json!({"error": null, "uses_previous_key": true}));
    let editor = instance.create_token("editor", "*");
    assert_eq!(instance.call_api(&editor, "POST", "channels/reencrypt", Value::Null).0, 403);
    assert_eq!(
        [(); 2].map(|()| instance.call_admin_api("POST", "channels/reencrypt", Value::Null)["count"].take()),
        [1, 0]
    );
    instance.reload_config(&format!("{config}{second_policy}"));
    assert_test_is_sent(&instance, ADMIN_TOKEN, "orders");
}

#[test]
fn host_is_checked_at_save_and_at_send() {
    let [chat, refused_chat] = [(); 2].map(|()| MockDingTalk::start());
    let config = format!("{ADMIN_CONFIG}{}", format_policy(FIRST_KEY, &[chat.port]));
    let instance = InstanceFixture::start_new(&config);
    let allowed_url = format_robot_url(chat.port);
    for url in [
        format_robot_url(refused_chat.port),
        allowed_url.replace("http://", "http://user:password@"),
        allowed_url.replace("http://", "https://"),
        format_robot_url(refused_chat.port).replace("http://", &format!("http://127.0.0.1:{}@", chat.port)),
    ] {
        let request = merge_objects(build_robot_request(chat.port), json!({"url": url}));
        let (_, response) = instance.call_api(ADMIN_TOKEN, "POST", "team-channels", request);
        assert_matches_json(&response, json!({"error": {"fields": [{"field": "url"}]}}));
        assert!(!response.to_string().contains(TOKEN), "{response}");
    }
    instance.call_admin_api("POST", "team-channels", build_robot_request(chat.port));
    instance.call_admin_api("POST", "rules", json!({"groups": "order-*", "notify": "orders"}));

    instance.reload_config(&format!(
        "{ADMIN_CONFIG}{}{}",
        format_policy(FIRST_KEY, &[]),
        format_unreachable_cluster("trade")
    ));
    instance.wait_for_metric("mqwarden_notices_pending", &["orders"], 1.0);
    let (_, response) = instance.call_api(ADMIN_TOKEN, "POST", "channels/test", json!({"to": "orders"}));
    assert_matches_json(&response, json!({"error": {"message": "~is not an allowed host"}}));
    instance.wait_for_scans("trade", 3);
    assert!([&chat, &refused_chat].iter().all(|chat| chat.lock_state().request_targets.is_empty()));
    instance.reload_config(&config);
    chat.wait_for_messages("--cluster trade", 1);
}

#[test]
fn redirect_is_not_followed() {
    let target_chat = MockDingTalk::start();
    let port = find_free_port();
    let server = tiny_http::Server::http(("127.0.0.1", port)).unwrap();
    let location = tiny_http::Header::from_bytes("location", format_robot_url(target_chat.port)).unwrap();
    let responder = std::thread::spawn(move || {
        let request = server.recv_timeout(WAIT_TIMEOUT).unwrap().unwrap();
        request.respond(tiny_http::Response::empty(307).with_header(location)).unwrap();
    });
    let instance = InstanceFixture::start_new(&format!("{ADMIN_CONFIG}{}", format_policy(FIRST_KEY, &[port])));
    instance.call_admin_api("POST", "team-channels", build_robot_request(port));
    let response = instance.call_admin_api("POST", "channels/test", json!({"to": "orders"}));
    assert_matches_json(&response, json!({"items": [{"sent": false, "answer": "~HTTP 307"}]}));
    responder.join().unwrap();
    assert_eq!(target_chat.lock_state().request_targets, [""; 0]);
}
