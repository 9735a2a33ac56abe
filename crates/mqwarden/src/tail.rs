//! `mqwarden tail`

use std::io::{BufWriter, Write};

use anyhow::{Context, Result, ensure};
use jiff::{Timestamp, tz::TimeZone};
use mqwarden_api::messages::MessageLine;
use mqwarden_brokers::log::LogReader;
use mqwarden_config::parse::parse_past_time;
use mqwarden_core::log::{LogPartition, LogRange};
use mqwarden_filter::ScriptRunner;
use mqwarden_i18n::{escape_json_controls, format_number, sanitize_text};
use mqwarden_recovery::sample::fetch_matching;

use crate::{exit::UsageError, filter::FilterArgs, options::BrokerArgs};

#[derive(clap::Args)]
pub struct Args {
    #[arg(long)]
    topic: String,
    /// A filter expression, such as "origin = 'mainland' AND body.price > 10"
    #[arg(long, value_name = "EXPR")]
    filter: Option<String>,
    #[command(flatten)]
    others: FilterArgs,
    /// The number of latest messages to read from each partition
    #[arg(long, short = 'n', value_name = "COUNT", default_value_t = 100, conflicts_with_all = ["offset", "since"])]
    last: u32,
    /// Read only this partition, such as 3, or BROKER:3 on RocketMQ
    #[arg(long)]
    partition: Option<LogPartition>,
    /// Start at this offset. A topic with several partitions requires --partition
    #[arg(long, value_parser = clap::value_parser!(i64).range(0..), conflicts_with = "since")]
    offset: Option<i64>,
    /// Start at this time, such as "2027-01-05 09:00", or "2h" for two hours ago
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// Keep printing new messages as they arrive
    #[arg(long, short)]
    follow: bool,
    #[command(flatten)]
    target: BrokerArgs,
}

/// Parses the value of the time flag `flag`. A local time is in `time_zone`, or else in the system's.
pub fn parse_time_flag(flag: &str, text: Option<&str>, time_zone: Option<&TimeZone>) -> Result<Option<Timestamp>> {
    let time_zone = time_zone.cloned().unwrap_or_else(TimeZone::system);
    let time = text.map(|text| parse_past_time(text, Timestamp::now(), &time_zone));
    Ok(time.transpose().map_err(|error| UsageError(format!("{flag}: {error}")))?)
}

impl Args {
    /// Returns the retained range of each partition that `--partition` selects.
    async fn list_selected_ranges(&self, reader: &LogReader) -> Result<Vec<LogRange>> {
        let mut results = reader.list_ranges_by_partition().await;
        if let Some(selected) = &self.partition {
            let partition_count = results.len();
            results.retain(|partition, _| selected.matches_partition(partition));
            ensure!(
                !results.is_empty(),
                UsageError(format!("--partition: {selected} is not among the topic's {partition_count} partition(s)"))
            );
        }
        let ranges = results
            .into_iter()
            .map(|(partition, result)| result.with_context(|| format!("partition {partition} is unavailable")));
        ranges.collect()
    }

    /// Returns the ranges to print.
    async fn select_ranges(&self, reader: &LogReader, since: Option<Timestamp>) -> Result<Vec<LogRange>> {
        let mut ranges = self.list_selected_ranges(reader).await?;
        if let Some(offset) = self.offset {
            let [LogRange { partition, start, end }] = &mut ranges[..] else {
                let example = ranges.first().map(|range| range.partition.to_string()).unwrap_or_default();
                return Err(
                    UsageError(format!("--offset requires one partition, such as --partition {example}")).into()
                );
            };
            ensure!(
                offset <= *end,
                UsageError(format!("--offset: {offset} is past the end of partition {partition}, {end}"))
            );
            // The stream reports the offsets below the retained range as deleted.
            *start = offset;
        } else if let Some(since) = since {
            let mut offsets = reader.find_offsets_by_partition(since).await;
            for range in &mut ranges {
                range.start = offsets.remove(&range.partition).transpose()?.unwrap_or(range.start);
            }
        } else {
            ranges.iter_mut().for_each(|range| range.start = range.start.max(range.end - i64::from(self.last)));
        }
        if self.follow {
            ranges.iter_mut().for_each(|range| range.end = i64::MAX);
        }
        Ok(ranges)
    }
}

pub async fn run(args: Args) -> Result<()> {
    let filter = args.others.build_filter(args.filter.as_deref()).await?;
    let config = args.target.load_config(|_| false)?;
    let [cluster] = Vec::from_iter(config.clusters.values())[..] else {
        return Err(UsageError("choose one cluster with --cluster".into()).into());
    };
    let since = parse_time_flag("--since", args.since.as_deref(), config.time_zone.as_ref())?;
    let reader = LogReader::open(&cluster.settings, &args.topic).await?;
    let mut stream = reader.read_ranges(&args.select_ranges(&reader, since).await?)?;
    let mut output = BufWriter::new(std::io::stdout());
    let mut script_runner = ScriptRunner::default();
    let mut read_count = 0;
    let mut match_count = 0;
    while let Some(batch) = fetch_matching(&mut script_runner, &filter, &mut stream).await? {
        read_count += batch.read_count;
        if let Some(offsets) = batch.deleted_offsets {
            eprintln!(
                "partition {}: offsets {} to {} have been deleted",
                batch.partition,
                offsets.start,
                offsets.end - 1
            );
        }
        for (record, script_error) in batch.records {
            if let Some(reason) = script_error.or(record.message.decode_error.clone()) {
                eprintln!("message {}: {}", sanitize_text(&record.message.id), sanitize_text(&reason));
                continue;
            }
            match_count += 1;
            writeln!(output, "{}", escape_json_controls(serde_json::to_string(&MessageLine::from(&record))?))?;
        }
        output.flush()?;
    }
    eprintln!("{} of {} message(s) matched", format_number(match_count), format_number(read_count));
    Ok(())
}
