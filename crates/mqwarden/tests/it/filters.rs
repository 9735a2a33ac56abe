//! Filters without a route: compared with RocketMQ's evaluator, through `filter test`, and with failing scripts.

use std::{fs, time::Instant};

use fastrand::Rng;
use mqwarden_core::message::Message;
use mqwarden_filter::Expression;

use crate::support::*;

const PROPERTY_NAMES: [&str; 4] = ["a", "b", "_c1", "TAGS"];
const PROPERTY_VALUES: [&str; 16] =
    ["1", "01", "+1", "-3", "2", "10", "1.5", "1.0", "2e0", " 2", "3000000000", "x", "xy", "true", "TrUe", "大陆"];

fn choose_item<'a>(rng: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[rng.usize(..choices.len())]
}

/// Returns a random condition nested up to `depth`. Each integer literal ends in `#`, a placeholder for a suffix.
fn generate_condition(rng: &mut Rng, depth: u32) -> String {
    let name = choose_item(rng, &PROPERTY_NAMES);
    let other_name = choose_item(rng, &PROPERTY_NAMES);
    let negation = choose_item(rng, &["", "NOT "]);
    let number = choose_item(rng, &["1#", "2#", "-3#", "+10#", "1.5", ".5", "1e1"]);
    let text = format!("'{}'", choose_item(rng, &["x", "y", "1", "", "大", "it''s"]));
    let equality_operator = choose_item(rng, &["=", "<>"]);
    let comparison_operator = choose_item(rng, &["<", "<=", ">", ">="]);
    let value = choose_item(rng, &[number, &text, "TRUE", "false", other_name]).to_owned();
    match rng.u32(..if depth == 0 { 9 } else { 16 }) {
        0 | 1 => format!("{name} {equality_operator} {value}"),
        2 => format!("{} {equality_operator} {name}", choose_item(rng, &[number, &text])),
        3 => format!("{name}{comparison_operator}{}", choose_item(rng, &[number, other_name])),
        4 => format!("{number} {comparison_operator} {name}"),
        5 => format!("{name} is {negation}null"),
        6 => format!(
            "{name} {negation}BETWEEN {} AND {}",
            choose_item(rng, &["-3#", "1#", "1.5", other_name]),
            choose_item(rng, &["2#", "10#"])
        ),
        7 => format!("{name} {negation}IN ({text}, 'xy')"),
        8 => format!("{name} {negation}{} {text}", choose_item(rng, &["CONTAINS", "STARTSWITH", "endswith"])),
        9..=11 => format!("{negation}({})", generate_condition(rng, depth - 1)),
        _ => format!(
            "{} {} {}",
            generate_condition(rng, depth - 1),
            choose_item(rng, &["AND", "OR", "/* c */ and", "-- c\nOR"]),
            generate_condition(rng, depth - 1)
        ),
    }
}

/// The results must equal RocketMQ's. Where RocketMQ fails with an error (`E`), they must equal its results for the
/// same expression with decimal literals, because mqwarden does not distinguish integers from decimals.
#[test]
fn generated_expressions_match_rocketmq_evaluator() {
    let mut rng = Rng::with_seed(1);
    let properties = Vec::from_iter((0..60).map(|_| {
        Vec::from_iter(
            PROPERTY_NAMES
                .map(|name| (rng.u8(..5), name, choose_item(&mut rng, &PROPERTY_VALUES)))
                .into_iter()
                .filter(|(random_value, ..)| *random_value > 0)
                .map(|(_, name, value)| (name, value)),
        )
    }));
    let encoded_properties = Vec::from_iter(
        properties
            .iter()
            .map(|pairs| String::from_iter(pairs.iter().map(|(name, value)| format!("{name}\u{1}{value}\u{2}")))),
    );
    let messages = Vec::from_iter(properties.iter().map(|pairs| Message {
        tag: pairs.iter().find(|(name, _)| *name == "TAGS").map(|(_, tag)| tag.to_string()),
        headers:
            pairs.iter().map(|(name, value)| mqwarden_core::message::Header::new(*name, value.to_string())).collect(),
        ..Message::default()
    }));
    let expressions = Vec::from_iter((0..4000).map(|_| generate_condition(&mut rng, 3)));
    let mut oracle = mqwarden_lab::rocketmq::EVALUATOR.start(&[], &[]).unwrap();
    let mut evaluate_expressions = |integer_suffix: &str| -> Vec<String> {
        let sources = Vec::from_iter(expressions.iter().map(|text| text.replace('#', integer_suffix)));
        serde_json::from_value(oracle.call("evaluate", json!({"expression": sources, "messages": encoded_properties})))
            .unwrap()
    };
    let integer_results = evaluate_expressions("");
    let decimal_results = evaluate_expressions(".0");
    let mut outcome_counts = [0; 3];
    for ((text, integer_results), decimal_results) in expressions.iter().zip(integer_results).zip(decimal_results) {
        assert_ne!(integer_results, "refused", "{text}");
        let expression: Expression = text.replace('#', "").parse().unwrap_or_else(|error| panic!("{text}: {error}"));
        for (index, (integer_result, decimal_result)) in
            integer_results.chars().zip(decimal_results.chars()).enumerate()
        {
            let expected = (if integer_result == 'E' { decimal_result } else { integer_result }) == 'T';
            assert_eq!(expression.matches(&messages[index]), expected, "{text} on {:?}", properties[index]);
            outcome_counts[if integer_result == 'E' && expected { 2 } else { usize::from(expected) }] += 1;
        }
    }
    assert!(outcome_counts.iter().all(|count| *count > 1000), "{outcome_counts:?}");
}

