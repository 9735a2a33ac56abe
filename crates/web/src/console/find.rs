//! The page that searches a topic. `assets/find.js` requests the pages of a search and displays them.

use askama::Template;
use axum::response::Response;

use super::page::{Page, SelectOption, SignedIn, render_template};

/// A group can also be `retrying` or `dead`, which are among `STORED_TERMS`.
const GROUP_STATES: [&str; 7] = ["consumed", "waiting", "skipped", "dropped", "filtered", "passed", "unknown"];
/// The values of `StoredMatch::kind`, and the other values of `StoredMatch::state`.
const STORED_TERMS: [&str; 10] =
    ["outbox", "route", "group", "pending", "delayed", "retrying", "behind", "dead", "sent", "unconfirmed"];

#[derive(Template)]
#[template(path = "find.html")]
struct FindPage<'a> {
    page: &'a Page,
    clusters: Vec<String>,
    criteria: Vec<SelectOption>,
    /// The localized text of each state and kind in the API's responses.
    terms: Vec<SelectOption>,
}

pub async fn show_find(SignedIn { page, .. }: SignedIn) -> Response {
    let build_option =
        |value: &str| SelectOption { value: value.to_owned(), text: page.translate(&format!("find-{value}")) };
    render_template(&FindPage {
        page: &page,
        clusters: page.config.clusters.keys().map(ToString::to_string).collect(),
        criteria: ["key", "id", "filter"].into_iter().map(build_option).collect(),
        terms: GROUP_STATES.into_iter().chain(STORED_TERMS).map(build_option).collect(),
    })
}
