use jiff::tz::TimeZone;
use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

fn format_progress(row_count: u64, dirty_count: u64, percent: u32) -> String {
    format!(
        "[scheduler] 2027-01-04 INFO  StandAloneJobContainerCommunicator - Total {row_count} records, 900 bytes | Speed 1.00KB/s, 5 records/s | \
         Error {dirty_count} records, 4 bytes |  All Task WaitWriterTime 1,777.500s |  All Task WaitReaderTime 0.250s | Percentage {percent}.00%\r\n"
    )
}

fn parse_chunks(chunks: &[&[u8]]) -> OutputParser {
    let mut scanner = LineScanner::default();
    let mut parser = OutputParser::default();
    for chunk in chunks.iter().chain([&&b"\n"[..]]) {
        scanner.push(chunk, |line| parser.parse_line(line, Duration::ZERO));
    }
    parser
}

fn parse_output(text: &str) -> OutputParser {
    parse_chunks(&[text.as_bytes()])
}

#[test]
fn sequential_runs_are_summed_and_stats_line_overrides_them() {
    let single_run = format!(
        "DataX jobContainer starts job.\n{}{}任务平均流量   :  1.50KB/s\n读出记录总数 : 30\n",
        format_progress(5, 0, 0),
        format_progress(30, 4, 100)
    );
    let stats = parse_output(&single_run).get_stats();
    assert_eq!((stats.read_count, stats.written_count, stats.bytes_per_second), (Some(30), Some(26), Some(1536)));
    assert_eq!(stats.writer_wait_time, Some(Duration::from_millis(1_777_500)));
    let stats = parse_output(&single_run.repeat(3)).get_stats();
    assert_eq!((stats.written_count, stats.byte_count, stats.bytes_per_second), (Some(78), Some(2700), None));
    let stats = parse_output(&format!("{single_run}mqwarden-job: Read=1,200, dirty=2 colour=3")).get_stats();
    assert_eq!(
        stats,
        RunStats { read_count: Some(1200), written_count: Some(1198), dirty_count: Some(2), ..RunStats::default() }
    );
    assert_eq!(parse_output("Number of rec  :  10\nFailed record  :  1\n").get_stats().written_count, Some(9));
    assert_eq!(parse_output("Failed records are logged: 5\n").get_stats(), RunStats::default());
}

#[test]
fn outcome_depends_on_output_despite_exit_status_zero() {
    let compute_outcome =
        |status, text: &str| RunOutcome::from_exit(&Exit::Status(status), None, &parse_output(text), false);
    assert_eq!(compute_outcome(0, "done\n"), RunOutcome::Succeeded);
    assert_eq!(compute_outcome(0, &format_progress(0, 0, 100)), RunOutcome::Empty);
    assert_eq!(compute_outcome(0, &format_progress(9, 9, 100)), RunOutcome::Dirty);
    assert_eq!(compute_outcome(0, "经DataX智能分析,该任务最可能的错误原因是:\n"), RunOutcome::Failed);
    assert_eq!(compute_outcome(0, &(format_progress(9, 0, 50) + "Number of rec : 9\n")), RunOutcome::Failed);
    assert_eq!(
        [1, 137, 247].map(|status| compute_outcome(status, "")),
        [RunOutcome::Failed, RunOutcome::Killed, RunOutcome::Killed]
    );
}

const START_LINE: &str = "DataX jobContainer starts job.\n";

/// Returns the log events of a successful run. An engine writes each event at once.
fn format_run(row_count: u64, has_garbled_labels: bool) -> Vec<String> {
    let [speed_label, read_label, dirty_label] = if has_garbled_labels {
        ["??????"; 3]
    } else {
        ["记录写入速度", "读出记录总数", "读写失败总数"]
    };
    let dirty_count = row_count % 3;
    let summary = format!("{speed_label} : 5rec/s\n{read_label} : {row_count}\n{dirty_label} : {dirty_count}\n");
    let last_progress = format_progress(row_count, dirty_count, 100);
    vec![
        START_LINE.into(),
        format_progress(0, 0, 0),
        format_progress(row_count / 2, 0, 50),
        last_progress.clone(),
        last_progress,
        summary,
    ]
}

fn get_outcome(output: &str) -> RunOutcome {
    RunOutcome::from_exit(&Exit::Status(0), None, &parse_output(output), false)
}

