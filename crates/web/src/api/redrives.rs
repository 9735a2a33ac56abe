use mqwarden_api::{
    paging::{List, PageQuery},
    redrives::{
        BrokerDeadLetter, DeadLetterListing, DeadLetterQuery, ListingQuery, Redrive, RedrivePlan, RedriveRequest,
    },
};
use mqwarden_server::services::redrives::RedriveService;

use crate::{
    auth::Reader,
    error::Result,
    extract::{Json, Path, Query, Service},
};

/// List the dead letters of a group, a dead-letter topic or a dead-letter queue, grouped by cause
#[utoipa::path(get, path = "/clusters/{cluster}/dead-letters", params(("cluster" = String, Path), ListingQuery, PageQuery), responses((status = OK, body = DeadLetterListing)))]
pub async fn list_broker_dead_letters(
    redrives: Service<RedriveService>,
    Reader(reader): Reader,
    Path(cluster): Path<String>,
    Query(query): Query<ListingQuery>,
    Query(page): Query<PageQuery>,
) -> Result<Json<DeadLetterListing>> {
    Ok(Json(redrives.list_dead_letters(&reader, &cluster, &query, &page).await?))
}

/// Get one of those dead letters with its payload. Requires the admin role, or the editor role with `name` in scope
#[utoipa::path(get, path = "/clusters/{cluster}/dead-letters/message", params(("cluster" = String, Path), DeadLetterQuery), responses((status = OK, body = BrokerDeadLetter)))]
pub async fn get_broker_dead_letter(
    redrives: Service<RedriveService>,
    Reader(reader): Reader,
    Path(cluster): Path<String>,
    Query(query): Query<DeadLetterQuery>,
) -> Result<Json<BrokerDeadLetter>> {
    Ok(Json(redrives.get_dead_letter(&reader, &cluster, &query.name, &query.id).await?))
}

/// Plan a retry, a drop or a collection of dead letters. It changes nothing
#[utoipa::path(post, path = "/clusters/{cluster}/redrives/preview", params(("cluster" = String, Path)), request_body = RedriveRequest, responses((status = OK, body = RedrivePlan)))]
pub async fn preview_redrive(
    redrives: Service<RedriveService>,
    Reader(reader): Reader,
    Path(cluster): Path<String>,
    Json(request): Json<RedriveRequest>,
) -> Result<Json<RedrivePlan>> {
    Ok(Json(redrives.preview_redrive(&reader, &cluster, request).await?))
}

/// Start a redrive in the background. The body is the unchanged result of a preview
#[utoipa::path(post, path = "/clusters/{cluster}/redrives", params(("cluster" = String, Path)), request_body = RedrivePlan, responses((status = OK, body = Redrive)))]
pub async fn start_redrive(
    redrives: Service<RedriveService>,
    Reader(reader): Reader,
    Path(cluster): Path<String>,
    Json(plan): Json<RedrivePlan>,
) -> Result<Json<Redrive>> {
    Ok(Json(redrives.start_redrive(&reader, &cluster, plan).await?))
}

/// List a cluster's latest 100 redrives, newest first
#[utoipa::path(get, path = "/clusters/{cluster}/redrives", params(("cluster" = String, Path), PageQuery), responses((status = OK, body = List<Redrive>)))]
pub async fn list_redrives(
    redrives: Service<RedriveService>,
    Reader(reader): Reader,
    Path(cluster): Path<String>,
    Query(page): Query<PageQuery>,
) -> Result<Json<List<Redrive>>> {
    Ok(Json(page.select_page(redrives.list_redrives(&reader, &cluster).await?, |redrive| redrive)?))
}

/// Get a redrive with its progress
#[utoipa::path(get, path = "/clusters/{cluster}/redrives/{id}", params(("cluster" = String, Path), ("id" = i64, Path)), responses((status = OK, body = Redrive)))]
pub async fn get_redrive(
    redrives: Service<RedriveService>,
    Reader(reader): Reader,
    Path((cluster, id)): Path<(String, i64)>,
) -> Result<Json<Redrive>> {
    Ok(Json(redrives.get_redrive(&reader, &cluster, id).await?))
}

/// Stop a redrive after its current batch. The remaining dead letters stay listed
#[utoipa::path(post, path = "/clusters/{cluster}/redrives/{id}/cancel", params(("cluster" = String, Path), ("id" = i64, Path)), responses((status = OK, body = Redrive)))]
pub async fn cancel_redrive(
    redrives: Service<RedriveService>,
    Reader(reader): Reader,
    Path((cluster, id)): Path<(String, i64)>,
) -> Result<Json<Redrive>> {
    Ok(Json(redrives.cancel_redrive(&reader, &cluster, id).await?))
}
