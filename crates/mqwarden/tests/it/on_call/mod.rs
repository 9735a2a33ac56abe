//! Severities, labels, escalations and acknowledgements, and the Teams and PagerDuty channels.

mod agents;
mod mocks;
mod rules;
mod services;

use mqwarden_lab::Endpoint;

use crate::support::*;

/// A `webhook` channel that records what it receives.
struct WebhookFixture(Endpoint);

impl WebhookFixture {
    fn start() -> Self {
        Self(Endpoint::start(|_| 200).unwrap())
    }

    fn format_section(&self, name: &str) -> String {
        format!("[channels.{name}]\nkind = \"webhook\"\nurl = \"{}\"\n", self.0.url)
    }

    /// Omits a notification that was sent again after a restart.
    fn list_notifications(&self) -> Vec<Value> {
        let mut notifications = Vec::<Value>::new();
        for request in self.0.get_accepted_requests() {
            for notification in serde_json::from_str::<Value>(&request.body).unwrap()["notices"].as_array().unwrap() {
                if notifications.iter().all(|earlier| earlier["id"] != notification["id"]) {
                    notifications.push(notification.clone());
                }
            }
        }
        notifications
    }

    fn list_events(&self) -> Vec<Value> {
        self.list_notifications().iter().map(|notification| notification["event"].clone()).collect()
    }

    /// Waits for a notification that matches `expected`, and returns it.
    #[track_caller]
    fn wait_for_notification(&self, expected: Value) -> Value {
        let is_expected = |notification: &Value| matches_json(notification, &expected);
        let notifications = wait_until(|| self.list_notifications(), |all| all.iter().any(is_expected));
        notifications.into_iter().find(is_expected).unwrap()
    }
}

fn acknowledge_incident(instance: &InstanceFixture, token: &str, incident_id: &Value) {
    let path = format!("incidents/{}/acknowledge", incident_id.as_str().unwrap());
    assert_eq!(instance.call_api(token, "POST", &path, Value::Null).0, 204);
}

/// Creates the editor `name` with access to all groups, and returns its token.
fn create_editor(instance: &InstanceFixture, name: &str) -> String {
    let account = instance.call_admin_api("POST", "accounts", json!({"name": name, "role": "editor", "scope": "*"}));
    account["token"].as_str().unwrap().to_owned()
}
