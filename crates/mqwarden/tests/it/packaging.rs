//! The Prometheus rules, the Grafana dashboard and the shell completions.

use std::{fs, path::Path, process::Command};

use crate::support::*;

#[test]
fn promtool_accepts_rules_and_dashboard_queries_and_their_metrics_exist() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let instance = InstanceFixture::new("");
    let read_file = |path: &str| fs::read_to_string(root.join(path)).unwrap();
    let dashboard: Value = serde_json::from_str(&read_file("packaging/grafana/mqwarden.json")).unwrap();
    let queries = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .map(|panel| json!({"record": "panel", "expr": panel["targets"][0]["expr"]}));
    fs::write(
        instance.get_path("board"),
        json!({"groups": [{"name": "board", "rules": Vec::from_iter(queries)}]}).to_string(),
    )
    .unwrap();
    let mut promtool =
        Command::new(mqwarden_lab::install::unpack_debian_package("prometheus").unwrap().join("usr/bin/promtool"));
    promtool
        .args(["check", "rules", "--lint=none"])
        .arg(root.join("packaging/prometheus/rules.yaml"))
        .arg(instance.get_path("board"));
    assert_contains_all(&run_command(&mut promtool).assert_success(), &["6 rules found", "12 rules found"]);

    let query_text = dashboard.to_string() + &read_file("packaging/prometheus/rules.yaml");
    let metrics_source = read_file("crates/web/src/metrics/native.rs");
    for name in query_text
        .split(|character: char| !character.is_ascii_lowercase() && character != '_')
        .filter(|word| word.starts_with("mqwarden_"))
    {
        assert!(metrics_source.contains(&format!("\"{name}\"")), "{name}");
    }
}

#[test]
fn bash_completion_expands_flag() {
    let instance = InstanceFixture::new("");
    fs::write(instance.get_path("script"), instance.run_cli(&["completions", "bash"]).assert_success()).unwrap();
    let completion_script = "source ./script; COMP_WORDS=(mqwarden job --no-o); COMP_CWORD=2; _mqwarden mqwarden --no-o job; echo $COMPREPLY";
    assert_eq!(
        run_command(Command::new("bash").args(["-c", completion_script]).current_dir(instance.get_path("")))
            .assert_success(),
        "--no-overlap\n"
    );
}
