//! The authenticated sender of a request, and its permissions.

use std::ops::Deref;

use jiff::Timestamp;
use mqwarden_api::ServiceError;
use mqwarden_core::{
    access::Grant,
    records::{Account, AuditAction, AuditEntry},
};

#[derive(Clone, Debug)]
pub struct Principal {
    pub name: String,
    pub grant: Grant,
}

impl Principal {
    /// The user of a command that opens the store directly. Access to the store implies the admin role.
    pub fn from_shell_user() -> Self {
        Self::new_admin(&format!("(shell: {})", mqwarden_process::get_user_name()))
    }

    pub(crate) fn new_admin(name: &str) -> Self {
        Self { name: name.into(), grant: Grant::ADMIN }
    }

    /// Returns `ServiceError::Forbidden` unless `is_allowed` accepts this principal's grant.
    pub(crate) fn authorize(&self, is_allowed: impl FnOnce(&Grant) -> bool) -> Result<(), ServiceError> {
        if is_allowed(&self.grant) { Ok(()) } else { Err(ServiceError::Forbidden) }
    }

    /// Returns `ServiceError::Forbidden` for the sender and reporter roles, which cannot read.
    pub fn into_reader(self) -> Result<AuthorizedReader, ServiceError> {
        self.authorize(Grant::can_read)?;
        Ok(AuthorizedReader(self))
    }

    pub(crate) fn build_audit_entry(
        &self,
        action: AuditAction,
        subject: impl ToString,
        detail: impl ToString,
    ) -> AuditEntry {
        AuditEntry::new(Timestamp::now(), &self.name, action, subject, detail)
    }
}

impl From<Account> for Principal {
    fn from(account: Account) -> Self {
        Self { name: account.name, grant: account.grant }
    }
}

/// A principal that has passed the check for read access. Service methods require this type even where they do not
/// use its value, so a handler that omits the check does not compile.
#[derive(Clone, Debug)]
pub struct AuthorizedReader(Principal);

impl AuthorizedReader {
    /// See `Principal::from_shell_user`.
    pub fn from_shell_user() -> Self {
        Self(Principal::from_shell_user())
    }
}

impl Deref for AuthorizedReader {
    type Target = Principal;

    fn deref(&self) -> &Principal {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use mqwarden_core::access::Role;

    use super::*;

    #[test]
    fn only_viewer_editor_and_admin_roles_have_read_access() {
        let cases = [
            (Role::Admin, true),
            (Role::Editor, true),
            (Role::Viewer, true),
            (Role::Sender, false),
            (Role::Reporter, false),
        ];
        for (role, expected) in cases {
            let principal = Principal { name: "alice".into(), grant: Grant { role, scope: Vec::new() } };
            assert_eq!(principal.into_reader().is_ok(), expected, "{role:?}");
        }
    }
}
