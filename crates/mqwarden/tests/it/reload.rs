//! Reloads that a changed file or `POST /-/reload` causes.

use std::{fs, os::unix::fs::symlink};

use crate::support::*;

/// Over two polls of the files.
const WATCH_DELAY: Duration = Duration::from_secs(3);

fn is_token_accepted(instance: &InstanceFixture, token: &str) -> bool {
    instance.call_api(token, "GET", "groups", Value::Null).0 == 200
}

fn post_reload(instance: &InstanceFixture, token: &str) -> (u16, String) {
    let request = mqwarden_lab::build_http_client().post(instance.get_url("/-/reload"));
    let mut response = request.header("authorization", format!("Bearer {token}")).send_empty().unwrap();
    (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
}

/// Publishes `files` as the kubelet does: it writes a new directory, and renames a symlink over `..data`.
fn publish_volume(instance: &InstanceFixture, revision: &str, files: &[(&str, &str)]) {
    fs::create_dir(instance.get_path(revision)).unwrap();
    for (name, content) in files {
        fs::write(instance.get_path(revision).join(name), content).unwrap();
    }
    symlink(revision, instance.get_path("..data_tmp")).unwrap();
    fs::rename(instance.get_path("..data_tmp"), instance.get_path("..data")).unwrap();
}

#[test]
fn changed_config_or_secret_file_is_reloaded_without_a_signal() {
    let mut instance = InstanceFixture::new("");
    let format_config =
        |token_file: &str| format!("listen = \"127.0.0.1:{}\"\nadmin_token_file = \"{token_file}\"\n", instance.port);
    let first_config = format_config("token");
    let second_config = format_config("late-token");
    publish_volume(&instance, "..1", &[("mqwarden.toml", &first_config), ("token", "first-admin-token")]);
    fs::remove_file(instance.get_path("mqwarden.toml")).unwrap();
    for name in ["mqwarden.toml", "token"] {
        symlink(format!("..data/{name}"), instance.get_path(name)).unwrap();
    }
    instance.start();

    publish_volume(&instance, "..2", &[("mqwarden.toml", &first_config), ("token", "other-admin-token")]);
    wait_until(|| is_token_accepted(&instance, "other-admin-token"), |is_accepted| *is_accepted);
    assert!(!is_token_accepted(&instance, "first-admin-token"));

    // Elapsed time is the input: the watcher sees the truncated file, and must leave it alone.
    fs::write(instance.get_path("mqwarden.toml"), "").unwrap();
    sleep(WATCH_DELAY);
    assert_eq!(instance.read_log().matches("reloaded").count(), 1, "{}", instance.read_log());

    // A rejected config is tried once, and again when the file that it lacks appears.
    fs::write(instance.get_path("mqwarden.toml"), second_config).unwrap();
    instance.wait_for_metric("mqwarden_config_last_reload_successful", &[], 0.0);
    assert!(is_token_accepted(&instance, "other-admin-token"));
    fs::write(instance.get_path("late-token"), "third-admin-token\r\n").unwrap();
    wait_until(|| is_token_accepted(&instance, "third-admin-token"), |is_accepted| *is_accepted);
    let log = instance.read_log();
    assert_eq!(log.matches("nothing has changed").count(), 1, "{log}");
    assert!(!log.contains("admin-token"), "{log}");
}

#[test]
fn only_an_admin_reloads_over_http_and_gets_the_errors() {
    let mut instance = InstanceFixture::new(ADMIN_CONFIG);
    instance.start_with(instance.build_command(&["serve", "--no-auto-reload"]));
    let editor_token = instance.create_token("editor", "*");
    let count_rules = || instance.call_admin_api("GET", "rules", Value::Null)["items"].as_array().unwrap().len();

    instance.write_config(&format!("{ADMIN_CONFIG}[[rules]]\ngroups = \"order-*\"\nmax_lagg = 1"));
    let (status, body) = post_reload(&instance, ADMIN_TOKEN);
    assert_eq!(status, 422);
    assert_contains_all(&body, &["mqwarden.toml:5", "did you mean"]);

    instance.write_config(&format!("{ADMIN_CONFIG}[[rules]]\ngroups = \"order-*\"\nmax_lag = 1"));
    assert_eq!(post_reload(&instance, "wrong-token").0, 401);
    assert_eq!(post_reload(&instance, &editor_token).0, 403);
    // Elapsed time is the input: a watcher would have reloaded by now.
    sleep(WATCH_DELAY);
    assert_eq!(count_rules(), 0);
    assert_eq!(post_reload(&instance, ADMIN_TOKEN), (200, "ok\n".into()));
    assert_eq!(count_rules(), 1);
    assert_matches_json(
        &instance.call_admin_api("GET", "audit", Value::Null)["items"][0],
        json!({"action": "config.reload", "changes": [{"field": "changed", "new": "rules"}]}),
    );
}

#[test]
#[ignore = "the incident opens after a minute"]
fn rejected_reload_is_an_incident_until_a_reload_succeeds() {
    let chat = MockDingTalk::start();
    let config = format!("{ADMIN_CONFIG}notify = [\"ops\"]\n{}", chat.format_section("ops"));
    let instance = InstanceFixture::start_new(&config);
    instance.reload_config(&format!("unknown_key = 1\n{config}"));
    assert_contains_all(&chat.wait_for_messages("[Alert]", 1)[0], &["rejected its changed config"]);
    instance.reload_config(&config);
    assert_contains_all(&chat.wait_for_messages("[Resolved]", 1)[0], &["has reloaded its config"]);
}
