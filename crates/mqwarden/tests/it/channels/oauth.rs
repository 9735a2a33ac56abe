//! XOAUTH2, on a real SMTP server with a loopback token endpoint.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use mqwarden_lab::{Certificates, mail::SmtpServer};

use crate::support::*;

const USERNAME: &str = "alerts@example.com";
const CLIENT_SECRET: &str = "client~secret+0123";
const REFRESH_TOKEN: &str = "refresh-token-0123";
const ACCESS_TOKEN: &str = "access-token-0123";
const SCOPE: &str = "https://mail.example.com/.default";

/// Issues `ACCESS_TOKEN` for a valid grant, except that the first `revoked_token_count` tokens are revoked ones.
#[derive(Default)]
struct TokenIssuer {
    revoked_token_count: usize,
    grant_types: Vec<String>,
}

impl TokenIssuer {
    fn handle_request(&mut self, body: &str) -> (u16, Value) {
        let form: HashMap<String, String> = url::form_urlencoded::parse(body.as_bytes()).into_owned().collect();
        let get_field = |name: &str| form.get(name).map_or("", String::as_str);
        self.grant_types.push(get_field("grant_type").to_owned());
        let is_valid_grant = match get_field("grant_type") {
            "client_credentials" => get_field("scope") == SCOPE,
            "refresh_token" => get_field("refresh_token") == REFRESH_TOKEN,
            _ => false,
        };
        if !is_valid_grant || get_field("client_id") != "app" || get_field("client_secret") != CLIENT_SECRET {
            // The description echoes the request, so that the test can check its redaction.
            return (401, json!({"error": "invalid_client", "error_description": body}));
        }
        let token = if self.grant_types.len() <= self.revoked_token_count { "revoked-token" } else { ACCESS_TOKEN };
        (200, json!({"access_token": token, "token_type": "Bearer", "expires_in": 3599}))
    }
}

fn start_token_endpoint(issuer: Arc<Mutex<TokenIssuer>>) -> String {
    let server = tiny_http::Server::http("127.0.0.1:0").unwrap();
    let url = format!("http://{}/token", server.server_addr());
    std::thread::spawn(move || {
        for mut request in server.incoming_requests() {
            let body = std::io::read_to_string(request.as_reader()).unwrap();
            let (status, response) = issuer.lock().unwrap().handle_request(&body);
            request.respond(tiny_http::Response::from_string(response.to_string()).with_status_code(status)).ok();
        }
    });
    url
}

#[test]
fn smtp_authenticates_with_xoauth2_and_refreshes_rejected_token() {
    let certificates = Certificates::new().unwrap();
    let mut catcher = SmtpServer::start(Some(&certificates)).unwrap();
    let [oauth_port, plaintext_port] = [find_free_port(), find_free_port()];
    catcher.listen_with_xoauth2(oauth_port, USERNAME, ACCESS_TOKEN).unwrap();
    catcher.listen(plaintext_port, "plain", Some("password")).unwrap();
    let issuer = Arc::<Mutex<TokenIssuer>>::default();
    let token_url = start_token_endpoint(issuer.clone());
    let ca_file = certificates.path("ca.pem");
    let config = format!(
        r#"
        [channels.ops]
        kind = "email"
        to = ["refused@example.com", "a@example.com", "b@example.com"]
        [smtp]
        url = "smtp://127.0.0.1:{oauth_port}"
        from = "{USERNAME}"
        username = "{USERNAME}"
        ca_file = "{ca_file}"
        [smtp.oauth]
        token_url = "{token_url}"
        client_id = "app"
        client_secret = "{CLIENT_SECRET}"
        scope = "{SCOPE}"
        "#
    );
    let send_test = |config: &str, target: &str| {
        let output = InstanceFixture::new(config).run_cli(&["notify", target]);
        for secret in ["secret+0123", "secret%2B0123", REFRESH_TOKEN, ACCESS_TOKEN] {
            assert!(!format!("{output:?}").contains(secret), "{output:?}");
        }
        output
    };
    let take_grant_types = || std::mem::take(&mut issuer.lock().unwrap().grant_types);

    // The rejected address ends the first connection. The second connection reuses the token.
    let output = send_test(&config, "ops").assert_failure(69, &["refused@example.com: not sent", "550"]);
    assert_contains_all(&output.stdout, &["a@example.com: sent: 250", "b@example.com: sent: 250"]);
    assert_eq!(take_grant_types(), ["client_credentials"]);

    send_test(&format!("{config}refresh_token = \"{REFRESH_TOKEN}\""), "c@example.com").assert_success();
    assert_eq!(take_grant_types(), ["refresh_token"]);

    send_test(&config.replace(&oauth_port.to_string(), &plaintext_port.to_string()), "c@example.com")
        .assert_failure(69, &["allow_plaintext_auth"]);
    assert_eq!(take_grant_types(), [""; 0]);

    send_test(&config.replace("\"app\"", "\"other\""), "c@example.com")
        .assert_failure(69, &["HTTP 401 invalid_client"]);
    take_grant_types();

    issuer.lock().unwrap().revoked_token_count = 1;
    let output = send_test(&config, "ops").assert_failure(69, &["rejected the OAuth token", "535"]);
    assert_contains_all(&output.stdout, &["a@example.com: sent: 250"]);
    assert_eq!(take_grant_types().len(), 2);
    assert_eq!(catcher.get_mails().unwrap().len(), 5);

    let invalid_config = config.replace(&token_url, "ftp://127.0.0.1/token").replace("ca_file", "password");
    InstanceFixture::new(&invalid_config)
        .run_cli(&["check"])
        .assert_failure(78, &["smtp.oauth.token_url", "https://", "keep one of them"]);
}