fn run_filter_test(instance: &InstanceFixture, arguments: &[&str], lines: &str) -> CommandOutput {
    fs::write(instance.get_path("lines"), lines).unwrap();
    run_command(
        instance
            .build_command(&["filter", "test"])
            .args(arguments)
            .stdin(fs::File::open(instance.get_path("lines")).unwrap()),
    )
}

#[test]
fn filter_test_prints_matching_lines_and_locates_syntax_errors() {
    let instance = InstanceFixture::new("");
    let matching_line = r#"{"tag":"A","key":"k","properties":{"产地":"大陆"},"body":"{\"price\": 10.5}"}"#;
    let other_line = r#"{"tag":"B"}"#;
    let lines = format!("\u{feff}{matching_line}\r\n\r\n{other_line}");
    fs::write(
        instance.get_path("a.js"),
        "\u{feff}const match = m => m.properties.产地 && JSON.parse(m.body).price > 10 && m.key === 'k'",
    )
    .unwrap();
    for arguments in [
        &["产地 = '大陆' AND body.price > 10"][..],
        &["--tags", "A || C"],
        &["--script", "a.js"],
        &["key IS NOT NULL", "--tags", "A||B"],
    ] {
        assert_eq!(
            run_filter_test(&instance, arguments, &lines).assert_success(),
            format!("{matching_line}\n"),
            "{arguments:?}"
        );
    }
    run_filter_test(&instance, &["产地 = '大陆' x"], "")
        .assert_failure(64, &["column 11", "\nerror:                 ^"]);
    assert_eq!(
        run_filter_test(&instance, &["TRUE"], &format!("{other_line}\nnonsense"))
            .assert_failure(64, &["line 2"])
            .stdout,
        format!("{other_line}\n")
    );
    for (script, expected_error) in [
        ("function match(m) {\n  return ) }", "SyntaxError"),
        ("let other = 1", "function match"),
        ("for (;;) {}", "ran for over"),
    ] {
        fs::write(instance.get_path("a.js"), script).unwrap();
        run_filter_test(&instance, &["--script", "a.js"], "").assert_failure(64, &[expected_error]);
    }
}

#[test]
fn script_error_fails_only_current_message() {
    let instance = InstanceFixture::new("");
    fs::write(instance.get_path("a.js"), "let kept = []; function match(m) { kept.push('x'.repeat(1e6) + kept.length); kept.at(-1).indexOf('y'); return eval(m.body) }").unwrap();
    let faults = [
        ("for (;;) {}", "ran for over 250ms"),
        ("Array.prototype.reverse.call({length: 9e15})", "ran for over"),
        ("/(a+)+$/.test('a'.repeat(99) + '!')", "ran for over"),
        ("new ArrayBuffer(1e9)", "out of memory"),
        ("(function f() { f() })()", "stack"),
        ("throw new TypeError('no')", "TypeError: no"),
        ("Promise.resolve(true)", "async"),
        ("require('fs')", "not defined"),
        ("std.open('/etc/passwd')", "not defined"),
    ];
    let valid_line = "{\"body\":\"true\"}\n";
    let started_at = Instant::now();
    let lines = String::from_iter(faults.iter().map(|(code, _)| format!("{}\n{valid_line}", json!({"body": code}))))
        + &valid_line.repeat(150);
    let output =
        run_filter_test(&instance, &["--script", "a.js"], &lines).assert_failure(64, &["failed on 9 message(s)"]);
    assert_eq!(output.stdout, valid_line.repeat(159));
    for (line, (index, (_, expected_error))) in output.stderr.lines().zip(faults.iter().enumerate()) {
        assert_contains_all(line, &[&format!("line {}:", index * 2 + 1), expected_error]);
    }
    assert!(started_at.elapsed() < WAIT_TIMEOUT);
}
