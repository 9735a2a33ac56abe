//! Liveness and readiness checks. A broker outage fails neither, because the server must keep running to report it.

use std::sync::Arc;

use axum::{Router, http::StatusCode, routing::get};
use mqwarden_server::{
    Services,
    services::health::{HealthService, NotReady},
};

use crate::extract::Service;

pub fn build_router() -> Router<Arc<Services>> {
    Router::new().route("/-/healthy", get(async || "ok\n")).route("/-/ready", get(check_readiness))
}

async fn check_readiness(health: Service<HealthService>) -> (StatusCode, &'static str) {
    match health.check_readiness().await {
        Ok(()) => (StatusCode::OK, "ok\n"),
        Err(NotReady::ScanPending) => (StatusCode::SERVICE_UNAVAILABLE, "a cluster has not been scanned yet\n"),
        Err(NotReady::StoreUnavailable) => (StatusCode::SERVICE_UNAVAILABLE, "the store is unavailable\n"),
    }
}
