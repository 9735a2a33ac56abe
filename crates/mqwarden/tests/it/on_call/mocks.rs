//! Mocks of a Teams workflow and of PagerDuty's Events API v2, which enforce the published limits.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Mutex, MutexGuard},
    time::Instant,
};

use crate::support::*;

pub const TEAMS_SIGNATURE: &str = "c2lnbmF0dXJl-of_the-workflow";
pub const ROUTING_KEY: &str = "0123456789abcdef0123456789abcdef";
pub const RULESET_KEY: &str = "R123456789ABCDEF0123456789ABCDEF";

type Response = (u16, String);

#[derive(Default)]
pub struct MockState {
    pub accepted_bodies: Vec<Value>,
    /// The limits that requests have violated.
    pub violations: Vec<&'static str>,
    /// The responses to the next requests. HTTP 429 has `Retry-After: 1`.
    pub injected_responses: VecDeque<(u16, &'static str)>,
    /// PagerDuty's alerts: the last action, by routing key and `dedup_key`.
    pub alert_actions: BTreeMap<(String, String), String>,
    pub change_event_count: usize,
    arrival_times: Vec<Instant>,
}

impl MockState {
    fn is_within_rate(&mut self, max_count: usize, window_seconds: u64) -> bool {
        self.arrival_times.retain(|arrival_time| arrival_time.elapsed().as_secs() < window_seconds);
        self.arrival_times.push(Instant::now());
        self.arrival_times.len() <= max_count
    }

