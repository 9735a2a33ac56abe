//! Round trips of every released JSON shape. `json/NAME.jsonl` has one sample on each line: for a struct, one with a
//! non-default value in every field and one with empty values; for an enum, every variant in declaration order.

use std::collections::BTreeMap;

use mqwarden_api::{jobs::RunReport, processes::ProcessReportResponse};
use mqwarden_core::{
    access, history, incident, job, message, pipeline, records, report, restart, rules, snapshot, track, verdict,
};
use mqwarden_store::{JobScheduleState, retry_queue::RetryQueue};
use serde::{Serialize, de::DeserializeOwned};

use super::{comparison::check_preserved, read_fixture};
use crate::support::Value;

fn assert_round_trips<T: Serialize + DeserializeOwned>(name: &str) {
    let samples = read_fixture(&format!("json/{name}.jsonl"));
    assert!(!samples.is_empty(), "{name}.jsonl has no sample");
    for released in samples.lines() {
        let value: T = serde_json::from_str(released).unwrap_or_else(|error| panic!("{name}: {error} in {released}"));
        let current = serde_json::to_string(&value).unwrap();
        check_preserved(name, released, &current).unwrap_or_else(|difference| panic!("{difference}"));
    }
}

/// Returns the serialized variant names of `T` in declaration order, from serde's error for an unknown variant.
fn list_variants<T: DeserializeOwned>() -> Vec<String> {
    let error = serde_json::from_str::<T>(r#""?""#).err().expect("no variant is called `?`").to_string();
    let (_, variant_list) = error.split_once("expected").unwrap_or_else(|| panic!("no variant list in {error:?}"));
    variant_list.split('`').skip(1).step_by(2).map(str::to_owned).collect()
}

/// Asserts that the released variants of `T` retain their relative order, on which derived comparisons depend.
fn assert_variant_order<T: DeserializeOwned>(name: &str) {
    let get_variant_name = |line: &str| match serde_json::from_str::<Value>(line).unwrap() {
        Value::Object(variant) => variant.keys().next().unwrap().clone(),
        unit_variant => unit_variant.as_str().unwrap().to_owned(),
    };
    let mut released = Vec::from_iter(read_fixture(&format!("json/{name}.jsonl")).lines().map(get_variant_name));
    released.dedup();
    let mut current = list_variants::<T>();
    current.retain(|variant| released.contains(variant));
    assert_eq!(current, released, "the variants of {name} have changed");
}

/// Defines one test for each fixture, named after its file.
macro_rules! define_tests {
    (structs { $($struct_name:ident: $struct_type:ty,)* } enums { $($enum_name:ident: $enum_type:ty,)* }) => {
        $(#[test]
        fn $struct_name() {
            assert_round_trips::<$struct_type>(stringify!($struct_name));
        })*
        $(#[test]
        fn $enum_name() {
            assert_round_trips::<$enum_type>(stringify!($enum_name));
            assert_variant_order::<$enum_type>(stringify!($enum_name));
        })*
    };
}

define_tests! {
    structs {
        account: records::Account,
        acknowledgement: records::Acknowledgement,
        audit_entry: records::AuditEntry,
        cluster_report: report::ClusterReport,
        filter: records::StoredFilter,
        history_point: history::Point,
        incident: incident::Incident,
        job_report: RunReport,
        job_status: job::JobStatus,
        job_watch: JobScheduleState,
        message_envelope: message::Message,
        notification: incident::Notification,
        pipeline_status: pipeline::PipelineStatus,
        process: restart::ProcessReport,
        process_reply: ProcessReportResponse,
        restart_history: restart::RestartHistory,
        restart_history_by_group: BTreeMap<String, restart::RestartHistory>,
        rule: rules::Rule,
        run: job::Run,
        silence: incident::Silence,
        tracker: track::Tracker,
    }
    enums {
        account_role: access::Role,
        broker_kind: snapshot::BrokerKind,
        data_loss_risk: restart::DataLossRisk,
        evidence: verdict::VerdictReason,
        exit: restart::Exit,
        filter_kind: records::FilterKind,
        group_condition: snapshot::Condition,
        incident_detail: incident::Detail,
        incident_kind: incident::IncidentKind,
        limit: verdict::Limit,
        notification_event: incident::Event,
        partition_role: snapshot::PartitionRole,
        recipient: rules::Recipient,
        restart_cause: restart::RestartCause,
        run_anomaly: job::Anomaly,
        run_outcome: job::RunOutcome,
        schedule_violation: job::ScheduleViolation,
        severity: incident::Severity,
        supervisor_state: restart::SupervisorState,
        suppression_reason: restart::SuppressionReason,
        threshold_violation: verdict::ThresholdViolation,
        verdict: verdict::Verdict,
    }
}

/// The type has no public name, so it is inferred from the method that returns it.
#[test]
fn pipeline_report() {
    fn assert_output_round_trips<T: Serialize + DeserializeOwned>(
        _method: impl AsyncFn(&RetryQueue) -> mqwarden_store::Result<T>,
    ) {
        assert_round_trips::<T>("pipeline_report");
    }
    assert_output_round_trips(async |retry_queue: &RetryQueue| retry_queue.get_report().await);
}

/// A verdict timeline stores each verdict as the digit of its index, and `9` for an interval with no scan.
#[test]
fn verdict_timeline_digits_denote_released_verdicts() {
    let timeline: history::VerdictTimeline = serde_json::from_str(r#"[15000000,"0123459"]"#).unwrap();
    let cells = Vec::from_iter(timeline.iter_cells().map(|cell| cell.map_or("none", |verdict| verdict.as_str())));
    assert!(cells.ends_with(&["stalled", "offline", "blocked", "lagging", "unknown", "ok", "none"]), "{cells:?}");
}

/// The API and webhooks spell these values through `as_str`, independently of their stored names.
#[test]
fn run_outcomes_and_supervisor_states_retain_their_published_names() {
    for released in read_fixture("json/run_outcome.jsonl").lines() {
        let outcome: job::RunOutcome = serde_json::from_str(released).unwrap();
        assert_eq!(outcome.as_str(), released.trim_matches('"'));
    }
    let get_state_name = |released: &str| serde_json::from_str::<restart::SupervisorState>(released).unwrap().as_str();
    let mut state_names = Vec::from_iter(read_fixture("json/supervisor_state.jsonl").lines().map(get_state_name));
    state_names.dedup();
    assert_eq!(state_names, ["running", "stalled", "held", "restarted", "recovered", "crashing", "gave_up", "lost"]);
}
