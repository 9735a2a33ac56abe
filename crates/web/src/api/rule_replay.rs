//! Converts the replay of a previewed rule to its API type, with a localized summary.

use mqwarden_api::rules::{ReplayedAlert, RuleReplayView};
use mqwarden_i18n::{Translator, format_number};
use mqwarden_server::services::rule_replay::{REPLAY_RANGE, RuleReplay};

const MAX_LISTED_ALERTS: usize = 100;
/// A history that covers less than this fraction of the range gets a note.
const MIN_COMPLETE_RATIO: f64 = 0.98;

fn format_notes(replay: &RuleReplay, matching_count: usize, translator: &Translator) -> Vec<String> {
    let mut notes = Vec::new();
    if replay.replayed_count < matching_count {
        notes.push(translator.format_message(
            if replay.is_timed_out { "replay-timed-out" } else { "replay-sampled" },
            &[("n", &format_number(replay.replayed_count)), ("total", &format_number(matching_count))],
        ));
    }
    if replay.observed_duration < REPLAY_RANGE.mul_f64(MIN_COMPLETE_RATIO) {
        let observed_duration = translator.format_duration(replay.observed_duration);
        notes.push(translator.format_message("replay-coverage", &[("time", &observed_duration)]));
    }
    if !replay.skipped_fields.is_empty() {
        let fields = translator.format_list(&Vec::from_iter(&replay.skipped_fields), usize::MAX);
        notes.push(translator.format_message("replay-skipped", &[("fields", &fields)]));
    }
    notes.extend(replay.was_learning.then(|| translator.get_message("replay-learning")));
    notes.push(translator.get_message("replay-resolution"));
    notes
}

pub fn build_replay_view(replay: &RuleReplay, matching_count: usize, translator: &Translator) -> RuleReplayView {
    let alert_count = replay.incidents.len();
    let summary_id = match alert_count {
        0 if replay.observed_duration.is_zero() => "replay-no-history",
        0 => "replay-no-alerts",
        1 => "replay-one-alert",
        _ => "replay-alerts",
    };
    let alerts = replay.incidents.iter().take(MAX_LISTED_ALERTS).map(|replayed| ReplayedAlert {
        cluster: replayed.cluster.to_string(),
        group: replayed.group.to_string(),
        kind: replayed.incident.kind.as_str(),
        opened_at: replayed.incident.opened_at,
        closed_at: replayed.incident.closed_at,
    });
    RuleReplayView {
        summary: translator.format_message(summary_id, &[("n", &format_number(alert_count))]),
        notes: if matching_count > 0 { format_notes(replay, matching_count, translator) } else { Vec::new() },
        alert_count,
        range_seconds: REPLAY_RANGE.as_secs(),
        observed_seconds: replay.observed_duration.as_secs(),
        replayed_count: replay.replayed_count,
        sampled: replay.replayed_count < matching_count,
        timed_out: replay.is_timed_out,
        not_replayed: replay.skipped_fields.iter().copied().collect(),
        alerts: alerts.collect(),
    }
}
