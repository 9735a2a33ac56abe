use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::json;

use super::*;

const FIRST_KEY: &str = "first-key-0123456789-0123456789-0123456789";
const SECOND_KEY: &str = "second-key-0123456789-0123456789-0123456789";

fn build_policy(key: &str, allowed_hosts: &[&str]) -> TeamChannelPolicy {
    TeamChannelPolicy {
        key: SecretKey::parse(key).ok(),
        allowed_hosts: allowed_hosts.iter().map(|host| AllowedHost::parse(host).unwrap()).collect(),
        ..TeamChannelPolicy::default()
    }
}

fn build_edit(kind: &str, fields: Value) -> ChannelEdit {
    ChannelEdit {
        name: "orders".into(),
        kind: kind.into(),
        owners: Vec::new(),
        fields: serde_json::from_value(fields).unwrap(),
        removed_secrets: Vec::new(),
    }
}

fn is_allowed(url: &str) -> bool {
    let allowed_hosts = ["*.example.com", "hooks.example.org", "http://gateway.example.net:8080"];
    let allowed_hosts = allowed_hosts.map(|host| AllowedHost::parse(host).unwrap());
    Url::parse(url).is_ok_and(|url| hosts::check_url(&url, &["oapi.dingtalk.com"], &allowed_hosts).is_ok())
}

#[test]
fn url_must_be_on_an_allowed_host() {
    for url in [
        "https://oapi.dingtalk.com/robot/send",
        "https://OAPI.dingtalk.com:443/robot/send",
        "https://a.b.example.com/",
        "https://hooks.example.org/hook",
        "http://gateway.example.net:8080/hook",
    ] {
        assert!(is_allowed(url), "{url}");
    }
    for url in [
        "http://oapi.dingtalk.com/",
        "https://oapi.dingtalk.com:8443/",
        "https://user@oapi.dingtalk.com/",
        "https://:password@a.example.com/",
        "https://oapi.dingtalk.com@other.test/",
        "https://oapi.dingtalk.com.other.test/",
        "https://other.test/oapi.dingtalk.com",
        "https://other.test#.example.com",
        "https://other.test\\.example.com",
        "https://example.com/",
        "https://notexample.com/",
        "https://a.example.com:444/",
        "http://a.example.com/",
        "https://sub.hooks.example.org/",
        "http://gateway.example.net/",
        "https://127.0.0.1/",
    ] {
        assert!(!is_allowed(url), "{url}");
    }
}

#[test]
fn allowed_host_has_no_path_login_or_broad_wildcard() {
    for text in ["*", "*.com", "*.", "a.*.com", "*.example.com:8443", "example.com/hook", "me@example.com", "ftp://a"] {
        assert!(AllowedHost::parse(text).is_err(), "{text}");
    }
}

#[test]
fn every_kind_accepts_its_fields() {
    let policy = build_policy(FIRST_KEY, &["hooks.example.org"]);
    let samples = json!({
        "url": "https://hooks.example.org/hook", "secret": "signing-secret", "routing_key": "a".repeat(32),
        "keyword": "monitor", "at_users": "all", "to": "a@example.com, b@example.com",
    });
    for kind in CHANNEL_KINDS {
        let fields = kind.secret_fields.iter().chain(kind.plain_fields).map(|field| (*field, samples[*field].clone()));
        let stored = policy.apply_edit(&build_edit(kind.name, fields.collect()), None).unwrap();
        assert!(!matches!(policy.open_channel(&stored), Channel::Unusable(_)), "{}", kind.name);
    }
}

#[test]
fn only_listed_service_hosts_are_allowed_by_default() {
    let policy = build_policy(FIRST_KEY, &[]);
    let is_saved = |kind, fields| policy.apply_edit(&build_edit(kind, fields), None).is_ok();
    assert!(is_saved("slack", json!({"url": "https://hooks.slack.com/services/T/B/x"})));
    assert!(is_saved("pagerduty", json!({"routing_key": "a".repeat(32), "region": "eu"})));
    assert!(!is_saved("webhook", json!({"url": "https://hooks.slack.com/services/T/B/x"})));
    assert!(!is_saved("teams", json!({"url": "https://prod-01.westus.logic.azure.com/workflows/x"})));
    assert!(!is_saved("slack", json!({"url_file": "url.txt"})));
}

#[test]
fn empty_secret_is_retained_only_for_the_same_host_and_kind() {
    let policy = build_policy(FIRST_KEY, &["*.example.com"]);
    let fields = json!({"url": "https://a.example.com/first", "secret": "signing-secret"});
    let stored = policy.apply_edit(&build_edit("dingtalk", fields), None).unwrap();
    let apply = |edit: ChannelEdit| match policy.apply_edit(&edit, Some(&stored)) {
        Ok(changed) => Ok(Vec::from_iter(policy.decrypt_secrets(&changed).unwrap().into_values()).join(" ")),
        Err(errors) => Err(Vec::from_iter(errors.into_iter().map(|(field, _)| field)).join(" ")),
    };
    let build_url_edit = |url| build_edit("dingtalk", json!({"url": url, "secret": ""}));
    assert_eq!(apply(build_url_edit("")).unwrap(), "signing-secret https://a.example.com/first");
    assert_eq!(apply(build_url_edit("https://a.example.com/new")).unwrap(), "signing-secret https://a.example.com/new");
    assert_eq!(apply(build_url_edit("https://b.example.com/")).unwrap_err(), "secret");
    assert_eq!(apply(build_edit("webhook", json!({}))).unwrap_err(), "secret url");
    let removal = ChannelEdit { removed_secrets: vec!["secret".into()], ..build_url_edit("https://b.example.com/") };
    assert_eq!(apply(removal).unwrap(), "https://b.example.com/");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn secrets_decrypt_only_unaltered_with_their_key_and_name(secret in ".{0,60}", index in any::<prop::sample::Index>()) {
        let [key, other_key] = [FIRST_KEY, SECOND_KEY].map(|text| SecretKey::parse(text).unwrap());
        let secrets = Secrets::from([("url".to_owned(), secret)]);
        let encrypted = key.encrypt_secrets("orders", &secrets).unwrap();
        prop_assert_ne!(&key.encrypt_secrets("orders", &secrets).unwrap(), &encrypted);
        prop_assert_eq!(key.decrypt_secrets("orders", &encrypted), Some(secrets));
        prop_assert_eq!(key.decrypt_secrets("payments", &encrypted), None);
        prop_assert_eq!(other_key.decrypt_secrets("orders", &encrypted), None);
        // The last four Base64 characters may hold padding bits.
        let index = index.index(encrypted.len() - 4);
        let mut altered = encrypted.clone();
        altered.replace_range(index..=index, if &encrypted[index..=index] == "A" { "B" } else { "A" });
        prop_assert_eq!(key.decrypt_secrets("orders", &altered), None);
        prop_assert_eq!(key.decrypt_secrets("orders", &encrypted[..index]), None);
    }
}
