//! A mock of DingTalk's robot API that enforces its published limits.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant, SystemTime},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use openssl::{hash::MessageDigest, pkey::PKey, sign::Signer};
use tiny_http::{Response, Server};

use super::*;

pub const TOKEN: &str = "token0123456789";
pub const SECRET: &str = "SECsecret0123456789";
pub const KEYWORD: &str = "监控";

pub fn compute_hmac_sha256(key: &[u8], message: &[u8]) -> Vec<u8> {
    Signer::new(MessageDigest::sha256(), &PKey::hmac(key).unwrap()).unwrap().sign_oneshot_to_vec(message).unwrap()
}

#[derive(Default)]
pub struct RobotState {
    /// The bodies of the accepted requests.
    pub messages: Vec<Value>,
    /// The `errcode` of each rejected request.
    pub error_codes: Vec<i64>,
    /// The `errcode` values for the next requests, regardless of their content.
    pub injected_errors: Vec<i64>,
    /// The path and query, or the absolute URL, of each request.
    pub request_targets: Vec<String>,
    arrival_times: Vec<Instant>,
    is_banned: bool,
}

impl RobotState {
    fn handle_request(&mut self, target: &str, body: &str) -> i64 {
        let query: HashMap<_, _> = url::form_urlencoded::parse(target.split_once('?').unwrap().1.as_bytes()).collect();
        let get_parameter = |name: &str| query.get(name).map_or("", |value| value);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis();
        let is_timestamp_valid =
            get_parameter("timestamp").parse::<u128>().is_ok_and(|timestamp| timestamp.abs_diff(now) < 3_600_000);
        let signature = STANDARD.encode(compute_hmac_sha256(
            SECRET.as_bytes(),
            format!("{}\n{SECRET}", get_parameter("timestamp")).as_bytes(),
        ));
        let message: Value = serde_json::from_str(body).unwrap();
        self.arrival_times.retain(|arrival_time| arrival_time.elapsed() < Duration::from_secs(60));
        self.arrival_times.push(Instant::now());
        self.is_banned |= self.arrival_times.len() > 20;
        let has_title = message["markdown"]["title"].as_str().is_some_and(|title| !title.is_empty());
        match message["markdown"]["text"].as_str().filter(|_| message["msgtype"] == "markdown" && has_title) {
            _ if !self.injected_errors.is_empty() => self.injected_errors.remove(0),
            _ if get_parameter("access_token") != TOKEN => 300005,
            _ if self.is_banned => 410100,
            _ if body.len() > 20_000 => 460101,
            None => 400105,
            Some(text) if !is_timestamp_valid || get_parameter("sign") != signature || !text.contains(KEYWORD) => {
                310000
            }
            Some(_) => {
                self.messages.push(message);
                0
            }
        }
    }
}

pub struct MockDingTalk {
    pub port: u16,
    state: Arc<Mutex<RobotState>>,
    server: Arc<Server>,
}

impl MockDingTalk {
    pub fn start() -> Self {
        let port = find_free_port();
        let state = Arc::new(Mutex::new(RobotState::default()));
        let server = Arc::new(Server::http(("127.0.0.1", port)).unwrap());
        let shared_state = state.clone();
        let listener = server.clone();
        std::thread::spawn(move || {
            for mut request in listener.incoming_requests() {
                let Ok(body) = std::io::read_to_string(request.as_reader()) else { continue };
                let mut state = shared_state.lock().unwrap();
                state.request_targets.push(request.url().into());
                let code = state.handle_request(request.url(), &body);
                state.error_codes.extend((code != 0).then_some(code));
                // The error message echoes the URL, as a proxy's error page would, so that tests can check its redaction.
                let response = json!({"errcode": code, "errmsg": if code == 0 { "ok" } else { request.url() }});
                request.respond(Response::from_string(response.to_string())).ok();
            }
        });
        Self { port, state, server }
    }

    pub fn format_section(&self, name: &str) -> String {
        format_dingtalk_section(name, self.port)
    }

    pub fn lock_state(&self) -> MutexGuard<'_, RobotState> {
        self.state.lock().unwrap()
    }

    /// Returns the rendered texts of the accepted messages that contain `fragment`.
    pub fn find_messages(&self, fragment: &str) -> Vec<String> {
        let texts = self
            .lock_state()
            .messages
            .iter()
            .map(|message| render_markdown(message["markdown"]["text"].as_str().unwrap()).unwrap())
            .collect::<Vec<_>>();
        texts.into_iter().filter(|text| text.contains(fragment)).collect()
    }

    #[track_caller]
    pub fn wait_for_messages(&self, fragment: &str, count: usize) -> Vec<String> {
        wait_until(|| self.find_messages(fragment), |texts| texts.len() >= count)
    }
}

impl Drop for MockDingTalk {
    fn drop(&mut self) {
        self.server.unblock();
    }
}

pub fn format_dingtalk_section(name: &str, port: u16) -> String {
    let url = format!("http://127.0.0.1:{port}/robot/send?access_token={TOKEN}");
    format!("[channels.{name}]\nkind = \"dingtalk\"\nurl = \"{url}\"\nsecret = \"{SECRET}\"\nkeyword = \"{KEYWORD}\"\n")
}

/// Returns rules that ignore other tests' groups on a shared broker. The last rule matches the groups that start with
/// `name`, and the caller can append settings to it.
pub fn format_isolation_rules(name: &str) -> String {
    format!(
        "[[rules]]\ngroups = \"*\"\nignore = true\n[[rules]]\ngroups = \"{name}*\"\nignore = false\nstall_after = \"{STALL_AFTER_SECONDS}s\"\n"
    )
}
