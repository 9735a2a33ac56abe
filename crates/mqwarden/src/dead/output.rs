//! Formats listings, plans and results of brokers' dead letters for a terminal.

use mqwarden_api::redrives::{DeadLetterListing, Redrive, RedriveAction, RedrivePlan, SourceKind, SourceNote};
use mqwarden_i18n::{format_number, sanitize_text};

use crate::lag::create_table;

/// `time` is in RFC 3339.
pub fn format_time(time: Option<&str>) -> String {
    let format_text =
        |text: &str| text.parse::<jiff::Timestamp>().map_or(sanitize_text(text), |time| format!("{time:.0}"));
    time.map_or("-".into(), format_text)
}

pub fn format_optional(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| sanitize_text(&value.to_string()))
}

pub fn format_note(note: &SourceNote) -> String {
    sanitize_text(&format!("{}: {}", note.source, note.text))
}

pub fn format_listing(listing: &DeadLetterListing) -> String {
    if listing.items.is_empty() {
        let unread_count: u64 = listing.sources.iter().map(|source| source.count).sum();
        return match (listing.is_complete, unread_count) {
            (true, _) => "no dead letters".into(),
            (false, 0) => "no dead letters were read".into(),
            (false, _) => format!("none of {} dead letter(s) is listed", format_number(unread_count)),
        };
    }
    let mut causes = create_table(["CAUSE ID", "COUNT", "ORIGIN", "ATTEMPTS", "FIRST", "LAST", "CAUSE"]);
    for group in &listing.causes {
        causes.add_row([
            sanitize_text(&group.id),
            format_number(group.count),
            format_optional(Some(group.origins.join(", ")).filter(|origins| !origins.is_empty())),
            format_optional(group.max_attempts),
            format_time(group.first_at.as_deref()),
            format_time(group.last_at.as_deref()),
            sanitize_text(&group.cause),
        ]);
    }
    let mut items = create_table(["ID", "DIED", "ORIGIN", "KEY", "ATTEMPTS", "REDRIVES", "CAUSE"]);
    for item in &listing.items {
        items.add_row([
            sanitize_text(&item.id),
            format_time(item.at.as_deref()),
            format_optional(item.origin.as_ref()),
            format_optional(item.key.as_ref()),
            format_optional(item.attempts),
            item.redrives.to_string(),
            sanitize_text(&item.cause),
        ]);
    }
    let totals = format!("{} of {} dead letter(s)", format_number(listing.items.len()), format_number(listing.count));
    format!("{}\n\n{}\n\n{totals}", causes.trim_fmt(), items.trim_fmt())
}

pub fn format_plan(plan: &RedrivePlan) -> String {
    let request = &plan.request;
    let bound = if plan.is_exact { "" } else { "up to " };
    let rate = request.rate.map(|rate| format!(", at {} a second", format_number(rate))).unwrap_or_default();
    let count = format_number(plan.count);
    let mut lines = vec![format!("Plan: {} {bound}{count} dead letter(s) of {}{rate}", request.action, request.name)];
    for source in &plan.sources {
        let description = match source.kind {
            SourceKind::Skipped => "the skipped messages of",
            SourceKind::Collected => "the collected messages of",
            SourceKind::Topic => "topic",
            SourceKind::Queue => "queue",
        };
        lines.push(format!("  from {description} {} ({} pending)", source.name, format_number(source.count)));
    }
    for destination in &plan.destinations {
        lines.push(match &destination.other_groups[..] {
            [] => format!("  to {}", destination.name),
            groups => format!("  to {}, where these groups also receive them: {}", destination.name, groups.join(", ")),
        });
    }
    match request.action {
        RedriveAction::Retry if plan.destinations.is_empty() && plan.unknown_origin_count == 0 && plan.count > 0 => {
            lines.push(format!("  to {}", request.to.as_deref().unwrap_or("the origin of each")));
        }
        RedriveAction::Collect => lines.push("  to the store".into()),
        RedriveAction::Retry | RedriveAction::Drop => {}
    }
    if plan.unknown_origin_count > 0 {
        let count = format_number(plan.unknown_origin_count);
        lines.push(format!("  {count} have an unknown origin, and stay listed unless --to names a destination"));
    }
    lines.extend(plan.notes.iter().map(|note| format!("  {}", format_note(note))));
    Vec::from_iter(lines.iter().map(|line| sanitize_text(line))).join("\n")
}

pub fn format_progress(redrive: &Redrive) -> String {
    let verb = match redrive.plan.request.action {
        RedriveAction::Retry => "retried",
        RedriveAction::Drop => "dropped",
        RedriveAction::Collect => "collected",
    };
    let failures = if redrive.failed_count > 0 {
        format!(", {} failed", format_number(redrive.failed_count))
    } else {
        String::new()
    };
    format!(
        "{} of {} dead letter(s) {verb}{failures}",
        format_number(redrive.done_count),
        format_number(redrive.plan.count)
    )
}
