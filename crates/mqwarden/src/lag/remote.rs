//! `mqwarden lag --server`

use std::{cmp::Reverse, collections::BTreeMap};

use anyhow::Result;
use mqwarden_api::{
    client::Client,
    groups::{GroupSearch, LagReport},
    paging::{MAX_PAGE_SIZE, PageQuery},
};
use mqwarden_config::DEFAULT_SCAN_INTERVAL;
use mqwarden_core::glob::Glob;

use super::{Args, output};
use crate::exit::UsageError;

pub async fn run(client: &Client, args: &Args) -> Result<()> {
    if !args.watch {
        return super::print_once(&fetch_report(client, args).await?, args.output, args.language);
    }
    let mut is_first_scan = true;
    loop {
        match fetch_report(client, args).await {
            Ok(report) => output::refresh(&report, args.output, args.language, std::mem::take(&mut is_first_scan))?,
            Err(error) if is_first_scan => return Err(error),
            Err(error) => eprintln!("error: {error:#}"),
        }
        tokio::time::sleep(args.scan_every.unwrap_or(DEFAULT_SCAN_INTERVAL)).await;
    }
}

/// Pages by name, the only order that is stable across scans, and then sorts by severity.
async fn fetch_report(client: &Client, args: &Args) -> Result<LagReport> {
    let mut clusters = Vec::new();
    let mut groups = BTreeMap::new();
    let globs =
        if args.group.is_empty() { vec![String::new()] } else { args.group.iter().map(Glob::to_string).collect() };
    for glob in globs {
        let search = GroupSearch { group: glob, sort: "name".into(), ..GroupSearch::default() };
        let mut page_query = PageQuery { cursor: None, limit: Some(MAX_PAGE_SIZE) };
        loop {
            let page = client.list_groups(&search, &page_query, args.language.tag()).await?;
            groups.extend(page.groups.into_iter().map(|group| ((group.cluster.clone(), group.group.clone()), group)));
            clusters = page.clusters;
            page_query.cursor = page.next;
            if page_query.cursor.is_none() {
                break;
            }
        }
    }
    let requested = &args.target.cluster;
    if let Some(name) = requested.iter().find(|name| clusters.iter().all(|cluster| *cluster.name != ***name)) {
        return Err(UsageError(format!("the server has no cluster {name:?}")).into());
    }
    let is_selected = |name: &str| requested.is_empty() || requested.iter().any(|requested| requested == name);
    clusters.retain(|cluster| is_selected(&cluster.name));
    let mut groups = Vec::from_iter(groups.into_values().filter(|group| is_selected(&group.cluster)));
    groups.sort_by_key(|group| (group.verdict, group.breaches.is_empty(), Reverse(group.lag)));
    Ok(LagReport { clusters, groups })
}
