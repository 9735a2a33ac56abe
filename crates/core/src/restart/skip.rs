//! Restarts the consumer that was hung on a skipped message.
//!
//! A skip can disconnect every member of a group, so the hung replica is selected from the memberships that supervisors
//! reported before it.

use std::{ops::Range, sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    ProcessReport, RestartCause, Restarter, SupervisorState, SupervisorStatus, failed_position::FailedPosition,
};
use crate::{
    Name, get_elapsed,
    snapshot::{Member, PartitionId},
};

/// An older notice is discarded, because nobody expects its restart any more.
const NOTICE_TTL: Duration = Duration::from_mins(5);
/// Keeps a process report below the server's size limit.
const MAX_REPORTED_MEMBERS: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SkipKind {
    /// `group skip`, the API or the console.
    Manual,
    /// A step of an `on_poison` trial.
    Automatic,
    /// A failed trial has moved the group back.
    Rewind,
    /// A failed trial has deleted its dead letters, after `Rewind`.
    Rollback,
}

/// A change of a group's position, as supervisors and `on_stall` receive it. It never contains a payload.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SkipNotice {
    pub kind: SkipKind,
    pub group: Name,
    pub partition_id: Arc<PartitionId>,
    /// The offsets that were skipped or restored. `None` on RabbitMQ.
    pub offsets: Option<Range<i64>>,
    pub message_count: u64,
    /// The commit, or the count of finished messages, that the consumer must exceed to end a trial.
    pub progress: Option<i64>,
    /// The member that had the message.
    pub owner: Option<Arc<Member>>,
    pub actor: String,
    pub created_at: Timestamp,
    /// Whether the receiver was hung. The other replicas receive the notice too.
    pub is_target: bool,
}

impl SkipNotice {
    pub fn is_expired(&self, now: Timestamp) -> bool {
        get_elapsed(self.created_at, now) >= NOTICE_TTL
    }

    pub fn needs_restart(&self) -> bool {
        self.is_target && self.kind != SkipKind::Rollback
    }

    /// Returns the status that announces an unattended change, or `None` if this one is not announced.
    pub fn build_announcement(&self) -> Option<SupervisorStatus> {
        let cause = RestartCause::Skipped(Box::new(self.clone()));
        let state = match self.kind {
            SkipKind::Automatic => SupervisorState::Restarted(cause),
            SkipKind::Rollback => SupervisorState::BudgetExhausted(cause),
            SkipKind::Manual | SkipKind::Rewind => return None,
        };
        Some(SupervisorStatus { state, ..SupervisorStatus::default() })
    }
}

/// The members of one group that belong, or may belong, to a supervised process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Membership {
    pub group: Name,
    pub local_members: Vec<Arc<Member>>,
    /// The members that the supervisor cannot distinguish from its process.
    pub ambiguous_members: Vec<Arc<Member>>,
    /// The process has left the group, as a hung Kafka consumer does after `max.poll.interval.ms`.
    pub is_missing: bool,
}

/// Returns for each of the `replicas` of a group whether it was hung on a message that `owner` had.
fn select_hung_replicas(replicas: &[&Membership], owner: Option<&Member>) -> Vec<bool> {
    let has_owner = |members: &[Arc<Member>]| members.iter().any(|member| Some(&**member) == owner);
    let has_identified_owner = replicas.iter().any(|replica| has_owner(&replica.local_members));
    let has_missing_replica = replicas.iter().any(|replica| replica.is_missing);
    let is_hung = |replica: &&Membership| match owner {
        // Only Kafka, whose members have no port, evicts a hung member. Elsewhere a missing one is reconnecting.
        _ if replica.is_missing && owner.is_none_or(|owner| owner.port.is_none()) => true,
        Some(_) if has_identified_owner => has_owner(&replica.local_members),
        // A replica without members may have joined since its last scan, and a member may have a new port.
        Some(owner) => {
            let is_reconnected =
                |member: &Arc<Member>| member.host == owner.host && member.client_id == owner.client_id;
            has_owner(&replica.ambiguous_members)
                || replica.local_members.iter().any(is_reconnected)
                || (replica.local_members.is_empty() && replica.ambiguous_members.is_empty())
        }
        None => !has_missing_replica || replica.local_members.is_empty(),
    };
    replicas.iter().map(is_hung).collect()
}

