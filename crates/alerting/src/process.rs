//! The incident key and the silences of a supervised process, on which a supervisor and a server must agree.

use jiff::Timestamp;
use mqwarden_core::{
    incident::{IncidentKey, IncidentKind, Silence, Subject},
    restart::ProcessReport,
};

pub fn build_incident_key(process: &ProcessReport) -> IncidentKey {
    let group = Some(process.get_id().into());
    IncidentKey { subject: Subject::Processes, group, kind: IncidentKind::Restarts }
}

/// Whether one of the active `silences` covers `process` or one of its groups. If `cluster` is `None`, the silences of
/// every cluster apply to the groups, because the cluster of `process` is unknown.
pub fn is_silenced(silences: &[Silence], process: &ProcessReport, cluster: Option<&str>) -> bool {
    find_silence_end(silences, process, cluster).is_some()
}

/// Returns the latest end of the `silences` that apply as in `is_silenced`.
pub fn find_silence_end(silences: &[Silence], process: &ProcessReport, cluster: Option<&str>) -> Option<Timestamp> {
    let key = build_incident_key(process);
    let matching_silences = silences.iter().filter(|silence| {
        let covers_name = silence.cluster.matches(Subject::Processes.as_str()) && silence.group.matches(&process.name);
        let covers_cluster = match cluster {
            Some(cluster) => silence.cluster.matches(cluster),
            None => !silence.cluster.as_literal().is_some_and(Subject::is_reserved_name),
        };
        let covers_group = covers_cluster && process.groups.iter().any(|group| silence.group.matches(group));
        silence.matches(&key) || covers_name || covers_group
    });
    matching_silences.map(|silence| silence.until).max()
}
