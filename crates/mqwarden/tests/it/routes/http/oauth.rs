//! OAuth 2.0 client credentials.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use mqwarden_lab::keycloak::{Keycloak, build_service_client};

use super::*;

const CLIENT_SECRET: &str = "secret-of-the-client";

fn format_target(url: &str, token_url: &str, client_secret: &str) -> String {
    format!(
        "url = \"{url}\"\n[routes.hook.to.oauth]\ntoken_url = \"{token_url}\"\nclient_id = \"hook\"\n\
         client_secret = \"{client_secret}\"\n"
    )
}

#[derive(Default)]
struct IssuerState {
    is_down: bool,
    issued_count: usize,
    /// The `Authorization` header that the endpoint accepts.
    valid_header: Option<String>,
}

#[test]
fn revoked_token_is_replaced_once_and_an_issuer_outage_uses_no_attempts() {
    let state = Arc::new(Mutex::new(IssuerState::default()));
    let [issuer_state, endpoint_state] = [state.clone(), state.clone()];
    let issuer = HttpServer::start(move |request| {
        let mut state = issuer_state.lock().unwrap();
        if state.is_down {
            return Reply::Status(503);
        }
        if request.get_header("authorization") != format!("Basic {}", STANDARD.encode(format!("hook:{CLIENT_SECRET}")))
        {
            return Reply::Body(401, json!({"error": "invalid_client"}).to_string());
        }
        state.issued_count += 1;
        let token = format!("secret-token-{}", state.issued_count);
        state.valid_header = Some(format!("Bearer {token}"));
        Reply::Body(200, json!({"access_token": token, "expires_in": 3600}).to_string())
    });
    let endpoint = HttpServer::start(move |request| {
        let is_valid = endpoint_state.lock().unwrap().valid_header.as_ref() == request.headers.get("authorization");
        Reply::Status(if is_valid { 200 } else { 401 })
    });
    let mut broker = create_kafka_topic();
    broker.call("publish", json!({"count": 20, "keys": 20}));
    let mut instance =
        InstanceFixture::new(&format_config(&broker, &format_target(&endpoint.url, &issuer.url, "wrong")));
    assert_connection_check_fails(&instance, &["invalid_client", "`to.oauth.client_secret`"]);
    instance.start();
    instance.wait_for_route("hook", json!({"read": 20, "error": "~invalid_client"}));
    assert!(endpoint.list_requests().is_empty());

    let target = format_target(&endpoint.url, &issuer.url, CLIENT_SECRET) + "scope = \"orders:write\"";
    instance.write_config(&format_config(&broker, &target));
    instance.wait_for_route("hook", json!({"delivered": 20, "error": null}));
    assert_eq!(issuer.list_requests().last().unwrap().body, "grant_type=client_credentials&scope=orders%3Awrite");

    state.lock().unwrap().valid_header = None;
    broker.call("publish", json!({"from": 20, "count": 20, "keys": 20}));
    instance.wait_for_route("hook", json!({"delivered": 40, "error": null}));
    assert_eq!(state.lock().unwrap().issued_count, 2);

    *state.lock().unwrap() = IssuerState { is_down: true, issued_count: 2, valid_header: None };
    broker.call("publish", json!({"from": 40, "count": 2, "keys": 20}));
    instance.wait_for_route("hook", json!({"error": "~token endpoint returned HTTP 503"}));
    state.lock().unwrap().is_down = false;
    instance.wait_for_route("hook", json!({"delivered": 42, "failed": 0, "dead": 0, "error": null}));
    assert!(endpoint.list_requests().iter().all(|request| request.get_header("mqwarden-attempt") == "1"));
    assert!(!instance.read_log().contains("secret-"));
}

#[test]
#[ignore = "waits until the rejected token is 10 s old"]
fn token_rejected_with_403_is_renewed_early() {
    let issued_count = Mutex::new(0);
    let issuer = HttpServer::start(move |_| {
        let mut issued_count = issued_count.lock().unwrap();
        *issued_count += 1;
        let token = format!("token-{issued_count}");
        Reply::Body(200, json!({"access_token": token, "expires_in": 3600}).to_string())
    });
    let endpoint = HttpServer::start(|request| {
        Reply::Status(if request.get_header("authorization") == "Bearer token-1" { 403 } else { 200 })
    });
    let mut broker = create_kafka_topic();
    publish_keyed(&mut broker, &[("a", "first")]);
    let target = format_target(&endpoint.url, &issuer.url, CLIENT_SECRET);
    let instance = InstanceFixture::start_new(&format_config(&broker, &target));
    instance.wait_for_route("hook", json!({"delivered": 1, "failed": 0, "error": null}));
}

#[test]
#[ignore = "starts Keycloak, and outlasts several tokens"]
fn keycloak_tokens_are_renewed_before_they_expire() {
    let keycloak = Keycloak::start().unwrap();
    let mut resource_server = build_service_client("orders", CLIENT_SECRET, "orders", Duration::from_secs(60));
    resource_server["serviceAccountsEnabled"] = false.into();
    let clients = [build_service_client("hook", CLIENT_SECRET, "orders", Duration::from_secs(15)), resource_server];
    let representation = json!({"realm": "shop", "enabled": true, "clients": clients});
    let token_url = keycloak.import_representation(&representation).unwrap().token_url;
    let introspection_url = format!("{token_url}/introspect");
    let rejected_count = Arc::new(Mutex::new(0));
    let shared_count = rejected_count.clone();
    let endpoint = HttpServer::start(move |request| {
        let token = request.get_header("authorization").trim_start_matches("Bearer ");
        let form = [("client_id", "orders"), ("client_secret", CLIENT_SECRET), ("token", token)];
        let mut response = mqwarden_lab::build_http_client().post(&introspection_url).send_form(form).unwrap();
        let document: Value = serde_json::from_str(&response.body_mut().read_to_string().unwrap()).unwrap();
        let is_active = document["active"] == true;
        *shared_count.lock().unwrap() += usize::from(!is_active);
        Reply::Status(if is_active { 200 } else { 401 })
    });
    let mut broker = create_kafka_topic();
    let mut instance =
        InstanceFixture::new(&format_config(&broker, &format_target(&endpoint.url, &token_url, "wrong")));
    assert_connection_check_fails(&instance, &["HTTP 401", "`to.oauth.client_secret`"]);
    let target = format_target(&endpoint.url, &token_url, CLIENT_SECRET);
    instance.write_config(&format_config(&broker, &(target.clone() + "client_authentication = \"body\"")));
    instance.run_cli(&["check", "--connect"]).assert_success();
    instance.write_config(&format_config(&broker, &target));
    instance.start();

    let mut sent_count = 0;
    let send_and_count_tokens = || {
        broker.call("publish", json!({"from": sent_count, "count": 1}));
        sent_count += 1;
        let requests = endpoint.list_requests();
        HashSet::<&str>::from_iter(requests.iter().map(|request| request.get_header("authorization"))).len()
    };
    wait_until(send_and_count_tokens, |token_count| *token_count >= 5);
    instance.wait_for_route("hook", json!({"delivered": sent_count, "failed": 0, "error": null}));
    assert_eq!(*rejected_count.lock().unwrap(), 0);
}
