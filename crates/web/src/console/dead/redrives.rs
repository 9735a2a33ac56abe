//! The progress of the running and the recent redrives of one source.

use askama::Template;
use axum::response::Response;
use mqwarden_api::redrives::{Redrive, RedriveState};
use mqwarden_i18n::format_number;
use mqwarden_server::services::redrives::RedriveService;

use super::SelectedSource;
use crate::{
    console::page::{Page, SignedIn},
    extract::Service,
};

const MAX_LISTED_DESTINATIONS: usize = 5;

struct RedriveRow {
    redrive: Redrive,
    action: String,
    destinations: String,
    class: &'static str,
    state: String,
    progress: String,
    is_running: bool,
}

#[derive(Template)]
#[template(path = "redrives.html")]
struct RedrivesPage<'a> {
    page: &'a Page,
    source: SelectedSource<'a>,
    rows: Vec<RedriveRow>,
}

/// Returns whether `redrive` was requested for the group, topic or queue `name`, or reads from it.
pub(super) fn is_related(redrive: &Redrive, name: &str) -> bool {
    redrive.plan.request.name == name || redrive.plan.sources.iter().any(|source| source.name == name)
}

fn build_row(page: &Page, redrive: Redrive) -> RedriveRow {
    let mut progress = format!("{} / {}", format_number(redrive.done_count), format_number(redrive.plan.count));
    if redrive.failed_count > 0 {
        progress += &format!(" · {}", page.translate_with("redrive-failed-count", format_number(redrive.failed_count)));
    }
    let destinations = Vec::from_iter(redrive.plan.destinations.iter().map(|destination| &destination.name));
    RedriveRow {
        action: page.translate(&format!("redrive-action-{}", redrive.plan.request.action)),
        destinations: page.translator.format_list(&destinations, MAX_LISTED_DESTINATIONS),
        class: match redrive.state {
            RedriveState::Finished if redrive.failed_count == 0 => "ok",
            RedriveState::Running | RedriveState::Finished => "lagging",
            RedriveState::Cancelled => "unknown",
            RedriveState::Failed => "stalled",
        },
        state: page.translate(&format!("redrive-state-{}", redrive.state)),
        progress,
        is_running: redrive.state == RedriveState::Running,
        redrive,
    }
}

pub async fn show_redrives(SignedIn { page, reader }: SignedIn, redrives: Service<RedriveService>) -> Response {
    page.try_render(async {
        let source = SelectedSource::new(&page, &reader, &redrives)?;
        let mut listed = redrives.list_redrives(&reader, source.cluster).await?;
        listed.retain(|redrive| is_related(redrive, source.name));
        let rows = listed.into_iter().map(|redrive| build_row(&page, redrive)).collect();
        Ok(RedrivesPage { page: &page, source, rows })
    })
    .await
}