    /// Records the names of the `checks` that fail, and returns whether all have passed.
    fn run_checks<const N: usize>(&mut self, checks: [(&'static str, bool); N]) -> bool {
        self.violations.extend(checks.iter().filter(|(_, has_passed)| !has_passed).map(|(name, _)| *name));
        checks.iter().all(|(_, has_passed)| *has_passed)
    }
}

pub struct MockService {
    base_url: String,
    state: Arc<Mutex<MockState>>,
}

impl MockService {
    /// `handle_request` receives the request target and the body.
    fn start(handle_request: fn(&mut MockState, &str, &str) -> Response) -> Self {
        let server = tiny_http::Server::http("127.0.0.1:0").unwrap();
        let service = Self { base_url: format!("http://{}", server.server_addr()), state: Arc::default() };
        let state = service.state.clone();
        std::thread::spawn(move || {
            for mut request in server.incoming_requests() {
                let Ok(body) = std::io::read_to_string(request.as_reader()) else { continue };
                let mut state = state.lock().unwrap();
                let (status, text) = match state.injected_responses.pop_front() {
                    Some((status, text)) => (status, text.to_owned()),
                    None => handle_request(&mut state, request.url(), &body),
                };
                let mut response = tiny_http::Response::from_string(text).with_status_code(status);
                if status == 429 {
                    response.add_header(tiny_http::Header::from_bytes("Retry-After", "1").unwrap());
                }
                request.respond(response).ok();
            }
        });
        service
    }

    pub fn start_teams() -> Self {
        Self::start(handle_teams_request)
    }

    pub fn start_pagerduty() -> Self {
        Self::start(handle_pagerduty_request)
    }

    pub fn format_teams_section(&self, name: &str) -> String {
        let query = format!("api-version=1&sp=%2Ftriggers%2Fmanual%2Frun&sv=1.0&sig={TEAMS_SIGNATURE}");
        let url = format!("{}/workflows/1/triggers/manual/paths/invoke?{query}", self.base_url);
        format!("[channels.{name}]\nkind = \"teams\"\nurl = \"{url}\"\n")
    }

    pub fn format_pagerduty_section(&self, name: &str, routing_key: &str) -> String {
        format!(
            "[channels.{name}]\nkind = \"pagerduty\"\nurl = \"{}\"\nrouting_key = \"{routing_key}\"\n",
            self.base_url
        )
    }

    /// Panics if a request has violated a limit.
    #[track_caller]
    pub fn lock_state(&self) -> MutexGuard<'_, MockState> {
        let state = self.state.lock().unwrap();
        assert_eq!(state.violations, [""; 0]);
        state
    }

    /// Returns the text of all accepted cards.
    pub fn get_card_text(&self) -> String {
        let state = self.lock_state();
        let runs = state.accepted_bodies.iter().flat_map(list_text_runs);
        runs.map(|run| format!("{}\n", run["text"].as_str().unwrap())).collect()
    }

    pub fn list_alert_actions(&self) -> Vec<String> {
        self.lock_state().alert_actions.values().cloned().collect()
    }
}

fn list_text_runs(message: &Value) -> Vec<&Value> {
    let blocks = message["attachments"][0]["content"]["body"].as_array().into_iter().flatten();
    blocks.map(|block| &block["inlines"][0]).collect()
}

/// The trigger responds with 202 before the workflow runs, so a message that violates a limit is lost silently.
fn handle_teams_request(state: &mut MockState, target: &str, body: &str) -> Response {
    if !target.ends_with(&format!("&sig={TEAMS_SIGNATURE}")) {
        return (401, json!({"error": {"code": "AuthorizationFailed", "message": target}}).to_string());
    }
    let message: Value = serde_json::from_str(body).unwrap();
    let attachment = json!({
        "contentType": "application/vnd.microsoft.card.adaptive",
        "contentUrl": null,
        "content": {"type": "AdaptiveCard", "version": "1.2"},
    });
    let is_plain_text = |run: &&Value| {
        let text = run["text"].as_str().unwrap_or_default();
        run["type"] == "TextRun" && !text.is_empty() && !text.contains("<at>") && !text.contains("{{")
    };
    let checks = [
        ("rate", state.is_within_rate(25, 300)),
        ("size", body.len() <= 28_000),
        ("envelope", matches_json(&message, &json!({"type": "message", "attachments": [attachment]}))),
        ("markup", list_text_runs(&message).iter().all(is_plain_text)),
    ];
    if state.run_checks(checks) {
        state.accepted_bodies.push(message);
    }
    (202, String::new())
}

/// All routing keys share the rate limit here, which is stricter than the service.
fn handle_pagerduty_request(state: &mut MockState, target: &str, body: &str) -> Response {
    let event: Value = serde_json::from_str(body).unwrap();
    let get_text = |pointer: &str| event.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
    let routing_key = get_text("/routing_key");
    if ![ROUTING_KEY, RULESET_KEY].contains(&routing_key) {
        return (400, format!("Invalid routing key {routing_key}"));
    }
    let is_within_rate = state.is_within_rate(120, 60);
    if !state.run_checks([("rate", is_within_rate)]) {
        return (429, "Request Limit Exceeded".into());
    }
    let is_change = target == "/v2/change/enqueue";
    let action = get_text("/event_action");
    let is_trigger = action == "trigger";
    let has_length = |pointer: &str, max_length: usize| (1..=max_length).contains(&get_text(pointer).chars().count());
    let checks = [
        ("path", is_change || target == "/v2/enqueue"),
        ("size", body.len() <= 512_000),
        ("ruleset", !is_change || routing_key != RULESET_KEY),
        ("event_action", is_change || ["trigger", "acknowledge", "resolve"].contains(&action)),
        ("dedup_key", is_change || has_length("/dedup_key", 255)),
        ("summary", !(is_change || is_trigger) || has_length("/payload/summary", 1024)),
        ("source", !is_trigger || !get_text("/payload/source").is_empty()),
        ("severity", !is_trigger || ["critical", "error", "warning", "info"].contains(&get_text("/payload/severity"))),
    ];
    if !state.run_checks(checks) {
        return (400, json!({"status": "invalid event"}).to_string());
    }
    let alert_key = (routing_key.to_owned(), get_text("/dedup_key").to_owned());
    let last_action = state.alert_actions.get(&alert_key).map_or("resolve", String::as_str);
    // An alert that is not open accepts only a trigger, and a trigger does not undo an acknowledgement.
    let is_applied = is_trigger == (last_action == "resolve");
    if is_change {
        state.change_event_count += 1;
    } else if is_applied {
        state.alert_actions.insert(alert_key, action.to_owned());
    }
    state.accepted_bodies.push(event.clone());
    (202, json!({"status": "success", "message": "Event processed"}).to_string())
}
