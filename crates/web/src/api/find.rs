use mqwarden_api::{
    find::{FindPage, FindRequest},
    language::LanguageQuery,
};
use mqwarden_server::services::find::FindService;

use crate::{
    auth::Reader,
    error::Result,
    extract::{Json, Query, Service},
};

/// Search a topic by key, id or filter for about two seconds. Repeat the request with each `cursor` until it is null
#[utoipa::path(post, path = "/message-searches", operation_id = "search_topic", params(LanguageQuery), request_body = FindRequest, responses((status = OK, body = FindPage)))]
pub async fn search_topic(
    find: Service<FindService>,
    Reader(reader): Reader,
    Query(language): Query<LanguageQuery>,
    Json(request): Json<FindRequest>,
) -> Result<Json<FindPage>> {
    Ok(Json(find.find_messages(&reader, &request, language.get_translator()?).await?))
}