#[test]
fn failure_is_detected_without_the_exit_status_or_the_heading() {
    let datax_error =
        "2027-01-05 19:37:57.059 [main] ERROR Engine - \n\n?DataX????,????????????:\na.DataXException: bad\n";
    let addax_error =
        "2027-01-05 19:37:57.059 [       job-0] ERROR Engine               - a.AddaxException: bad\n\tat a.B\n";
    let success = format_run(30, false).concat();
    for (error, expected_cause) in [(datax_error, "a.DataXException: bad"), (addax_error, "a.AddaxException: bad")] {
        let output =
            format!("{START_LINE}{}{error}{success}a script's own error count: 0\n", format_progress(6, 0, 100));
        assert_eq!(get_outcome(&output), RunOutcome::Failed, "{output}");
        assert_eq!(parse_output(&output).get_stats().read_count, Some(36));
        assert_eq!(Redactor::new([]).find_failure_cause(&output).as_deref(), Some(expected_cause));
    }
    let killed = format!("{START_LINE}{}", format_progress(6, 0, 0));
    assert_eq!(get_outcome(&format!("{killed}{success}")), RunOutcome::Failed);
    assert!(
        parse_output(&killed).is_interrupted() && !parse_output(&format!("{killed}{datax_error}")).is_interrupted()
    );

    let dry_run = format!("{START_LINE}jobContainer starts to do preCheck ...\n");
    for output in [&dry_run, "ERROR Engine 2 is overheating\n", "copied at: 5rec/s\nerrors: 0\n"] {
        assert_eq!(get_outcome(output), RunOutcome::Succeeded, "{output}");
    }
}

#[test]
fn sequential_runs_add_up_when_a_script_filters_out_their_summaries() {
    let output = [30, 30, 900].map(|row_count| format_run(row_count, false)[..5].concat()).concat();
    assert_eq!(parse_output(&output).get_stats().read_count, Some(960));
    assert_eq!(get_outcome(&output), RunOutcome::Succeeded);
}

#[test]
fn parallel_runs_stall_although_their_counts_alternate() {
    let mut parser = parse_output(&START_LINE.repeat(2));
    for (row_count, seconds) in [100, 200].into_iter().cycle().zip(0..10) {
        parser.parse_line(&format_progress(row_count, 0, 0), Duration::from_secs(seconds));
    }
    assert_eq!(parser.get_stats().read_count, Some(300));
    assert_eq!(parser.get_stall_duration(), Duration::from_secs(7));
}

#[test]
fn stall_duration_grows_only_when_a_count_is_repeated() {
    let mut parser = OutputParser::default();
    let stall_durations = [(1, 10), (1, 20), (1, 90), (2, 100)].map(|(row_count, elapsed_seconds)| {
        parser.parse_line(&format_progress(row_count, 0, 0), Duration::from_secs(elapsed_seconds));
        parser.get_stall_duration().as_secs()
    });
    assert_eq!(stall_durations, [0, 10, 80, 0]);
}

#[test]
fn failure_cause_retains_error_and_redacts_secrets_and_rows() {
    let redactor = Redactor::new(["hunter22".into(), "1".into()]);
    for (line, expected) in [
        ("Error: hunter22 is wrong for user 1 at 12", "Error: *** is wrong for user *** at 12"),
        (
            "error: cannot reach mysql://shop:p@ss/w@db/x?user=a&password=zz&b=2",
            "error: cannot reach mysql://***@db/x?user=a&password=***&b=2",
        ),
        ("error: jdbc:oracle:thin:scott/tiger@db:5", "error: jdbc:oracle:thin:***@db:5"),
        ("Error: Duplicate entry 'Li's' for key 'PRIMARY'", "Error: Duplicate entry *** for key 'PRIMARY'"),
        ("ERROR: Key (phone)=(138) already exists.", "ERROR: Key (phone)=(***) already exists."),
        ("a.NumberFormatException: For input string: \"Li\"", "a.NumberFormatException: For input string: ***"),
        ("错误 String[\"Li\"]不能转为Long", "错误 String[***]不能转为Long"),
        ("error at offset 5 {\"job\": {\"pass\": \"hunt", "error at offset 5 …"),
        (
            "a.DataXException: Code:[Framework-14], Description:[Too dirty].  - 6 rows",
            "Code:[Framework-14] Too dirty: 6 rows",
        ),
    ] {
        let output = format!(
            "starting\n{line}\n\tat a.b.Error(Error.java)\n{{\"record\":[\"error\"]}}\n{}",
            format_progress(1, 1, 0)
        );
        assert_eq!(redactor.find_failure_cause(&output).as_deref(), Some(expected));
    }
    assert_eq!(redactor.find_failure_cause("some private row\n"), None);
}

