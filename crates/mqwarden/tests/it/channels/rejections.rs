//! A rejected batch is split and resent, and a parked notification can be retried.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use mqwarden_lab::Endpoint;

use crate::support::*;

const GROUP_COUNT: usize = 12;
const MAX_BATCH_SIZE: usize = 4;

fn parse_notifications(body: &str) -> Vec<Value> {
    serde_json::from_str::<Value>(body).unwrap()["notices"].as_array().unwrap().clone()
}

#[test]
fn only_rejected_notification_is_parked_and_retry_preserves_order() {
    let mut groups = GroupSetFixture::new(GROUP_COUNT);
    let rejected_group = groups.names[5].clone();
    let is_rejecting = Arc::new(AtomicBool::new(true));
    let webhook = Endpoint::start({
        let rejected_alert = json!({"group": rejected_group, "event": "opened"});
        let is_rejecting = is_rejecting.clone();
        move |body| match parse_notifications(body) {
            notifications if notifications.len() > MAX_BATCH_SIZE => 413,
            notifications
                if is_rejecting.load(Relaxed)
                    && notifications.iter().any(|notification| matches_json(notification, &rejected_alert)) =>
            {
                422
            }
            _ => 200,
        }
    })
    .unwrap();
    let list_events = |group: &str| {
        let notifications =
            webhook.get_accepted_requests().into_iter().flat_map(|request| parse_notifications(&request.body));
        Vec::from_iter(
            notifications
                .filter(|notification| notification["group"] == group)
                .map(|notification| notification["event"].clone()),
        )
    };
    let chat = MockDingTalk::start();
    chat.lock_state().injected_errors = vec![430102, 430102];
    groups.commit_offsets(0..GROUP_COUNT, 0);
    let sections =
        format!("[channels.hook]\nkind = \"webhook\"\nurl = \"{}\"\n{}", webhook.url, chat.format_section("ops"));
    let instance = InstanceFixture::start_new(&format!(
        "{ADMIN_CONFIG}{}",
        groups.format_config(&sections, "notify = [\"hook\", \"ops\"]")
    ));

    for group in groups.names.iter().filter(|group| **group != rejected_group) {
        wait_until(|| list_events(group), |events| *events == ["opened"]);
    }
    instance.wait_for_metric("mqwarden_notices_parked", &["hook"], 1.0);
    wait_until(|| chat.find_messages("").concat(), |text| groups.names.iter().all(|group| text.contains(group)));
    assert_matches_json(
        &instance.call_admin_api("GET", "channels", Value::Null),
        json!({"items": [{"name": "hook", "parked": 1}, {"name": "ops", "parked": 0}]}),
    );

    groups.commit_offsets(5..6, 10);
    wait_until(|| list_events(&rejected_group), |events| *events == ["resolved"]);
    instance.wait_for_metric("mqwarden_notices_pending", &["hook"], 0.0);
    // The webhook still rejects the alert, so it is parked again.
    assert_eq!(instance.call_admin_api("POST", "channels/retry", json!({"to": "hook"})), json!({"count": 1}));
    wait_until(|| list_events(&rejected_group), |events| *events == ["resolved", "resolved"]);
    instance.wait_for_metric("mqwarden_notices_pending", &["hook"], 0.0);

    is_rejecting.store(false, Relaxed);
    assert_contains_all(
        &instance.run_cli(&["notify", "hook", "--retry-parked"]).assert_success(),
        &["1 parked notice(s) queued again"],
    );
    wait_until(|| list_events(&rejected_group), |events| *events == ["resolved", "resolved", "opened", "resolved"]);
    instance.wait_for_metric("mqwarden_notices_parked", &["hook"], 0.0);
    assert_eq!(instance.call_api(ADMIN_TOKEN, "POST", "channels/retry", json!({"to": "absent"})).0, 422);
}
