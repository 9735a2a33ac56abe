//! `cargo xtask bench job`

use std::{fs, path::Path, process::Command};

use anyhow::{Result, ensure};
use mqwarden_lab::process;

use super::measure::{self, format_megabytes, format_milliseconds};

const GIGABYTE: u64 = 1 << 30;

pub fn run(binary: &Path) -> Result<()> {
    let directory = mqwarden_lab::create_temp_directory("job")?;
    let run_shell = |script: &str| {
        let mut shell = Command::new("sh");
        process::run(
            shell.args(["-c", script]).env("MQWARDEN_STATE_DIR", "state").env("BINARY", binary).current_dir(&directory),
        )
    };
    let wrap_script = |name: &str, script: &str| format!("\"$BINARY\" job --name {name} -- sh -c '{script}'");
    measure::print_heading("Wrapping a job");
    let wrapped_seconds = measure::time_runs(200, || run_shell(&wrap_script("short", "true")))?.0;
    let bare_seconds = measure::time_runs(200, || run_shell("sh -c true"))?.0;
    measure::print_limit("Added to a run", format_milliseconds, wrapped_seconds - bare_seconds, Some(0.02));

    let line = "2027-01-04 18:22:38.945 [taskGroup-0] INFO  TaskGroupContainer - taskGroup[0] taskId[7] is successed, used[103]ms\n";
    let progress = "INFO  StandAloneJobContainerCommunicator - Total 24 records, 50 bytes | Speed 4B/s, 2 records/s | Error 0 records, 0 bytes\n";
    for (name, text) in [("log lines", line.repeat(999) + progress), ("one line", "x".repeat(1 << 16))] {
        let mut text = text.repeat((64 << 20) / text.len() + 1);
        text.truncate(64 << 20);
        fs::write(directory.path().join("text"), text)?;
        let print = format!("cat{}", " text".repeat(16));
        let measured = format!("{print}; grep VmHWM /proc/$PPID/status > memory");
        let time_script = |script: String| {
            let (seconds, bytes) = measure::time_runs(5, || run_shell(&format!("{script} | wc -c")))?;
            ensure!(bytes.trim() == GIGABYTE.to_string(), "{bytes} bytes were output, expected {GIGABYTE}");
            Ok(seconds)
        };
        let peer_seconds = time_script(format!("{print} | cat"))?;
        let own_seconds = time_script(wrap_script("long", &measured))?;
        measure::print_comparison(
            &format!("1 GiB in {name}"),
            format_milliseconds,
            own_seconds,
            ("`\\| cat`", peer_seconds),
            Some(0.5),
        );
        let read_megabytes = |script| Ok::<_, anyhow::Error>(run_shell(script)?.trim().parse::<f64>()? / 1024.0);
        measure::print_limit(
            "Memory meanwhile",
            format_megabytes,
            read_megabytes("awk '{print $2}' memory")?,
            Some(15.0),
        );
        measure::print_row(
            "Disk for a run",
            &format_megabytes(read_megabytes("du -k state/jobs/long/*.log | cut -f1 | tail -1")?),
        );
    }
    Ok(())
}
