//! Renders one notification: a subject that starts with the problem, and body lines in order of importance.

use jiff::{Timestamp, tz::TimeZone};
use mqwarden_core::{
    get_elapsed,
    incident::{Detail, Event, IncidentKey, IncidentKind, Notification},
};
use mqwarden_i18n::{Language, Translator, sanitize_text};
use url::Url;

use super::{
    message::{Category, Link, RenderedMessage},
    template::Templates,
};

/// The maximum number of stalled groups that the notification of a store outage lists.
const MAX_LISTED_GROUPS: usize = 50;

/// Renders notifications with the configured language, time zone, console URL and templates.
#[derive(Clone, Debug)]
pub struct Renderer {
    pub language: Language,
    pub zone: TimeZone,
    pub public_url: Url,
    /// Whether messages link to the console at `public_url`.
    pub include_links: bool,
    pub templates: Templates,
}

impl Renderer {
    pub fn translator(&self) -> &'static Translator {
        self.language.get_translator()
    }

    /// Returns the URL of the console page for the subject of `key`, or of the overview if `key` is `None`.
    pub fn build_console_url(&self, key: Option<&IncidentKey>) -> Url {
        let mut url = self.public_url.clone();
        let group = key.and_then(|key| Some((key.subject.as_str(), key.group.as_ref()?)));
        let section = key.filter(|key| !key.subject.is_cluster()).map(|key| key.subject.get_page_name());
        if let Ok(mut path) = url.path_segments_mut() {
            let cluster_page = match key.filter(|_| group.is_some()).map(|key| key.kind) {
                Some(IncidentKind::DeadLetters | IncidentKind::SkippedMessages) => "dead",
                Some(_) => "group",
                None => "",
            };
            path.pop_if_empty().push(section.unwrap_or(cluster_page));
        }
        // The name is a query parameter, since it may contain a slash, which proxies decode in a path.
        if let Some((cluster, group)) = group {
            url.query_pairs_mut()
                .extend_pairs(section.is_none().then_some(("cluster", cluster)))
                .append_pair("name", group);
        }
        url
    }

    pub(crate) fn build_link(&self, key: Option<&IncidentKey>) -> Option<Link> {
        self.include_links.then(|| Link {
            label: self.translator().get_message("label-link"),
            url: self.build_console_url(key).into(),
        })
    }

    fn format_time(&self, timestamp: Timestamp) -> String {
        timestamp.to_zoned_datetime(self.zone.clone()).strftime("%Y-%m-%d %H:%M:%S %:z").to_string()
    }

    pub fn render_test_message(&self, channel: &str) -> RenderedMessage {
        let translator = self.translator();
        let body = translator.format_message("test-body", &[("channel", &sanitize_text(channel))]);
        RenderedMessage {
            subject: translator.get_message("test-subject"),
            body,
            link: self.build_link(None),
            ..RenderedMessage::default()
        }
    }

    /// Renders `notification` with the configured templates, listing at most `max_topics` topics.
    pub fn render_notification(&self, notification: &Notification, max_topics: usize) -> RenderedMessage {
        self.templates.apply(self.render_default(notification, max_topics), notification, self, max_topics)
    }

    pub(crate) fn render_default(&self, notification: &Notification, max_topics: usize) -> RenderedMessage {
        let translator = self.translator();
        let mut lines = Vec::new();
        if notification.event == Event::Withdrawn {
            // The detail predates the end of the incident, so its measurements and advice are omitted.
            lines.push(translator.format_last_state(notification));
        } else {
            lines.extend(self.format_detail_lines(notification, max_topics));
        }
        lines.extend(self.format_time_line(notification));
        lines.extend(translator.format_classification_line(notification));
        lines.extend(translator.format_acknowledgement_line(notification));
        if Category::from(notification.event) == Category::Problem {
            lines.extend(
                translator.format_next_step(notification).map(|step| translator.format_field("label-next", &step)),
            );
        }
        RenderedMessage {
            subject: translator.format_single_subject(notification),
            body: lines.join("\n"),
            link: self.build_link(Some(&notification.key)),
            category: notification.event.into(),
            at_mobiles: notification.at_mobiles.clone(),
        }
    }

    fn format_detail_lines(&self, notification: &Notification, max_topics: usize) -> Vec<String> {
        let translator = self.translator();
        match &*notification.detail {
            Detail::Group { summary, thresholds } => {
                translator.format_group_lines(notification, summary, thresholds, max_topics)
            }
            Detail::Restarts(status) => translator.format_restart_lines(status),
            Detail::Pipeline(status) => translator.format_pipeline_lines(notification.key.kind, status),
            Detail::DataLoss(loss) => translator.format_loss_lines(loss),
            Detail::DeadLetters(dead_letters) => translator.format_dead_letter_lines(&notification.key, dead_letters),
            Detail::Skipped(skipped) => translator.format_skip_lines(skipped),
            Detail::Run(evaluated) => translator.format_run_lines(evaluated, |timestamp| self.format_time(timestamp)),
            Detail::Schedule(violation @ Some(_)) => {
                vec![translator.format_schedule_reason(violation.as_ref(), |timestamp| self.format_time(timestamp))]
            }
            Detail::Cluster { error: None } | Detail::Schedule(None) | Detail::Config { is_rejected: false } => {
                Vec::new()
            }
            Detail::Config { is_rejected: true } => vec![translator.get_message("config-effect")],
            Detail::Cluster { error: Some(error) } => {
                vec![
                    translator.format_field("label-error", &sanitize_text(error)),
                    translator.get_message("outage-effect"),
                ]
            }
            Detail::Channel { error } => {
                error.iter().map(|error| translator.format_field("label-error", &sanitize_text(error))).collect()
            }
            Detail::Store { error, stalled_groups: stall } => {
                let mut lines = Vec::new();
                if !stall.is_empty() {
                    lines.push(
                        translator.format_field("label-stuck", &translator.format_list(stall, MAX_LISTED_GROUPS)),
                    );
                }
                if let Some(error) = error {
                    lines.push(translator.format_field("label-error", &translator.describe_error(error)));
                    lines.push(translator.get_message("store-effect"));
                }
                lines
            }
        }
    }

    /// Returns the incident's start time and duration, or `None` for a run, whose detail lines include its times.
    fn format_time_line(&self, notification: &Notification) -> Option<String> {
        if matches!(*notification.detail, Detail::Run(_)) {
            return None;
        }
        let translator = self.translator();
        let started_at = notification.get_start_time();
        let elapsed = get_elapsed(started_at, notification.created_at);
        let is_follow_up = get_elapsed(notification.opened_at, notification.created_at).as_secs() > 0;
        let has_duration = is_follow_up && notification.key.kind != IncidentKind::DataLoss;
        translator.format_field_line([
            ("label-lasted", has_duration.then(|| translator.format_duration(elapsed))),
            ("label-since", Some(self.format_time(started_at))),
        ])
    }
}
