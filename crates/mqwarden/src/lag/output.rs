//! Formats a lag report as a table, JSON or CSV.

use std::{
    io::{self, BufWriter, IsTerminal, Write},
    time::Duration,
};

use comfy_table::{Cell, CellAlignment, Color, ColumnConstraint, ContentArrangement, Table, presets};
use mqwarden_api::groups::{GroupView, LagReport};
use mqwarden_core::verdict::Verdict;
use mqwarden_i18n::{Language, format_number, format_rate, sanitize_text};

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Table,
    Json,
    Csv,
}

pub fn open_stdout() -> impl Write {
    BufWriter::with_capacity(256 << 10, io::stdout().lock())
}

/// Writes `report`. The CSV header is written only if `is_first_scan`.
pub fn write(
    out: &mut impl Write,
    report: &LagReport,
    format: Format,
    language: Language,
    is_first_scan: bool,
) -> io::Result<()> {
    match format {
        Format::Table if report.groups.is_empty() && super::list_scan_errors(report).next().is_some() => Ok(()),
        Format::Table if report.groups.is_empty() => writeln!(out, "no groups"),
        Format::Table => writeln!(out, "{}", build_table(report, language).trim_fmt()),
        Format::Json => {
            serde_json::to_writer(&mut *out, report)?;
            writeln!(out)
        }
        Format::Csv => write_csv(out, report, is_first_scan),
    }
}

/// Prints one scan of `--watch`: a new screen, a line of JSON, or more CSV rows.
pub fn refresh(report: &LagReport, format: Format, language: Language, is_first_scan: bool) -> io::Result<()> {
    let mut out = open_stdout();
    if format == Format::Table {
        let separator = if io::stdout().is_terminal() { "\x1b[H\x1b[2J" } else { "\n" };
        let latest = report.clusters.iter().filter_map(|cluster| cluster.scanned_at).max().unwrap_or_default();
        writeln!(out, "{separator}{}", latest.to_zoned_datetime(jiff::tz::TimeZone::system()).strftime("%F %T"))?;
    }
    write(&mut out, report, format, language, is_first_scan)?;
    out.flush()?;
    super::list_scan_errors(report).for_each(|failure| eprintln!("error: {failure}"));
    Ok(())
}

fn build_table(report: &LagReport, language: Language) -> Table {
    let duration = |seconds| language.get_translator().format_duration(Duration::from_secs(seconds));
    let format_lower_bound = |partial: bool, text: String| if partial { format!(">={text}") } else { text };
    let or_unknown = |text: Option<String>| Some(text.unwrap_or("?".into()));
    let nonzero = |count: Option<u64>| count.filter(|count| *count > 0);
    // A column is shown when some group has a value for it.
    type Column<'a> = (&'static str, &'a dyn Fn(&GroupView) -> Option<String>);
    let columns: [Column; _] = [
        ("CLUSTER", &|group| (report.clusters.len() > 1).then(|| sanitize_text(&group.cluster))),
        ("GROUP", &|group| Some(sanitize_text(&group.group))),
        ("VERDICT", &|group| Some(group.verdict.as_str().into())),
        ("CONSUMERS", &|group| or_unknown(group.consumers.map(format_number))),
        ("LAG", &|group| or_unknown(group.lag.map(|lag| format_lower_bound(group.partial, format_number(lag))))),
        ("AGE", &|group| or_unknown(group.age_seconds.map(|age| format_lower_bound(group.age_partial, duration(age))))),
        ("IN/S", &|group| group.produce_rate.map(format_rate)),
        ("OUT/S", &|group| group.consume_rate.map(format_rate)),
        ("CATCH-UP", &|group| nonzero(group.catch_up_seconds).map(duration)),
        ("RETRY", &|group| nonzero(group.retry_backlog).map(format_number)),
        ("DEAD", &|group| nonzero(group.dead_letters).map(format_number)),
        ("EVIDENCE", &|group| Some(group.evidence.replace(char::is_control, " "))),
    ];
    let columns: Vec<_> =
        columns.iter().filter(|(_, value)| report.groups.iter().any(|group| value(group).is_some())).collect();
    let mut table = create_table(columns.iter().map(|(title, _)| *title));
    for group in &report.groups {
        table.add_row(columns.iter().map(|(title, value)| {
            let cell = Cell::new(value(group).unwrap_or("-".into()));
            if *title == "VERDICT" && std::env::var_os("NO_COLOR").is_none() {
                cell.fg(get_color(group.verdict))
            } else {
                cell
            }
        }));
    }
    for (column, (title, _)) in table.column_iter_mut().zip(&columns) {
        column.set_padding((0, 2));
        match *title {
            "EVIDENCE" => column.set_constraint(ColumnConstraint::LowerBoundary(comfy_table::Width::Fixed(24))),
            _ => column.set_constraint(ColumnConstraint::ContentWidth),
        };
        if !matches!(*title, "CLUSTER" | "GROUP" | "VERDICT" | "EVIDENCE") {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table
}

fn get_color(verdict: Verdict) -> Color {
    match verdict {
        Verdict::Stalled | Verdict::Offline => Color::Red,
        Verdict::Blocked | Verdict::Lagging => Color::Yellow,
        Verdict::Unknown => Color::DarkGrey,
        Verdict::Ok => Color::Green,
    }
}

fn write_csv(out: &mut impl Write, report: &LagReport, header: bool) -> io::Result<()> {
    // A spreadsheet would evaluate a cell that starts like a formula.
    let escape_formula = |escape_formula: &str| {
        if escape_formula.starts_with(['=', '+', '-', '@', '\t', '\r']) {
            format!("'{escape_formula}")
        } else {
            escape_formula.to_owned()
        }
    };
    fn format_optional(value: Option<impl ToString>) -> String {
        value.map(|value| value.to_string()).unwrap_or_default()
    }
    let mut writer = csv::Writer::from_writer(Vec::new());
    if header {
        let names = "cluster,group,verdict,consumers,lag,partial,age_seconds,consume_rate,produce_rate,catch_up_seconds,\
                     retry_backlog,dead_letters,breaches,topics,evidence,scanned_at";
        writer.write_record(names.split(','))?;
    }
    for group in &report.groups {
        let scanned_at =
            report.clusters.iter().find(|cluster| cluster.name == group.cluster).and_then(|cluster| cluster.scanned_at);
        writer.write_record([
            escape_formula(&group.cluster),
            escape_formula(&group.group),
            group.verdict.as_str().into(),
            format_optional(group.consumers),
            format_optional(group.lag),
            group.partial.to_string(),
            format_optional(group.age_seconds),
            format_optional(group.consume_rate),
            format_optional(group.produce_rate),
            format_optional(group.catch_up_seconds),
            format_optional(group.retry_backlog),
            format_optional(group.dead_letters),
            Vec::from_iter(group.breaches.iter().map(|limit| limit.as_str())).join(" "),
            escape_formula(&group.topics.join(" ")),
            escape_formula(&group.evidence),
            format_optional(scanned_at),
        ])?;
    }
    out.write_all(&writer.into_inner().map_err(|error| error.into_error())?)
}

pub fn create_table<'a>(titles: impl IntoIterator<Item = &'a str>) -> Table {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_content_arrangement(ContentArrangement::Dynamic).set_header(titles);
    table
}
