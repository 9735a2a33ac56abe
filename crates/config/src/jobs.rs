//! Reads the `[jobs.NAME]` sections.

use jiff::tz::TimeZone;
use mqwarden_core::{
    job::{DirtyRowLimit, JobPolicy, Schedule},
    rules::Rule,
};

use crate::{
    parse::{self, ParseError},
    reader::Section,
    rules,
};

#[derive(Clone, Debug, Default)]
pub struct Job {
    pub policy: JobPolicy,
    /// Only the fields that `rules::read_recipients` reads are used.
    pub rule: Rule,
}

fn parse_dirty_row_limit(text: &str) -> Result<DirtyRowLimit, ParseError> {
    let limit = match text.trim().strip_suffix(['%', '％']) {
        Some(percentage) => percentage
            .trim()
            .parse()
            .ok()
            .filter(|percentage| (0.0..=100.0).contains(percentage))
            .map(|percentage: f64| DirtyRowLimit::Ratio(percentage / 100.0)),
        None => parse::parse_count(text).ok().map(DirtyRowLimit::Rows),
    };
    limit.ok_or_else(|| {
        ParseError::malformed(text, "a dirty row limit", r#"write a number of rows, or a percentage such as "0.5%""#)
    })
}

/// Returns `None` for "any".
fn parse_change_factor(text: &str) -> Result<Option<u64>, ParseError> {
    match parse::parse_count(text.trim().trim_end_matches(['x', 'X'])) {
        Ok(factor @ 2..) => Ok(Some(factor)),
        _ if text.trim().eq_ignore_ascii_case("any") => Ok(None),
        _ => Err(ParseError::malformed(text, "a valid factor", r#"write a factor of 2 or more, or "any""#)),
    }
}

/// `time_zone` is the top-level `timezone`, which the section may override.
pub fn read_job(section: &mut Section, names: &rules::DefinedNames, time_zone: Option<&TimeZone>) -> Job {
    let time_zone = section.read_value("timezone", parse::parse_time_zone).or(time_zone.cloned());
    let parse_failure_count = |text: &str| {
        let count = parse::parse_count(text).ok().filter(|count| (1..=100).contains(count));
        count.ok_or_else(|| ParseError::malformed(text, "a valid failure count", "write a number from 1 to 100"))
    };
    let defaults = JobPolicy::default();
    let policy = JobPolicy {
        schedule: section.read_value("expect", |text| Schedule::new(text, time_zone.unwrap_or_else(TimeZone::system))),
        grace_period: section.read_value("grace", parse::parse_interval).unwrap_or(defaults.grace_period),
        finish_within: section.read_value("finish_within", parse::parse_interval),
        notifies_every_run: section
            .read_value("report", parse::build_choice_parser(&[("every", true), ("failures", false)]))
            .unwrap_or(defaults.notifies_every_run),
        consecutive_failure_threshold: section
            .read_value("failures_in_a_row", parse_failure_count)
            .unwrap_or(defaults.consecutive_failure_threshold),
        max_dirty: section.read_value("max_dirty", parse_dirty_row_limit).unwrap_or(defaults.max_dirty),
        max_row_change: section.read_value("max_row_change", parse_change_factor).unwrap_or(defaults.max_row_change),
    };
    Job { policy, rule: rules::read_recipients(section, names) }
}
