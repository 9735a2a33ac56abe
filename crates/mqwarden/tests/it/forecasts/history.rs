//! What `max_producer_idle = "auto"` and a rule's preview derive from a history that was stored earlier.

use jiff::Timestamp;
use mqwarden_core::{
    history::{Point, TIERS},
    verdict::Verdict,
};
use mqwarden_store::{Location, Store};

use super::*;
use crate::console::start_signed_in_browser;

const DAY_SECONDS: i64 = 24 * 3600;

/// Stores 20 days of constant traffic for `group`. Its lag is 5,000 for an hour at 2, 3, 4 and 5 days ago, and no
/// message arrives for six hours at 6 days ago.
fn store_history(instance: &InstanceFixture, group: &str) {
    let now = Timestamp::now();
    let build_point = |age_seconds: i64| {
        let age_days = age_seconds / DAY_SECONDS;
        let has_backlog = (2..=5).contains(&age_days) && age_seconds % DAY_SECONDS < 3600;
        let is_idle = age_days == 6 && age_seconds % DAY_SECONDS < 6 * 3600;
        Point {
            verdict: Verdict::Ok,
            lag: Some(if has_backlog { 5000 } else { 0 }),
            age_seconds: Some(0),
            consume_rate: Some(1.0),
            produce_rate: Some(f32::from(!is_idle)),
            scan_count: 1,
        }
    };
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let store = Store::open(&Location::Sqlite(instance.get_path("history.db"))).await.unwrap();
        let lease = store.acquire_lease("test").await.unwrap().unwrap();
        for (tier_index, tier) in TIERS.iter().enumerate() {
            let ages = tier.get_retained_steps(now).map(|step| (step, now.as_second() - step * tier.step_seconds));
            let recent_ages = ages.filter(|(_, age_seconds)| *age_seconds < 20 * DAY_SECONDS);
            let points = Vec::from_iter(recent_ages.map(|(step, age_seconds)| (step, build_point(age_seconds))));
            store.add_history(&lease, "trade", tier_index, &[(group, &points[..])]).await.unwrap();
        }
        store.close().await;
    });
}

fn start_instance(groups: &GroupSetFixture) -> InstanceFixture {
    let cluster = groups.broker.target.format_section("trade");
    let mut instance = InstanceFixture::new(&format!("{ADMIN_CONFIG}store = \"sqlite://history.db\"\n{cluster}"));
    store_history(&instance, &groups.names[0]);
    instance.start();
    wait_for_api_group(&instance, groups.names.last().unwrap(), json!({"lag": 0}));
    instance
}

#[test]
fn auto_limit_and_preview_use_the_history_from_before_the_rule() {
    let groups = GroupSetFixture::new(2);
    let instance = start_instance(&groups);
    let preview = |mut rule: Value, expected: Value| {
        rule["groups"] = groups.names[0].clone().into();
        assert_matches_json(&instance.call_admin_api("POST", "rules/preview", rule)["replay"], expected);
    };
    preview(
        json!({"max_lag": 1000}),
        json!({"alert_count": 4, "summary": "This would have alerted 4 times in the last 7 days.", "sampled": false}),
    );
    preview(json!({"max_lag": 1000, "for": "3h"}), json!({"alert_count": 0}));
    preview(json!({"max_lag": 1000, "resolve_after": "30h"}), json!({"alert_count": 1}));
    preview(json!({"min_consumers": 1}), json!({"alert_count": 0, "not_replayed": ["min_consumers"]}));
    preview(json!({"max_producer_idle": "auto"}), json!({"alerts": [{"kind": "producer_idle"}]}));
    preview(json!({"max_producer_idle": "7h"}), json!({"alert_count": 0}));

    let pattern = format!("{}-*", groups.broker.name);
    let (status, response) =
        instance.call_api(ADMIN_TOKEN, "POST", "rules", json!({"groups": pattern, "max_producer_idle": "soon"}));
    assert_eq!(status, 422);
    assert_matches_json(
        &response["error"],
        json!({"fields": [{"field": "max_producer_idle", "message": "~\"auto\""}]}),
    );
    let fields = json!({"groups": pattern, "max_producer_idle": "auto", "min_time_to_expiry": "off"});
    assert_eq!(instance.call_admin_api("POST", "rules", fields.clone())["rule"], fields);
    let learning = json!({"producers": [{"auto": true, "learning": true}], "evidence": "~still learning"});
    wait_for_api_group(&instance, &groups.names[1], learning);
    instance.wait_for_scans("trade", 3);
    let group = wait_for_api_group(&instance, &groups.names[0], json!({"producers": [{"auto": true}]}));
    assert_matches_json(&group, json!({"producers": [{"learning": false}]}));
}

#[test]
#[ignore = "creates 520 groups"]
fn preview_of_many_groups_says_that_it_is_sampled() {
    let groups = GroupSetFixture::new(520);
    let instance = start_instance(&groups);
    let rule = json!({"groups": format!("{}-*", groups.broker.name), "max_lag": 1000});
    let get_preview = || instance.call_admin_api("POST", "rules/preview", rule.clone());
    let replay = wait_until(get_preview, |preview| preview["matching"] == 520)["replay"].take();
    assert!(replay["sampled"] == true && replay["replayed_groups"].as_u64().unwrap() <= 500, "{replay}");
    assert_contains_all(&replay["notes"].to_string(), &["of the 520 matching groups", "covers only"]);
}

#[test]
#[ignore = "starts a browser"]
fn console_shows_the_replay_and_saves_the_idle_limit() {
    let mut groups = GroupSetFixture::new(1);
    let instance = start_instance(&groups);
    groups.commit_offsets(0..1, 8);
    let group = wait_for_api_group(&instance, &groups.names[0], json!({"lag": 2, "expiry": {"state": "after"}}));
    let browser = start_signed_in_browser(&instance, "zh-CN");
    let wait_for_text = |selector: &str, expected: &str| {
        wait_until(|| browser.get_text(selector), |text| text.contains(expected));
    };
    browser.open(&instance.get_url(&format!("/group?cluster=trade&name={}", group["group"].as_str().unwrap())));
    wait_for_text(".stats", "积压过期");
    browser.fill("#rule [name=max_lag]", "1000");
    wait_for_text("#replay", "过去 7 天内，此规则会告警 4 次。");
    browser.fill("#rule [name=max_producer_idle]", "auto");
    wait_for_text("#replay", "会告警 5 次");
    if let Some(directory) = std::env::var_os("MQWARDEN_SCREENSHOTS") {
        browser.save_screenshot(&std::path::Path::new(&directory).join("replay.png")).unwrap();
    }
    browser.click("#save");
    wait_for_text("#settings", "最长无新消息时长\tauto");
}