#[test]
fn job_file_parses_json_lenient_json_and_yaml() {
    for text in [
        r#"{"job": {"dingTalkReporter": {"accessToken": "t0ken", "title": "\u5907\u4efd", "x": {"title": 1}}, "title": "no", "password": "pw"}}"#,
        "\u{feff}{job: {n: ${n} url: 'a://b' // it's {\r\n DingTalkReporter: {title: '备份' accessToken: '$t',}, db_password: \"${p}\",",
        "job:\n  url: jdbc:mysql://db/x # it's\n  dingTalkReporter:\n    accessToken: t0ken\n    title: 备份\n  reader:\n    title: no\n    password: pw\n",
    ] {
        let file = JobFile::parse(text, ["-p-Dt=t0ken", "-Dp='pw'"].into_iter());
        let robot_config = file.robot_config.expect(text);
        assert_eq!(
            (robot_config.access_token.as_deref(), robot_config.title.as_deref(), robot_config.secret),
            (Some("t0ken"), Some("备份"), None),
            "{text}"
        );
        assert!(["pw", "t0ken"].iter().all(|secret| file.secrets.iter().any(|actual| actual == secret)), "{text}");
    }
}

#[test]
fn unquoted_yaml_value_runs_to_the_end_of_its_line() {
    let text = "job:\r\n  content:\r\n    - password: it's a, b:c\r\n  dingTalkReporter:\r\n    secret: ~\r\n    title: 夜间 备份#2  # note\r\n";
    let file = JobFile::parse(text, std::iter::empty());
    assert!(file.secrets.iter().any(|secret| secret == "it's a, b:c"), "{:?}", file.secrets);
    let robot_config = file.robot_config.unwrap();
    assert_eq!(robot_config.title.as_deref(), Some("夜间 备份#2"));
    assert_eq!(robot_config.secret, None);
}

fn parse_timestamp(text: &str) -> Timestamp {
    text.parse().unwrap()
}

fn build_run(outcome: RunOutcome, row_count: u64) -> Run {
    let stats = RunStats { read_count: Some(row_count), ..RunStats::default() }.with_written_count();
    Run {
        id: format!("{outcome:?}{row_count}"),
        outcome,
        stats,
        ended_at: Some(Timestamp::UNIX_EPOCH),
        ..Run::default()
    }
}

#[test]
fn anomalies_are_detected_from_earlier_runs() {
    let baseline_runs =
        [990_000, 12, 1_000_000, 1_010_000].map(|row_count| build_run(RunOutcome::Succeeded, row_count));
    let find_anomalies =
        |run: Run, earlier_runs: &[Run]| JobPolicy::default().evaluate_run(&run, earlier_runs).anomalies;
    assert_eq!(
        find_anomalies(build_run(RunOutcome::Succeeded, 13), &baseline_runs),
        [Anomaly::RowCount { median: 1_000_000 }]
    );
    assert_eq!(find_anomalies(build_run(RunOutcome::Succeeded, 400_000), &baseline_runs), []);
    assert_eq!(find_anomalies(build_run(RunOutcome::Succeeded, 13), &baseline_runs[2..]), []);
    let earlier_runs =
        [build_run(RunOutcome::Killed, 1), build_run(RunOutcome::Empty, 0), build_run(RunOutcome::Failed, 2)];
    assert_eq!(find_anomalies(build_run(RunOutcome::Failed, 3), &earlier_runs), [Anomaly::Failures(2)]);
    let mut dirty_run = build_run(RunOutcome::Dirty, 1000);
    dirty_run.stats.dirty_count = Some(10);
    let anomalies =
        [DirtyRowLimit::Rows(9), DirtyRowLimit::Rows(10), DirtyRowLimit::Ratio(0.009), DirtyRowLimit::Ratio(0.01)].map(
            |max_dirty| JobPolicy { max_dirty, ..JobPolicy::default() }.evaluate_run(&dirty_run, &[]).anomalies.len(),
        );
    assert_eq!(anomalies, [1, 0, 1, 0]);
}

fn find_missed_time(cron: &str, zone: &str, started_at: &str, now: &str) -> Option<Timestamp> {
    let policy = JobPolicy {
        schedule: Some(Schedule::new(cron, TimeZone::get(zone).unwrap()).unwrap()),
        ..JobPolicy::default()
    };
    let job_status = JobStatus {
        latest_run: Some(Run { started_at: parse_timestamp(started_at), ..build_run(RunOutcome::Succeeded, 1) }),
        ..JobStatus::default()
    };
    match policy.find_schedule_violation(
        &job_status,
        MonitoringPeriod { started_at: Timestamp::UNIX_EPOCH, downtime: None },
        parse_timestamp(now),
    )? {
        ScheduleViolation::NotStarted { due_at, .. } => Some(due_at),
        other => panic!("{other:?}"),
    }
}

#[test]
fn dst_transition_causes_no_false_or_missed_violation() {
    let is_missed_in_berlin =
        |started_at, now| find_missed_time("30 2 * * *", "Europe/Berlin", started_at, now).is_some();
    // 02:30 does not exist on 28 March, and cron runs the job at 03:00.
    assert!(
        !is_missed_in_berlin("2027-03-27T02:30+01", "2027-03-28T03:05+02")
            && !is_missed_in_berlin("2027-03-28T03:00+02", "2027-03-28T12:00+02")
    );
    assert!(is_missed_in_berlin("2027-03-27T02:30+01", "2027-03-28T03:41+02"));
    // 02:30 occurs twice on 31 October. cron uses the first occurrence, and Quartz the second.
    assert!(
        !is_missed_in_berlin("2027-10-31T02:30+02", "2027-10-31T12:00+01")
            && !is_missed_in_berlin("2027-10-30T02:30+02", "2027-10-31T02:35+01")
    );
    assert!(is_missed_in_berlin("2027-10-30T02:30+02", "2027-10-31T02:41+01"));
}

