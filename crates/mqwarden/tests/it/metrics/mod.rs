//! `/metrics`: authorization, metric types, and queries through a real Prometheus.

mod exporters;

use crate::support::*;

const PUBLIC_URL: &str = "public_url = \"https://ops.example.com/mq\"\n";

/// Sends no credentials if `token` is empty.
fn get_status(url: &str, token: &str) -> u16 {
    let mut request = mqwarden_lab::build_http_client().get(url);
    if !token.is_empty() {
        request = request.header("authorization", format!("Bearer {token}"));
    }
    request.call().unwrap().status().as_u16()
}

fn create_token(instance: &InstanceFixture, name: &str, role: &str, scope: &str) -> String {
    let account = instance.call_admin_api("POST", "accounts", json!({"name": name, "role": role, "scope": scope}));
    account["token"].as_str().unwrap().to_owned()
}

#[test]
fn public_url_makes_metrics_require_token_that_works_during_database_outage() {
    let database_url = get_lab().postgres.create(&make_unique_name("s")).unwrap();
    let (login, address) = database_url.split_once("@127.0.0.1:").unwrap();
    let (port, database) = address.split_once('/').unwrap();
    let proxy = FaultProxy::start(port.parse().unwrap()).unwrap();
    let config = format!("{ADMIN_CONFIG}store = \"{login}@127.0.0.1:{}/{database}\"\n", proxy.port);
    let instance = InstanceFixture::start_new(&config);
    let scrape = |token: &str| get_status(&instance.get_url("/metrics"), token);
    assert_eq!(scrape(""), 200);

    instance.reload_config(&format!("{config}{PUBLIC_URL}"));
    for path in ["/metrics", "/mq/metrics"] {
        let (status, body) = instance.http_get(path);
        assert_eq!(status, 401, "{path}");
        assert_contains_all(&body, &["viewer token", "metrics_listen"]);
    }
    let viewer = create_token(&instance, "prometheus", "viewer", "");
    let revoked = create_token(&instance, "revoked", "viewer", "");
    let sender = create_token(&instance, "sender", "sender", "shop");
    assert_eq!([&viewer, &revoked, ADMIN_TOKEN, &sender, "wrong"].map(scrape), [200, 200, 200, 403, 401]);
    instance.call_admin_api("DELETE", "accounts/revoked", Value::Null);
    wait_until(|| scrape(&revoked), |status| *status == 401);

    proxy.set_disconnected(true);
    instance.wait_for_metric("mqwarden_store_up", &[], 0.0);
    assert_eq!([&viewer, &revoked].map(|token| scrape(token)), [200, 503]);
}

#[test]
fn metrics_listen_serves_only_metrics_and_health_and_needs_restart_to_change() {
    let port = find_free_port();
    let instance = InstanceFixture::start_new(&format!("{ADMIN_CONFIG}metrics_listen = \"127.0.0.1:{port}\"\n"));
    let get_metrics_status = |path: &str| get_status(&format!("http://127.0.0.1:{port}{path}"), "");
    assert_eq!(["/metrics", "/-/healthy", "/sign-in", "/api/v1/groups"].map(get_metrics_status), [200, 200, 404, 404]);
    assert_eq!(instance.http_get("/metrics").0, 401);
    instance.reload_config(ADMIN_CONFIG);
    assert_contains_all(&instance.read_log(), &["`metrics_listen` has changed", "nothing has changed"]);
    assert_eq!(instance.http_get("/metrics").0, 401);
}

#[test]
fn incidents_outside_clusters_are_counted_and_running_totals_are_counters() {
    let unreachable_cluster = BrokerTarget::new("kafka", find_free_port()).format_section("trade");
    let instance = InstanceFixture::start_new(&format!(
        "{ADMIN_CONFIG}{unreachable_cluster}[outboxes.shop]\ncluster = \"trade\"\n"
    ));
    for subject in ["jobs", "routes", "processes"] {
        instance.wait_for_metric("mqwarden_incidents_open", &[subject], 0.0);
    }
    instance.call_admin_api("POST", "jobs/backup/failure", Value::Null);
    instance.wait_for_metric("mqwarden_incidents_open", &["jobs"], 1.0);
    instance.call_admin_api("POST", "jobs/backup/success", Value::Null);
    instance.wait_for_metric("mqwarden_incidents_open", &["jobs"], 0.0);

    instance.wait_for_metric("mqwarden_flow_delivered", &["shop"], 0.0);
    let metrics = wait_until(|| instance.get_metrics(), |metrics| metrics.contains("# TYPE mqwarden_group_lost "));
    for name in ["delivered", "failed", "read", "skipped", "filter_seconds", "offset_gaps", "lost"] {
        assert_contains_all(&metrics, &[&format!("# TYPE mqwarden_flow_{name} counter\n")]);
    }
    assert_contains_all(&metrics, &["# TYPE mqwarden_group_lost counter\n", "# TYPE mqwarden_flow_retrying gauge\n"]);
}
