//! Prints the matches, the progress and the coverage of a search.

use std::io::{BufWriter, Write};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use mqwarden_api::find::{FindPage, FoundMessage, StoredMatch};
use mqwarden_i18n::{escape_json_controls, format_number, sanitize_text};

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Format {
    /// One JSON line for each message. The rest is text on standard error
    #[default]
    Lines,
    /// One JSON document with the messages, the stored matches and the coverage
    Json,
}

pub struct Printer {
    format: Format,
    /// Drawn only if standard error is a terminal.
    progress: ProgressBar,
    /// All pages so far. It has no messages in the format `Lines`, which prints them at once.
    result: FindPage,
}

fn extend_distinct<T: PartialEq>(items: &mut Vec<T>, new_items: Vec<T>) {
    for item in new_items {
        if !items.contains(&item) {
            items.push(item);
        }
    }
}

fn write_lines(messages: &[FoundMessage]) -> Result<()> {
    let mut output = BufWriter::new(std::io::stdout().lock());
    for message in messages {
        writeln!(output, "{}", escape_json_controls(serde_json::to_string(message)?))?;
    }
    Ok(output.flush()?)
}

fn format_stored_match(stored: &StoredMatch) -> String {
    let mut line = format!("{} {}: {} at {}, id {}", stored.kind, stored.name, stored.state, stored.at, stored.id);
    line.extend(stored.key.as_ref().map(|key| format!(", key {key}")));
    line.extend(stored.number.map(|number| format!(", number {number}")));
    line.extend((!stored.reason.is_empty()).then(|| format!(": {}", stored.reason)));
    line
}

impl Printer {
    pub fn new(format: Format) -> Result<Self> {
        let style = ProgressStyle::with_template("{wide_bar} {percent}% {msg}, {eta} left")?;
        Ok(Self { format, progress: ProgressBar::new(0).with_style(style), result: FindPage::default() })
    }

    pub fn has_failure(&self) -> bool {
        self.result.coverage.has_failure()
    }

    pub fn print_page(&mut self, page: FindPage) -> Result<()> {
        let FindPage { messages, stored, warnings, summary, coverage, complete, .. } = page;
        match self.format {
            Format::Lines => self.progress.suspend(|| write_lines(&messages))?,
            Format::Json => self.result.messages.extend(messages),
        }
        extend_distinct(&mut self.result.stored, stored);
        extend_distinct(&mut self.result.warnings, warnings);
        self.progress.set_length(coverage.sum_counts(|partition| partition.end.abs_diff(partition.start)));
        self.progress.set_position(coverage.sum_counts(|partition| partition.next.abs_diff(partition.start)));
        self.progress.set_message(format!(
            "{} read, {} found",
            format_number(coverage.sum_counts(|partition| partition.read_count)),
            format_number(coverage.sum_counts(|partition| partition.match_count))
        ));
        self.result.summary = summary;
        self.result.coverage = coverage;
        self.result.complete = complete;
        Ok(())
    }

    /// Prints the coverage of the pages that have been printed, if there are any.
    pub fn print_summary(self, is_cancelled: bool) -> Result<()> {
        self.progress.finish_and_clear();
        let FindPage { stored, warnings, summary, .. } = &self.result;
        if is_cancelled {
            eprintln!(
                "The search was cancelled{}.",
                if summary.is_empty() { " before it had read anything" } else { "" }
            );
        }
        if self.format == Format::Lines {
            let lines = stored.iter().map(format_stored_match).chain(warnings.iter().chain(summary).cloned());
            lines.for_each(|line| eprintln!("{}", sanitize_text(&line)));
        } else if !summary.is_empty() {
            writeln!(std::io::stdout(), "{}", escape_json_controls(serde_json::to_string(&self.result)?))?;
        }
        Ok(())
    }
}
