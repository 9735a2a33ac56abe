//! Prints the messages, plans and results of `mqwarden group`.

use std::io::Write;

use anyhow::Result;
use jiff::{Timestamp, tz::TimeZone};
use mqwarden_api::{
    messages::MessageLine,
    skips::{OffsetChange, OwnerView, PeekResult, RecoveryNote, RewindPlan, SkipOutcome, SkipPlan, SkipResult},
};
use mqwarden_i18n::{escape_json_controls, format_number, quote_argument, sanitize_text};
use serde::Serialize;

use super::{Format, command_line::format_execute_command};

fn print_json(value: &impl Serialize) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{}", escape_json_controls(serde_json::to_string(value)?))?)
}

/// Prints `lines`, which may contain text from a broker, and then `command` if there is one.
fn print_text(lines: &[String], command: Option<String>) -> Result<()> {
    let mut output = std::io::stdout().lock();
    for line in lines {
        writeln!(output, "{}", sanitize_text(line))?;
    }
    if let Some(command) = command {
        writeln!(output, "Nothing was changed. To execute this plan, run:\n  {command}")?;
    }
    Ok(())
}

fn format_notes(notes: &[RecoveryNote]) -> impl Iterator<Item = String> {
    notes.iter().map(|note| format!("Note: {}", note.text))
}

fn format_time(time: Timestamp) -> String {
    time.to_zoned_datetime(TimeZone::system()).strftime("%F %T %:z").to_string()
}

fn format_owner(owner: &OwnerView) -> String {
    format!("{} on {}", owner.client_id, owner.host)
}

fn format_position(message: &MessageLine) -> String {
    let broker = message.broker.as_ref().map(|broker| format!("{broker}:")).unwrap_or_default();
    let time = message.timestamp.and_then(|millis| Timestamp::from_millisecond(millis).ok());
    format!(
        "{} partition {broker}{}, offset {}, sent {}",
        message.topic,
        message.partition.unwrap_or_default(),
        message.offset.unwrap_or_default(),
        time.map_or("at an unknown time".to_owned(), format_time)
    )
}

/// The messages are JSON lines in either format. Everything else goes to stderr.
pub fn print_peek(result: &PeekResult, format: Format) -> Result<()> {
    for message in &result.messages {
        if format == Format::Text {
            eprintln!("{}:", sanitize_text(&format_position(message)));
        }
        print_json(message)?;
    }
    if result.messages.is_empty() && result.notes.is_empty() {
        eprintln!("no message is waiting");
    }
    format_notes(&result.notes).for_each(|note| eprintln!("{}", sanitize_text(&note)));
    Ok(())
}

pub fn print_skip_plan(plan: &SkipPlan, format: Format) -> Result<()> {
    if format == Format::Json {
        return print_json(plan);
    }
    let request = &plan.request;
    let mut lines = vec![match (&plan.message, request.from.zip(plan.to), &request.consumer) {
        (Some(message), Some((from, to)), _) => format!(
            "Plan: store {} message(s) starting at {}, and move the commit from {from} to {to}.",
            format_number(plan.message_count),
            format_position(message)
        ),
        (_, _, Some(consumer)) => format!("Plan: disconnect consumer {consumer}, and store its oldest message."),
        _ => "Plan: store and remove the first message of the queue.".to_owned(),
    }];
    lines.extend(plan.message.as_ref().map(serde_json::to_string).transpose()?);
    lines.extend(plan.owner.as_ref().map(|owner| format!("Consumer: {}", format_owner(owner))));
    lines.extend(format_notes(&plan.notes));
    let command = format_execute_command(&[
        ("--topic", request.topic.clone()),
        ("--partition", request.partition.clone()),
        ("--consumer", request.consumer.clone()),
        ("--from", request.from.map(|from| from.to_string())),
        ("--through", request.through.map(|through| through.to_string())),
    ]);
    print_text(&lines, Some(command))
}

pub fn print_skip_result(result: &SkipResult, group: &str, format: Format) -> Result<()> {
    if format == Format::Json {
        return print_json(result);
    }
    let count = format_number(result.numbers.len());
    let source = match (&result.partition, result.from.zip(result.to)) {
        (Some(partition), Some((from, to))) => format!("{} partition {partition}, offset {from} to {to}", result.topic),
        _ => format!("queue {}", result.topic),
    };
    let mut lines = vec![match result.outcome {
        SkipOutcome::Skipped => format!("Skipped {count} message(s): {source}."),
        SkipOutcome::AlreadySkipped => format!("Already skipped, so nothing was changed: {source}."),
        SkipOutcome::Unconfirmed => format!(
            "Finished an interrupted skip of {count} message(s): {source}. The group is past them, and a consumer may \
             have processed them."
        ),
    }];
    lines.extend(result.message.as_ref().map(serde_json::to_string).transpose()?);
    lines.extend(format_notes(&result.notes));
    if let Some(number) = result.numbers.first() {
        let group = quote_argument(group);
        lines.push(format!(
            "Stored as a dead letter. With the same broker options: mqwarden dead show {group} {number}"
        ));
    }
    lines.push(match (&result.owner, &result.restarts[..]) {
        (_, [_, ..]) => format!("Restart requested: {}.", result.restarts.join(", ")),
        (Some(owner), []) => format!("If consumer {} is hung, it needs a restart.", format_owner(owner)),
        (None, []) => "If a consumer is hung, it needs a restart.".to_owned(),
    });
    print_text(&lines, None)
}

pub fn print_rewind(plan: &RewindPlan, is_executed: bool, format: Format) -> Result<()> {
    if format == Format::Json {
        return print_json(plan);
    }
    let time = plan.request.to.parse().map_or(plan.request.to.clone(), format_time);
    if plan.changes.is_empty() {
        return print_text(&[format!("The group has committed no message since {time}, so nothing moves.")], None);
    }
    let action = if is_executed { "Rewound" } else { "Plan: rewind" };
    let mut lines = vec![format!("{action} to {time}. Up to {} message(s) repeat.", format_number(plan.repeat_count))];
    for OffsetChange { topic, partition, from, to } in &plan.changes {
        lines.push(format!(
            "  {topic} partition {partition}: offset {from} to {to}, {} repeat",
            format_number(from - to)
        ));
    }
    lines.extend(format_notes(&plan.notes));
    print_text(&lines, (!is_executed).then(|| format_execute_command(&[("--to", Some(plan.request.to.clone()))])))
}
