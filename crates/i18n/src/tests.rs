//! Tests of the locales and of the formatting functions.

use std::{collections::BTreeSet, fs, path::Path, time::Duration};

use mqwarden_core::{
    incident::{CloseReason, Event, Subject},
    job::RunOutcome,
    restart::SupervisorState,
    rules::SeverityLevel,
    verdict::{Limit, Verdict},
};
use strum::VariantNames;

use super::*;

/// Asserts that each language has the message `{prefix}{name}` for each of `names`.
#[track_caller]
fn assert_translated<'a>(prefix: &str, names: impl IntoIterator<Item = &'a str>) {
    for name in names {
        for language in [Language::English, Language::Chinese] {
            let definition = format!("{prefix}{name} = ");
            let is_defined = language.get_source().lines().any(|line| line.starts_with(&definition));
            assert!(is_defined, "locale {} has no message {prefix}{name}", language.tag());
        }
    }
}

/// Returns the string literals in `source` that are kebab-case or are the first argument of a message lookup.
fn find_message_ids(source: &str) -> Vec<&str> {
    let segments = Vec::from_iter(source.split('"'));
    let is_id_character = |character: char| character.is_ascii_lowercase() || matches!(character, '-' | '_');
    let literals = segments.windows(2).filter(|pair| {
        let is_lookup = ["get_message(", "format_message("].iter().any(|call| pair[0].trim_end().ends_with(call));
        pair[1].chars().all(is_id_character) && (is_lookup || pair[1].trim_matches('-').contains('-'))
    });
    literals.map(|pair| pair[1]).collect()
}

#[test]
fn every_enum_variant_has_a_translation() {
    assert_translated("verdict-", Verdict::ALL.map(Verdict::as_str));
    assert_translated("close-reason-", CloseReason::ALL.iter().map(|reason| reason.as_str()));
    assert_translated("label-", Subject::BUILT_IN.iter().map(Subject::get_page_name));
    assert_translated("state-", Limit::VARIANTS.iter().copied());
    assert_translated("event-", Event::VARIANTS.iter().copied());
    assert_translated("severity-", SeverityLevel::ALL.iter().map(|level| level.as_str()));
    assert_translated("outcome-", RunOutcome::VARIANTS.iter().copied());
    assert_translated("process-", SupervisorState::VARIANTS.iter().copied());
    assert_translated("because-", [RunOutcome::Stalled, RunOutcome::Refused].map(RunOutcome::as_str));
}

#[test]
fn every_message_id_in_the_source_has_a_translation() {
    let mut id_count = 0;
    for directory in ["src", "../channels/src/render"] {
        for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(directory)).unwrap() {
            let path = entry.unwrap().path();
            if path.file_stem().is_some_and(|stem| stem == "tests") {
                continue;
            }
            let source = fs::read_to_string(path).unwrap();
            let ids = find_message_ids(&source);
            id_count += ids.len();
            assert_translated("", ids);
        }
    }
    assert!(id_count > 200, "found only {id_count} message ids");
}

#[test]
fn locales_have_the_same_message_ids_and_arguments() {
    let list_signatures = |language: Language| -> Vec<(&str, BTreeSet<&str>)> {
        let messages = language.get_source().lines().filter_map(|line| line.split_once(" = "));
        messages.map(|(id, text)| (id, text.split(' ').filter(|token| token.starts_with('$')).collect())).collect()
    };
    assert_eq!(list_signatures(Language::English), list_signatures(Language::Chinese));
}

#[test]
fn numbers_rates_and_durations_are_formatted() {
    assert_eq!([0, 999, 1204, -123_456, 1_234_567].map(format_number), ["0", "999", "1,204", "-123,456", "1,234,567"]);
    assert_eq!([0.0, 0.034, 2.56, 12345.6].map(format_rate), ["0", "0.03", "2.6", "12,346"]);
    let format_seconds = |seconds| Language::English.get_translator().format_duration(Duration::from_secs(seconds));
    assert_eq!([0, 45, 660, 371, 3601, 90_061].map(format_seconds), ["0s", "45s", "11m", "6m 11s", "1h", "1d 1h"]);
    assert_eq!(Language::Chinese.get_translator().format_duration(Duration::from_secs(371)), "6分11秒");
    assert_eq!(Language::Chinese.get_translator().format_duration(Duration::from_secs(660)), "11分钟");
}
