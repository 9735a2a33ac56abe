//! Roles, and the permissions that a role and its scope grant.

use serde::{Deserialize, Serialize};

use crate::glob::Glob;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Role {
    Admin,
    /// Reads everything, and changes rules, silences and acknowledgements of the groups in its scope.
    Editor,
    Viewer,
    /// May only send to the outboxes in its scope.
    Sender,
    /// May only report the jobs and processes in its scope.
    Reporter,
}

impl Role {
    pub const ALL: [Self; 5] = [Self::Viewer, Self::Editor, Self::Admin, Self::Sender, Self::Reporter];

    pub fn as_str(self) -> &'static str {
        self.into()
    }

    pub fn is_scoped(self) -> bool {
        !matches!(self, Self::Admin | Self::Viewer)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    pub role: Role,
    #[serde(default)]
    pub scope: Vec<Glob>,
}

impl Grant {
    pub const ADMIN: Self = Self { role: Role::Admin, scope: Vec::new() };

    pub fn can_read(&self) -> bool {
        matches!(self.role, Role::Admin | Role::Editor | Role::Viewer)
    }

    pub fn is_admin(&self) -> bool {
        self.role == Role::Admin
    }

    pub fn can_edit(&self) -> bool {
        matches!(self.role, Role::Admin | Role::Editor)
    }

    /// Returns whether this grant has the scoped `role` for the outbox, job or process `name`. An admin has every role.
    pub fn can_act_as(&self, role: Role, name: &str) -> bool {
        self.is_admin() || (self.role == role && self.scope.iter().any(|scope| scope.matches(name)))
    }

    /// Returns whether this grant may change the settings of every group that the patterns in `groups` can match.
    pub fn can_edit_groups(&self, groups: &[Glob]) -> bool {
        let is_in_scope = |glob| self.scope.iter().any(|scope| scope.covers(glob));
        self.is_admin() || (self.role == Role::Editor && !groups.is_empty() && groups.iter().all(is_in_scope))
    }

    /// Returns whether this grant owns a channel: it is an admin's, or an editor's that covers one of `owners`.
    pub fn is_channel_owner(&self, owners: &[Glob]) -> bool {
        self.is_admin() || owners.iter().any(|owner| self.can_edit_groups(std::slice::from_ref(owner)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn build_editor_grant(scope: &str) -> Grant {
        Grant { role: Role::Editor, scope: vec![Glob::new(scope)] }
    }

    #[test]
    fn editor_can_edit_only_patterns_within_scope() {
        let can_edit = |pattern| build_editor_grant("order-*").can_edit_groups(&[Glob::new(pattern)]);
        assert!(can_edit("order-*") && can_edit("order-pay") && can_edit("order-p?y*"));
        assert!(!can_edit("*") && !can_edit("order*") && !can_edit("sms"));
    }

    #[test]
    fn channel_owner_covers_one_whole_owner_pattern() {
        let owners = [Glob::new("order-*"), Glob::new("pay")];
        let is_owner = |scope| build_editor_grant(scope).is_channel_owner(&owners);
        assert_eq!(["order-*", "pay*", "*", "order-a", "sms"].map(is_owner), [true, true, true, false, false]);
        assert!(!Grant { role: Role::Reporter, scope: owners.to_vec() }.is_channel_owner(&owners));
        assert!(Grant::ADMIN.is_channel_owner(&[]) && !build_editor_grant("*").is_channel_owner(&[]));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4000, ..crate::testing::build_proptest_config() })]

        #[test]
        fn editable_pattern_matches_no_name_outside_scope(scope in "[ab*?]{1,3}", pattern in "[ab*?]{1,3}", name in "[ab]{0,4}") {
            let is_editable = build_editor_grant(&scope).can_edit_groups(&[Glob::new(&pattern)]) && Glob::new(&pattern).matches(&name);
            prop_assert!(!is_editable || Glob::new(&scope).matches(&name));
        }
    }
}
