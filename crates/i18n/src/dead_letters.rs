//! The text of the incidents of a broker's dead letters and of skipped messages.

use mqwarden_core::incident::{DeadLetters, IncidentKey, Skip, SkippedMessages};

use crate::{Translator, format_number, next_step::quote_argument, sanitize_text};

const MAX_LISTED_GROUPS: usize = 5;

/// Returns the `dead` command that runs `verb` on the subject of `key`.
pub(crate) fn format_dead_command(verb: &str, key: &IncidentKey) -> String {
    let name = quote_argument(key.group.as_deref().unwrap_or_default());
    format!("mqwarden dead {verb} {name} --cluster {}", quote_argument(key.subject.as_str()))
}

impl Translator {
    pub(crate) fn format_dead_letter_state(&self, dead_letters: &DeadLetters) -> String {
        self.format_message("dead-new", &[("n", &format_number(dead_letters.new_count))])
    }

    pub(crate) fn format_dead_letter_reason(&self, dead_letters: &DeadLetters) -> String {
        let pending_count = self.format_optional_value(dead_letters.pending_count.map(format_number), false);
        self.format_message("dead-pending", &[("topic", &sanitize_text(&dead_letters.topic)), ("n", &pending_count)])
    }

    pub fn format_dead_letter_lines(&self, key: &IncidentKey, dead_letters: &DeadLetters) -> Vec<String> {
        let mut lines = vec![self.format_dead_letter_reason(dead_letters)];
        if dead_letters.groups.iter().any(|group| key.group.as_ref() != Some(group)) {
            lines.push(self.format_field("label-groups", &self.format_list(&dead_letters.groups, MAX_LISTED_GROUPS)));
        }
        lines
    }

    pub(crate) fn format_dead_letter_step(&self, key: &IncidentKey) -> String {
        let list_command = format_dead_command("list", key);
        // `--all` includes the dead letters that predate the incident, so a pasted command must only preview.
        let retry_command = format!("{} --all --dry-run", format_dead_command("retry", key));
        self.format_message("next-dead-letters", &[("list", &list_command), ("retry", &retry_command)])
    }

    pub(crate) fn format_skipped_state(&self, skipped: &SkippedMessages) -> String {
        match skipped.stored_count {
            0 => self.get_message("skipped-none"),
            stored_count => self.format_message("skipped-stored", &[("n", &format_number(stored_count))]),
        }
    }

    pub fn format_skip_lines(&self, skipped: &SkippedMessages) -> Vec<String> {
        skipped.skips.iter().map(|skip| self.format_skip(skip)).collect()
    }

    fn format_skip(&self, skip: &Skip) -> String {
        let Skip { topic, first_offset, last_offset, .. } = skip;
        let position = match &skip.partition {
            None => sanitize_text(topic),
            Some(partition) => {
                let offsets = if first_offset == last_offset {
                    first_offset.to_string()
                } else {
                    format!("{first_offset}–{last_offset}")
                };
                let partition = sanitize_text(&format!("{topic}[{partition}]"));
                self.format_message("skipped-position", &[("partition", &partition), ("offsets", &offsets)])
            }
        };
        let message_id = if skip.is_unfinished { "skipped-unfinished" } else { "skipped-by" };
        self.format_message(message_id, &[("position", &position), ("actor", &sanitize_text(&skip.actor))])
    }
}