#[test]
fn weekdays_are_numbered_as_each_scheduler_does() {
    for (cron, due_at) in
        [("0 3 * * 1", "04"), ("0 0 3 * * 1", "04"), ("0 0 3 ? * 1", "03"), ("0 0/30 3 ? * mon *", "04")]
    {
        let due_at = parse_timestamp(&format!("2027-01-{due_at}T03:00+08"));
        let actual = find_missed_time(cron, "Asia/Shanghai", "2027-01-01T00:00Z", "2027-01-05T00:00Z").unwrap();
        assert_eq!(actual.as_second() / 3600, due_at.as_second() / 3600, "{cron}");
    }
    assert!(["30 2 * *", "0 0 30 2 *"].iter().all(|cron| Schedule::new(cron, TimeZone::UTC).is_err()));
}

#[test]
fn server_downtime_is_flagged_and_times_before_monitoring_are_ignored() {
    let policy = JobPolicy { schedule: Schedule::new("30 2 * * *", TimeZone::UTC).ok(), ..JobPolicy::default() };
    let find_violation = |since, downtime| {
        policy.find_schedule_violation(
            &JobStatus::default(),
            MonitoringPeriod { started_at: parse_timestamp(since), downtime },
            parse_timestamp("2027-01-05T09:00Z"),
        )
    };
    let due_at = parse_timestamp("2027-01-05T02:30Z");
    let downtime = (parse_timestamp("2027-01-05T01:00Z"), parse_timestamp("2027-01-05T08:00Z"));
    assert_eq!(find_violation("2027-01-05T02:31Z", None), None);
    assert_eq!(
        find_violation("2027-01-01T00:00Z", Some(downtime)),
        Some(ScheduleViolation::NotStarted { due_at, was_server_down: true })
    );
    assert_eq!(
        find_violation("2027-01-01T00:00Z", Some((downtime.1, downtime.1))),
        Some(ScheduleViolation::NotStarted { due_at, was_server_down: false })
    );
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn stats_are_independent_of_chunk_size_and_noise(
        noise in prop::collection::vec(any::<u8>(), 0..6000), row_count: u64, chunk_size in 1usize..5000,
    ) {
        let summary = format!("\n?? : 5rec/s\r\n?? : {row_count}\r\n?? : 3");
        let output = [&noise[..], format_progress(row_count, 0, 100).as_bytes(), &noise, summary.as_bytes()].concat();
        let stats = parse_chunks(&Vec::from_iter(output.chunks(chunk_size))).get_stats();
        prop_assert_eq!((stats.read_count, stats.dirty_count), (Some(row_count), Some(3)));
    }

    #[test]
    fn parallel_runs_add_up_in_any_interleaving(
        row_counts in prop::collection::vec(prop_oneof![0u64..4, 0u64..10_000], 1..6),
        choices in prop::collection::vec(any::<prop::sample::Index>(), 36),
        has_garbled_labels: bool,
    ) {
        let mut runs = Vec::from_iter(row_counts.iter().map(|count| format_run(*count, has_garbled_labels)));
        let mut output = String::new();
        for choice in choices.iter().take(runs.iter().map(Vec::len).sum()) {
            let index = choice.index(runs.len());
            output += &runs[index].remove(0);
            runs.retain(|events| !events.is_empty());
        }
        let parser = parse_output(&output);
        prop_assert_eq!(parser.get_stats().read_count, Some(row_counts.iter().sum::<u64>()));
        prop_assert_eq!(parser.get_stats().dirty_count, Some(row_counts.iter().map(|count| count % 3).sum::<u64>()));
        prop_assert_eq!(parser.get_stats().byte_count, Some(900 * row_counts.len() as u64));
        prop_assert!(!parser.has_failed());
    }

    #[test]
    fn arbitrary_text_causes_no_panic_and_leaks_no_secret(
        text in r#"(["'{}:,\\\n $#/*é错]|error|dingTalkReporter|title|password|mqwarden-job: read=|Average   bps : |[0-9]{1,30}|s3cret){0,60}"#,
    ) {
        parse_output(&text).get_stats();
        JobFile::parse(&text, text.split(' '));
        prop_assert!(!Redactor::new(["s3cret".into()]).find_failure_cause(&text).unwrap_or_default().contains("s3cret"));
    }
}
