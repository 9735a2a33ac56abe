use std::sync::Arc;

use axum::extract::{FromRequest, FromRequestParts, Request};
use mqwarden_api::{
    paging::{List, PageQuery},
    pipelines::{PauseRequest, PauseState, PipelineView, RouteView},
};
use mqwarden_core::version::ExpectedVersion;
use mqwarden_relay::PipelineKind;
use mqwarden_server::{
    Services,
    auth::AuthorizedReader,
    services::pipelines::{PauseChange, PipelineService},
};

use crate::{
    auth::Reader,
    error::{ApiError, Result},
    extract::{Json, OptionalJson, Path, Query, Service},
    precondition::IfMatch,
};

/// List the routes and their counters
#[utoipa::path(get, path = "/routes", params(PageQuery), responses((status = OK, body = List<RouteView>)))]
pub async fn list_routes(
    pipelines: Service<PipelineService>,
    Reader(reader): Reader,
    Query(page): Query<PageQuery>,
) -> Result<Json<List<RouteView>>> {
    let routes = pipelines.list_pipelines(&reader, PipelineKind::Route);
    Ok(Json(page.select_page(routes, |route| route.build_route_view())?))
}

/// List the outboxes and their message counts
#[utoipa::path(get, path = "/outboxes", params(PageQuery), responses((status = OK, body = List<PipelineView>)))]
pub async fn list_outboxes(
    pipelines: Service<PipelineService>,
    Reader(reader): Reader,
    Query(page): Query<PageQuery>,
) -> Result<Json<List<PipelineView>>> {
    let outboxes = pipelines.list_pipelines(&reader, PipelineKind::Outbox);
    Ok(Json(page.select_page(outboxes, |outbox| outbox.build_view())?))
}

/// The arguments of a pause or a resume. OpenAPI requires a separate handler for each path.
pub struct PauseCall {
    pipelines: Service<PipelineService>,
    reader: AuthorizedReader,
    name: String,
    expected_version: ExpectedVersion,
    reason: String,
}

impl FromRequest<Arc<Services>> for PauseCall {
    type Rejection = ApiError;

    async fn from_request(request: Request, services: &Arc<Services>) -> Result<Self> {
        let (mut parts, body) = request.into_parts();
        let Ok(pipelines) = Service::<PipelineService>::from_request_parts(&mut parts, services).await;
        let Reader(reader) = Reader::from_request_parts(&mut parts, services).await?;
        let Path(name) = Path::<String>::from_request_parts(&mut parts, services).await?;
        let IfMatch(expected_version) = IfMatch::from_request_parts(&mut parts, services).await?;
        let request = Request::from_parts(parts, body);
        let OptionalJson(PauseRequest { reason }) =
            OptionalJson::<PauseRequest>::from_request(request, services).await?;
        Ok(Self { pipelines, reader, name, expected_version, reason })
    }
}

impl PauseCall {
    async fn set_paused(self, kind: PipelineKind, is_paused: bool) -> Result<Json<PauseState>> {
        let change = PauseChange { is_paused, reason: &self.reason, expected_version: self.expected_version };
        Ok(Json(self.pipelines.change_pause(&self.reader, kind, &self.name, change).await?))
    }
}

/// Pause a route on every instance. Deliveries in flight finish
#[utoipa::path(post, path = "/routes/{name}/pause", params(("name" = String, Path), IfMatch), request_body = Option<PauseRequest>, responses((status = OK, body = PauseState)))]
pub async fn pause_route(call: PauseCall) -> Result<Json<PauseState>> {
    call.set_paused(PipelineKind::Route, true).await
}

/// Resume a route that is paused
#[utoipa::path(post, path = "/routes/{name}/resume", params(("name" = String, Path), IfMatch), request_body = Option<PauseRequest>, responses((status = OK, body = PauseState)))]
pub async fn resume_route(call: PauseCall) -> Result<Json<PauseState>> {
    call.set_paused(PipelineKind::Route, false).await
}

/// Pause an outbox on every instance. It still accepts messages
#[utoipa::path(post, path = "/outboxes/{name}/pause", params(("name" = String, Path), IfMatch), request_body = Option<PauseRequest>, responses((status = OK, body = PauseState)))]
pub async fn pause_outbox(call: PauseCall) -> Result<Json<PauseState>> {
    call.set_paused(PipelineKind::Outbox, true).await
}

/// Resume an outbox that is paused
#[utoipa::path(post, path = "/outboxes/{name}/resume", params(("name" = String, Path), IfMatch), request_body = Option<PauseRequest>, responses((status = OK, body = PauseState)))]
pub async fn resume_outbox(call: PauseCall) -> Result<Json<PauseState>> {
    call.set_paused(PipelineKind::Outbox, false).await
}
