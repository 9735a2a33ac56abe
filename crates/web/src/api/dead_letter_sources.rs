use mqwarden_api::{
    dead_letter_sources::{DeadLetterSourcePage, DeadLetterSourceSearch},
    paging::PageQuery,
};
use mqwarden_server::services::dead_letter_sources::DeadLetterSourceService;

use crate::{
    auth::Reader,
    error::Result,
    extract::{Json, Query, Service},
};

/// List the outboxes, routes, groups, topics and queues that hold dead letters
#[utoipa::path(get, path = "/dead-letter-sources", params(DeadLetterSourceSearch, PageQuery), responses((status = OK, body = DeadLetterSourcePage)))]
pub async fn list_dead_letter_sources(
    sources: Service<DeadLetterSourceService>,
    Reader(reader): Reader,
    Query(search): Query<DeadLetterSourceSearch>,
    Query(page): Query<PageQuery>,
) -> Result<Json<DeadLetterSourcePage>> {
    let listed = sources.list_sources(&reader, &search).await?;
    let list = page.select_page(listed.sources, |source| source)?;
    Ok(Json(DeadLetterSourcePage { items: list.items, errors: listed.errors, next: list.next }))
}
