//! Loads a language's Fluent messages and formats them.

use std::{str::FromStr, sync::OnceLock, time::Duration};

use fluent_bundle::{FluentArgs, FluentResource, concurrent::FluentBundle};
use mqwarden_core::verdict::Verdict;

use crate::text::{format_number, sanitize_text};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Language {
    #[default]
    English,
    Chinese,
}

impl Language {
    pub fn tag(self) -> &'static str {
        match self {
            Self::English => "en",
            Self::Chinese => "zh-CN",
        }
    }

    pub fn get_translator(self) -> &'static Translator {
        static TRANSLATORS: [OnceLock<Translator>; 2] = [const { OnceLock::new() }; 2];
        TRANSLATORS[self as usize].get_or_init(|| Translator::new(self, &[]))
    }

    pub(crate) fn get_source(self) -> &'static str {
        match self {
            Self::English => include_str!("../locales/en.ftl"),
            Self::Chinese => include_str!("../locales/zh-CN.ftl"),
        }
    }
}

impl FromStr for Language {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().split(['-', '_', '.']).next() {
            Some("en") => Ok(Self::English),
            Some("zh") => Ok(Self::Chinese),
            _ => Err(format!("language {text:?} is not supported; use \"en\" or \"zh-CN\"")),
        }
    }
}

pub struct Translator {
    bundle: FluentBundle<FluentResource>,
    pub(crate) language: Language,
}

impl Translator {
    /// Loads the built-in messages of `language`, and the Fluent resources in `extra_sources`.
    pub fn new(language: Language, extra_sources: &[&str]) -> Self {
        let mut bundle = FluentBundle::new_concurrent(vec![
            language.tag().parse().expect("Language::tag must be a valid language tag"),
        ]);
        // Unicode isolation marks are invisible, and users would copy them together with names.
        bundle.set_use_isolating(false);
        for source in [language.get_source()].iter().chain(extra_sources) {
            let resource =
                FluentResource::try_new((*source).to_owned()).expect("a built-in locale must be valid Fluent");
            bundle.add_resource(resource).expect("built-in message ids must be unique");
        }
        Self { bundle, language }
    }

    pub fn format_message(&self, id: &str, arguments: &[(&str, &str)]) -> String {
        let Some(pattern) = self.bundle.get_message(id).and_then(|message| message.value()) else {
            debug_assert!(false, "locale {} has no message {id:?}", self.language.tag());
            return id.to_owned();
        };
        let arguments = FluentArgs::from_iter(arguments.iter().copied());
        let mut errors = Vec::new();
        let text = self.bundle.format_pattern(pattern, Some(&arguments), &mut errors).into_owned();
        debug_assert!(errors.is_empty(), "formatting message {id:?} failed: {errors:?}");
        text
    }

    pub fn get_message(&self, id: &str) -> String {
        self.format_message(id, &[])
    }

    pub fn format_verdict(&self, verdict: Verdict) -> String {
        self.get_message(&format!("verdict-{}", verdict.as_str()))
    }

    /// Formats `duration` in its two largest units, rounded down.
    pub fn format_duration(&self, duration: Duration) -> String {
        let seconds = duration.as_secs();
        // Chinese abbreviates the minute unit when seconds follow it.
        let is_before_seconds = seconds < 3600 && !seconds.is_multiple_of(60);
        let minute_id = if is_before_seconds { "unit-minute-short" } else { "unit-minute" };
        let parts = [("unit-day", seconds / 86400), ("unit-hour", seconds / 3600 % 24), (minute_id, seconds / 60 % 60)];
        let parts = parts.into_iter().skip_while(|(_, count)| *count == 0).chain([("unit-second", seconds % 60)]);
        let significant_parts = parts.take(2).enumerate().filter(|(index, (_, count))| *index == 0 || *count > 0);
        Vec::from_iter(
            significant_parts.map(|(_, (unit, count))| self.format_message(unit, &[("n", &format_number(count))])),
        )
        .join(&self.get_message("unit-joint"))
    }

    /// Joins the first `max_count` of `names` with commas, and appends the number of omitted names.
    pub fn format_list<T: AsRef<str>>(&self, names: &[T], max_count: usize) -> String {
        let mut parts: Vec<_> = names.iter().take(max_count).map(|name| sanitize_text(name.as_ref())).collect();
        parts.extend(
            (names.len() > max_count)
                .then(|| self.format_message("and-more", &[("n", &format_number(names.len() - max_count))])),
        );
        parts.join(&self.get_message("list-joint"))
    }
}
