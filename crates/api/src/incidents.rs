//! Incidents and their notifications.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct IncidentQuery {
    /// If true, lists only open incidents.
    pub open: Option<bool>,
    /// Lists only the incidents of `group` in this cluster. `cluster` and `group` must be set together.
    pub cluster: Option<String>,
    pub group: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct IncidentView {
    pub id: String,
    /// A cluster name, or `processes`, `outboxes`, `routes` or `jobs`.
    pub cluster: String,
    /// The name of the group, process, outbox, route or job. Null if the incident is about the cluster itself.
    pub group: Option<String>,
    /// consumption, dead_letters, skipped_messages, data_loss, expiry, producer_idle, outage, restarts, run, schedule,
    /// orphaned, paused or config.
    pub kind: &'static str,
    /// The state at `observed_at`, as localized text.
    pub state: String,
    pub reason: String,
    /// The time at which `state` and `reason` were observed.
    pub observed_at: String,
    /// When the problem began. It precedes `opened_at` by `stall_after` or `fire_after`, and never changes.
    pub started_at: String,
    pub opened_at: String,
    pub closed_at: Option<String>,
    /// `recovered`, or another reason such as `rule_removed`, `group_deleted` or `messages_lost`. Null while the
    /// incident is open.
    pub close_reason: Option<&'static str>,
    pub acknowledged_by: Option<String>,
    /// critical, warning or info.
    pub severity: &'static str,
    pub labels: BTreeMap<String, String>,
    /// Null unless the incident was escalated.
    pub escalated_at: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Timeline)]
pub struct IncidentTimeline {
    pub incident: IncidentView,
    /// The latest 500 notifications, oldest first.
    #[serde(rename = "notices")]
    pub notifications: Vec<NotificationView>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = NoticeView)]
pub struct NotificationView {
    /// opened, worsened, repeated, reminder, escalated, assigned, resolved, withdrawn or acknowledged.
    pub event: &'static str,
    pub at: String,
    /// A channel name or an email address.
    pub to: String,
    /// pending, sent or parked (rejected by the provider).
    pub state: &'static str,
    pub updated_at: String,
    pub error: Option<String>,
}
