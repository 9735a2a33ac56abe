//! Authorizes sending messages to an outbox.

use std::sync::Arc;

use mqwarden_api::ServiceError;
use mqwarden_core::access::Role;
use mqwarden_relay::{Pipeline, PipelineKind, PipelineRegistry};

use crate::auth::Principal;

pub struct OutboxService {
    pipelines: Arc<PipelineRegistry>,
}

impl OutboxService {
    pub(crate) fn new(pipelines: Arc<PipelineRegistry>) -> Self {
        Self { pipelines }
    }

    /// Returns the outbox `name` if `principal` may send to it. The caller then reads the request body and ingests it,
    /// so an unauthorized request consumes none of the outbox's memory budget.
    pub fn authorize_send(&self, principal: &Principal, name: &str) -> Result<Arc<Pipeline>, ServiceError> {
        principal.authorize(|grant| grant.can_act_as(Role::Sender, name))?;
        self.pipelines.get_pipeline(PipelineKind::Outbox, name)
    }
}
