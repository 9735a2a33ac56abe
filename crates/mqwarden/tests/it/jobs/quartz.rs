//! Compares the times of `expect` with those of Quartz itself.

use std::{fs, path::Path};

use jiff::{Timestamp, tz::TimeZone};
use mqwarden_core::job::Schedule;
use mqwarden_lab::{install, process};

use crate::support::*;

const EXPRESSION_COUNT: usize = 3000;
const TIME_COUNT: usize = 30;
const START: &str = "2027-01-08T01:30:00Z";

fn generate_list(random: &mut fastrand::Rng, min: u32, max: u32) -> String {
    let generate_item = |random: &mut fastrand::Rng| {
        let start = random.u32(min..=max);
        let end = random.u32(min..=max);
        let step = random.u32(1..=max.min(9));
        match random.u8(..6) {
            0 => "*".to_owned(),
            1 => format!("*/{step}"),
            2 => format!("{start}/{step}"),
            3 => format!("{start}-{end}"),
            4 => format!("{start}-{end}/{step}"),
            _ => start.to_string(),
        }
    };
    let item_count = random.usize(1..=2);
    Vec::from_iter((0..item_count).map(|_| generate_item(random))).join(",")
}

fn generate_expression(random: &mut fastrand::Rng) -> String {
    let time = match random.u8(..4) {
        0 => [59, 59, 23].map(|max| generate_list(random, 0, max)).join(" "),
        1 => format!("0 0 {}", generate_list(random, 0, 23)),
        _ => "0 30 2".to_owned(),
    };
    let month = match random.u8(..4) {
        0 => generate_list(random, 1, 12),
        1 => random.choice(["nov-FEB", "JAN,JUL", "MAR-SEP/2", "APR/3"]).unwrap().to_owned(),
        _ => "*".to_owned(),
    };
    let day = random.u8(1..=27);
    let weekday = random.u8(1..=7);
    let days = match random.u8(..10) {
        0 => format!("L-{day} {month} ?"),
        1 => format!("L-{day}W {month} ?"),
        2 => format!("{day}W {month} ?"),
        3 => format!("{} {month} ?", random.choice(["L", "LW", "1,L", "31W,15"]).unwrap()),
        4 => format!("? {month} {weekday}L"),
        5 => format!("? {month} {weekday}#{}", random.u8(1..=4)),
        6 => format!("? {month} {}", random.choice(["L", "FRI-MON", "mon-fri/2", "FRIL", "WED#2", "SAT,SUN"]).unwrap()),
        7 => format!("? {month} {}", generate_list(random, 1, 7)),
        _ => format!("{},{day} {month} ?", generate_list(random, 1, 31)),
    };
    // On a `W` day with several times, Quartz skips some, depending on the time of day at which it is queried.
    let has_nearest_weekday = !days.starts_with('?') && days.contains('W');
    let time = if has_nearest_weekday { format!("0 30 {}", random.u8(..24)) } else { time };
    let year = random.choice(["", "", " *", " 2027-2028", " 2028/2"]).unwrap();
    format!("{time} {days}{year}")
}

#[test]
#[ignore = "installs Quartz"]
fn generated_expressions_fire_at_same_times_as_in_quartz() {
    let mut random = fastrand::Rng::with_seed(1);
    let expressions = Vec::from_iter((0..EXPRESSION_COUNT).map(|_| generate_expression(&mut random)));
    let directory = mqwarden_lab::create_temp_directory("quartz").unwrap();
    fs::write(directory.path().join("expressions"), expressions.join("\n")).unwrap();
    let class_path = install::install_maven("quartz", &["org.quartz-scheduler:quartz:2.5.2".to_owned()]).unwrap();
    let mut java = process::build_java_command(&class_path, directory.path(), false);
    java.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/it/jobs/QuartzTimes.java"));
    let quartz_output = run_command(java.args(["expressions", START, &TIME_COUNT.to_string()])).assert_success();
    assert_eq!(quartz_output.lines().count(), EXPRESSION_COUNT);

    let zone = TimeZone::get("Asia/Shanghai").unwrap();
    let start: Timestamp = START.parse().unwrap();
    let mut differences = Vec::new();
    for (expression, expected) in expressions.iter().zip(quartz_output.lines()) {
        let schedule = Schedule::new(expression, zone.clone()).unwrap_or_else(|error| panic!("{expression}: {error}"));
        let times =
            std::iter::successors(schedule.get_next_time(start), |time| schedule.get_next_time(*time)).take(TIME_COUNT);
        let actual = Vec::from_iter(times.map(|time| time.to_string())).join(" ");
        if actual != expected {
            let first_difference = actual.split(' ').zip(expected.split(' ')).find(|(left, right)| left != right);
            differences.push(format!("{expression}: {first_difference:?}"));
        }
    }
    assert!(differences.is_empty(), "{differences:#?}");
}
