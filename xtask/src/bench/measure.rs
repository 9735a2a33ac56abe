//! Measures time and process resources, and prints the result tables.

use std::{
    fs,
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use mqwarden_lab::{find_free_port, process::Process};
use tempfile::TempDir;

/// `time_runs` starts no further run after this duration.
const MAX_MEASUREMENT_DURATION: Duration = Duration::from_secs(8);

pub fn median(values: Vec<f64>) -> f64 {
    percentile(values, 50)
}

pub fn percentile(mut values: Vec<f64>, rank: usize) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() * rank / 100]
}

/// Returns the median seconds of up to `max_run_count` runs, and the last run's result.
pub fn time_runs<T>(max_run_count: usize, mut run: impl FnMut() -> Result<T>) -> Result<(f64, T)> {
    let start = Instant::now();
    let mut times = Vec::new();
    loop {
        let started = Instant::now();
        let result = run()?;
        times.push(started.elapsed().as_secs_f64());
        if times.len() == max_run_count || start.elapsed() > MAX_MEASUREMENT_DURATION {
            return Ok((median(times), result));
        }
    }
}

/// Returns the CPU seconds of the running threads of `process`.
pub fn get_cpu_seconds(process: &Process) -> Result<f64> {
    let threads = fs::read_dir(format!("/proc/{}/task", process.child.id()))?.flatten();
    let used = threads.filter_map(|thread| {
        fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse::<f64>().ok()
    });
    Ok(used.sum::<f64>() / 1e9)
}

/// Returns the CPU seconds of `process`, including exited threads and children, with a resolution of 10 ms.
pub fn get_tree_cpu_seconds(process: &Process) -> Result<f64> {
    let id = process.child.id();
    let ticks = fs::read_dir("/proc")?.flatten().filter_map(|entry| {
        let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
        let pid = stat.split(' ').next()?;
        let fields = Vec::from_iter(stat.rsplit_once(") ")?.1.split(' '));
        let times = fields[11..15].iter().filter_map(|ticks| ticks.parse::<f64>().ok());
        [pid, fields[1]].contains(&&*id.to_string()).then(|| times.sum::<f64>())
    });
    Ok(ticks.sum::<f64>() / 100.0)
}

/// Returns the peak resident memory of `process` in MB.
pub fn get_peak_memory(process: &Process) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{}/status", process.child.id()))?;
    let kilobytes =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse::<f64>().ok());
    Ok(kilobytes.context("the process status has no VmHWM")? / 1024.0)
}

pub fn get_text(url: &str, headers: &[(&str, &str)]) -> Result<String> {
    let request = headers
        .iter()
        .fold(mqwarden_lab::build_http_client().get(url), |request, (name, value)| request.header(*name, *value));
    let mut response = request.config().timeout_global(Some(Duration::from_secs(900))).build().call()?;
    ensure!(response.status().is_success(), "{url}: {}", response.status());
    Ok(response.body_mut().with_config().limit(u64::MAX).read_to_string()?)
}

/// Returns the value of `label` and the sample value, for each sample of `metric`.
pub fn parse_samples<'a>(text: &'a str, metric: &'a str, label: &'a str) -> impl Iterator<Item = (&'a str, f64)> {
    text.lines().filter_map(move |line| {
        let (labels, value) = line.strip_prefix(metric)?.strip_prefix('{')?.split_once("} ")?;
        let label_value = labels.split(',').find_map(|pair| pair.strip_prefix(label)?.strip_prefix('='))?;
        Some((label_value.trim_matches('"'), value.parse().ok()?))
    })
}

/// A running `mqwarden serve`.
pub struct Server {
    pub process: Process,
    pub url: String,
    _directory: TempDir,
}

impl Server {
    pub fn start(binary: &Path, config: &str) -> Result<Self> {
        let directory = mqwarden_lab::create_temp_directory("bench")?;
        let port = find_free_port();
        let address = format!("127.0.0.1:{port}");
        fs::write(directory.path().join("mqwarden.toml"), config)?;
        let mut command = Command::new(binary);
        let mut process = mqwarden_lab::start_server(
            command.args(["serve", "--listen", &address]).current_dir(&directory),
            &directory.path().join("log"),
            port,
        )?;
        let url = format!("http://{address}");
        process.wait_until_ready("mqwarden", || get_text(&format!("{url}/-/ready"), &[]))?;
        Ok(Self { process, url, _directory: directory })
    }
}

pub fn print_heading(title: &str) {
    println!("\n### {title}\n\n| Measure | mqwarden | Against | Result | Target |\n|---|---|---|---|---|");
}

pub fn format_milliseconds(seconds: f64) -> String {
    format!("{:.*} ms", usize::from(seconds < 0.1), seconds * 1000.0)
}

/// Formats `seconds` per item as a rate.
pub fn format_rate(seconds: f64) -> String {
    format!("{:.1}k/s", 0.001 / seconds)
}

pub fn format_percentage(fraction: f64) -> String {
    format!("{:.2}%", fraction * 100.0)
}

pub fn format_megabytes(megabytes: f64) -> String {
    format!("{megabytes:.*} MB", usize::from(megabytes < 10.0))
}

pub fn print_row(label: &str, own_value: &str) {
    println!("| {label} | {own_value} | | | |");
}

fn format_outcome(is_met: bool) -> &'static str {
    if is_met { "met" } else { "**missed**" }
}

/// Prints mqwarden's cost beside a peer's. `target` is the required ratio of the peer's cost to mqwarden's.
pub fn print_comparison(
    label: &str,
    format_value: fn(f64) -> String,
    own_value: f64,
    (peer, peer_value): (&str, f64),
    target: Option<f64>,
) {
    let ratio = peer_value / own_value;
    let target = target.map(|target| format!("{target}x: {}", format_outcome(ratio >= target))).unwrap_or_default();
    println!(
        "| {label} | {} | {peer} {} | {ratio:.*}x | {target} |",
        format_value(own_value),
        format_value(peer_value),
        if ratio < 10.0 { 2 } else { 0 }
    );
}

/// Prints mqwarden's cost beside the limit `max_value`.
pub fn print_limit(label: &str, format_value: fn(f64) -> String, own_value: f64, max_value: Option<f64>) {
    let target = max_value
        .map(|max_value| format!("{}: {}", format_value(max_value), format_outcome(own_value <= max_value)))
        .unwrap_or_default();
    println!("| {label} | {} | | | {target} |", format_value(own_value));
}