/// Returns a copy of `notice` for each of `processes` that reports a membership in its group, with `is_target` set.
pub fn address_skip_notice<'a>(
    processes: &'a [ProcessReport],
    notice: &SkipNotice,
) -> Vec<(&'a ProcessReport, SkipNotice)> {
    let find_membership = |process: &'a ProcessReport| {
        Some((process, process.memberships.iter().find(|membership| membership.group == notice.group)?))
    };
    let (processes, memberships): (Vec<_>, Vec<_>) = processes.iter().filter_map(find_membership).unzip();
    let selection = select_hung_replicas(&memberships, notice.owner.as_deref());
    let notices = selection.into_iter().map(|is_target| SkipNotice { is_target, ..notice.clone() });
    processes.into_iter().zip(notices).collect()
}

impl Restarter {
    /// Returns the membership in each of `groups`. Those beyond `MAX_REPORTED_MEMBERS` have no members.
    pub fn list_memberships(&self, groups: &[Name]) -> Vec<Membership> {
        let mut member_count = 0;
        let build_membership = |group: &Name| {
            let mut membership = self.run.groups.get(group).map(|state| state.to_membership()).unwrap_or_default();
            member_count += membership.local_members.len() + membership.ambiguous_members.len();
            if member_count > MAX_REPORTED_MEMBERS {
                membership = Membership { is_missing: membership.is_missing, ..Membership::default() };
            }
            Membership { group: group.clone(), ..membership }
        };
        groups.iter().map(build_membership).collect()
    }

    /// Applies `notice`. If it needs a restart, `decide_restart` returns one as soon as nothing suppresses it.
    ///
    /// A manual skip renews the restart budget. During a trial the budget stays exhausted until the consumer advances,
    /// so that the next stall leads to the next skip.
    pub fn record_skip(&mut self, notice: SkipNotice) {
        self.run.busy.discard_baselines();
        self.poison_suspect = None;
        if notice.kind == SkipKind::Rollback {
            return;
        }
        let is_manual = notice.kind == SkipKind::Manual;
        if notice.is_target {
            self.history.failed_restart_count = 0;
            self.history.last_attempt = None;
            self.crash_count = 0;
        }
        if !is_manual {
            self.history.failed_position = Some(FailedPosition::from_trial(&notice));
        } else {
            self.history.failed_position.take_if(|position| notice.is_target || position.is_skipped_by(&notice));
        }
        if notice.is_target {
            self.run.pending_skip = Some(RestartCause::Skipped(Box::new(notice)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_member(client_id: &str) -> Arc<Member> {
        Arc::new(Member { host: "10.0.0.7".into(), port: None, client_id: client_id.into() })
    }

    #[test]
    fn only_owner_and_evicted_replicas_are_selected() {
        let build_identified = |id| Membership { local_members: vec![build_member(id)], ..Membership::default() };
        let owner = build_identified("a");
        let healthy = build_identified("b");
        let evicted = Membership { is_missing: true, ..Membership::default() };
        let ambiguous = Membership { ambiguous_members: vec![build_member("a")], ..Membership::default() };
        let member = build_member("a");
        assert_eq!(
            select_hung_replicas(&[&owner, &healthy, &evicted, &ambiguous], Some(&member)),
            [true, false, true, false]
        );
        assert_eq!(select_hung_replicas(&[&healthy, &ambiguous], Some(&member)), [false, true]);
        let connected = Arc::new(Member { port: Some(4000), ..(*member).clone() });
        let connected_owner = Membership { local_members: vec![connected.clone()], ..Membership::default() };
        assert_eq!(select_hung_replicas(&[&connected_owner, &evicted], Some(&*connected)), [true, false]);
        assert_eq!(select_hung_replicas(&[&owner, &healthy], Some(&*connected)), [true, false]);
        assert_eq!(select_hung_replicas(&[&healthy], Some(&member)), [false]);
        assert_eq!(select_hung_replicas(&[&healthy, &evicted], None), [false, true]);
        assert_eq!(select_hung_replicas(&[&owner, &healthy], None), [true, true]);
    }
}
