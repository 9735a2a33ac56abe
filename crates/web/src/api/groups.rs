use jiff::Timestamp;
use mqwarden_api::{
    ServiceError,
    groups::{
        ClusterView, GroupDetail, GroupHistory, GroupPage, GroupQuery, GroupSearch, GroupView, HistoryPoint,
        HistoryQuery,
    },
    language::LanguageQuery,
    paging::PageQuery,
    rules::RuleView,
};
use mqwarden_config::parse::parse_duration;
use mqwarden_server::services::{
    groups::{GroupService, find_groups},
    history::HistoryService,
    rules::RuleService,
};

use crate::{
    auth::Reader,
    error::Result,
    extract::{Json, Query, Service},
};

/// List the groups from the latest scans, in the format of `mqwarden lag --output json`
#[utoipa::path(get, path = "/groups", params(GroupSearch, PageQuery, LanguageQuery), responses((status = OK, body = GroupPage)))]
pub async fn list_groups(
    groups: Service<GroupService>,
    Reader(reader): Reader,
    Query(search): Query<GroupSearch>,
    Query(page): Query<PageQuery>,
    Query(language): Query<LanguageQuery>,
) -> Result<Json<GroupPage>> {
    let translator = language.get_translator()?;
    let clusters = groups.list_cluster_statuses(&reader);
    let reports = Vec::from_iter(clusters.iter().filter_map(|cluster| cluster.report.clone()));
    let matches = find_groups(&search, &reports, page.cursor(), page.get_page_size()?)?;
    Ok(Json(GroupPage {
        clusters: clusters
            .iter()
            .map(|cluster| ClusterView::from_last_report(&cluster.name, cluster.report.as_deref(), cluster.is_stale))
            .collect(),
        groups: matches.groups.iter().map(|(report, group)| GroupView::new(&report.name, group, translator)).collect(),
        total: matches.total,
        next: matches.next,
    }))
}

/// Get a group and the rules that match it
#[utoipa::path(get, path = "/group", params(GroupQuery, LanguageQuery), responses((status = OK, body = GroupDetail)))]
pub async fn get_group(
    groups: Service<GroupService>,
    rules: Service<RuleService>,
    Reader(reader): Reader,
    Query(query): Query<GroupQuery>,
    Query(language): Query<LanguageQuery>,
) -> Result<Json<GroupDetail>> {
    let report = groups.get_report(&reader, &query.cluster)?;
    let group = report.find_group(&query.name).ok_or(ServiceError::NotFound("group"))?;
    let rule_set = rules.get_rule_set(&reader).await;
    let matched_rules = rule_set.all.match_group(&report.name, &query.name, &group.summary.topics);
    Ok(Json(GroupDetail {
        group: GroupView::new(&report.name, group, language.get_translator()?),
        recent_verdicts: group.timeline.iter_cells().map(|cell| cell.map(|verdict| verdict.as_str())).collect(),
        rules: matched_rules.rules().iter().copied().map(RuleView::from).collect(),
    }))
}

/// Get a group's history
#[utoipa::path(get, path = "/group/history", operation_id = "history", params(GroupQuery, HistoryQuery), responses((status = OK, body = GroupHistory)))]
pub async fn get_history(
    groups: Service<GroupService>,
    history: Service<HistoryService>,
    Reader(reader): Reader,
    Query(group): Query<GroupQuery>,
    Query(query): Query<HistoryQuery>,
) -> Result<Json<GroupHistory>> {
    let report = groups.get_report(&reader, &group.cluster)?;
    let range = parse_duration(query.range.as_deref().unwrap_or("1h")).map_err(ServiceError::for_field("range"))?;
    let series = history.read_history(&reader, &report, &group.name, range, Timestamp::now()).await?;
    let points = series.points.into_iter().map(|(unix_seconds, point)| HistoryPoint {
        at: unix_seconds,
        verdict: point.verdict.as_str(),
        lag: point.lag,
        age_seconds: point.age_seconds,
        consume_rate: point.consume_rate,
        produce_rate: point.produce_rate,
    });
    Ok(Json(GroupHistory { step_seconds: series.step, points: points.collect() }))
}
