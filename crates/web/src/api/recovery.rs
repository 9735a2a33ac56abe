use mqwarden_api::{
    groups::GroupQuery,
    language::LanguageQuery,
    skips::{PeekQuery, PeekResult, RecoveryNote, RewindPlan, RewindRequest, SkipPlan, SkipRequest, SkipResult},
};
use mqwarden_i18n::Translator;
use mqwarden_server::services::recovery::RecoveryService;

use crate::{
    auth::Reader,
    error::Result,
    extract::{Json, Query, Service},
};

fn translate_notes(translator: &Translator, notes: &mut [RecoveryNote]) {
    for note in notes {
        note.text = note.translate(translator);
    }
}

/// Get the message at each commit of a group that has one waiting
#[utoipa::path(get, path = "/group/messages", params(GroupQuery, PeekQuery), responses((status = OK, body = PeekResult)))]
pub async fn peek_messages(
    recovery: Service<RecoveryService>,
    Reader(reader): Reader,
    Query(group): Query<GroupQuery>,
    Query(query): Query<PeekQuery>,
) -> Result<Json<PeekResult>> {
    Ok(Json(recovery.peek_messages(&reader, &group, &query).await?))
}

/// Preview a skip, and get the request that executes exactly that skip
#[utoipa::path(post, path = "/group/skip/preview", params(GroupQuery), request_body = SkipRequest, responses((status = OK, body = SkipPlan)))]
pub async fn preview_skip(
    recovery: Service<RecoveryService>,
    Reader(reader): Reader,
    Query(group): Query<GroupQuery>,
    Json(request): Json<SkipRequest>,
) -> Result<Json<SkipPlan>> {
    Ok(Json(recovery.preview_skip(&reader, &group, &request).await?))
}

/// Store a group's stuck message as a dead letter, and move the group past it
#[utoipa::path(post, path = "/group/skip", params(GroupQuery, LanguageQuery), request_body = SkipRequest, responses((status = OK, body = SkipResult)))]
pub async fn skip_message(
    recovery: Service<RecoveryService>,
    Reader(reader): Reader,
    Query(group): Query<GroupQuery>,
    Query(language): Query<LanguageQuery>,
    Json(request): Json<SkipRequest>,
) -> Result<Json<SkipResult>> {
    let translator = language.get_translator()?;
    let mut result = recovery.skip_message(&reader, &group, request).await?;
    translate_notes(translator, &mut result.notes);
    Ok(Json(result))
}

/// Preview a rewind: the new offset of each partition, and the number of messages that repeat
#[utoipa::path(post, path = "/group/rewind/preview", params(GroupQuery), request_body = RewindRequest, responses((status = OK, body = RewindPlan)))]
pub async fn preview_rewind(
    recovery: Service<RecoveryService>,
    Reader(reader): Reader,
    Query(group): Query<GroupQuery>,
    Json(request): Json<RewindRequest>,
) -> Result<Json<RewindPlan>> {
    Ok(Json(recovery.preview_rewind(&reader, &group, &request).await?))
}

/// Move a group back to a time
#[utoipa::path(post, path = "/group/rewind", params(GroupQuery), request_body = RewindRequest, responses((status = OK, body = RewindPlan)))]
pub async fn rewind_group(
    recovery: Service<RecoveryService>,
    Reader(reader): Reader,
    Query(group): Query<GroupQuery>,
    Json(request): Json<RewindRequest>,
) -> Result<Json<RewindPlan>> {
    Ok(Json(recovery.rewind_group(&reader, &group, request).await?))
}
