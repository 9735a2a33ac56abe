//! `store copy`, and stores that earlier releases wrote.

use std::{fs, path::Path, process::Command};

use mqwarden_lab::Endpoint;

use crate::support::*;

const PAYLOAD: &[u8] = b"\0\xff lychee";
/// API paths whose records have no retention limit, so that they can be read from a fixture of any age.
const NON_EXPIRING_PATHS: [&str; 6] = [
    "rules",
    "accounts",
    "filters/fruit",
    "dead-letters/outboxes/web",
    "dead-letters/outboxes/web/1",
    "incidents?open=true",
];

fn format_config(groups: &GroupSetFixture, store: &str, webhook_url: &str) -> String {
    let channel = format!("[channels.ops]\nkind = \"webhook\"\nurl = \"{webhook_url}\"\n");
    format!(
        "{ADMIN_CONFIG}store = \"{store}\"\nnotify = \"ops\"\n{}[[rules]]\ngroups = \"web\"\nignore = false\n[outboxes.web]\ncluster = \"trade\"\nattempts = 1\n",
        groups.format_config(&channel, "")
    )
}

/// Saves the final SQLite store at `MQWARDEN_KEEP_STORE`, if it is set, for use as a release's fixture.
#[test]
fn populated_store_is_copied_unchanged_through_every_database() {
    let mut groups = GroupSetFixture::new(1);
    let endpoint = Endpoint::start(|_| 503).unwrap();
    groups.commit_offsets(0..1, 0);
    let mut instance = InstanceFixture::start_new(&format_config(&groups, "sqlite://first.db", &endpoint.url));
    instance.call_admin_api("POST", "rules", json!({"groups": "订单-*", "max_lag": 5}));
    instance.call_admin_api("POST", "accounts", json!({"name": "用户", "password": "correct horse", "role": "viewer"}));
    instance.call_admin_api("POST", "silences", json!({"group": "静默", "for": "300d"}));
    instance.call_admin_api("POST", "jobs/backup/failure?cause=disk", Value::Null);
    instance.run_cli(&["filter", "put", "fruit", "产地 = '大陆'"]).assert_success();
    fs::write(instance.get_path("payload"), PAYLOAD).unwrap();
    for flags in [&["--key", "键", "--idempotency-key", "once"][..], &["--key", "键"], &["--delay", "300d"]] {
        run_command(
            instance
                .build_command(&["send", "web", "--topic", "absent"])
                .args(flags)
                .stdin(fs::File::open(instance.get_path("payload")).unwrap()),
        )
        .assert_success();
    }
    instance.wait_for_metric("mqwarden_notices_pending", &["ops"], 3.0);
    instance.stop();
    instance.run_cli(&["send", "web", "unsent", "--topic", &groups.broker.name]).assert_success();

    let name = make_unique_name("copy");
    let stores = [
        "sqlite://first.db".into(),
        get_lab().postgres.create(&name).unwrap(),
        get_lab().mysql.create(&name).unwrap(),
        "sqlite://last.db".into(),
    ];
    for pair in stores.windows(2) {
        assert_contains_all(
            &run_command(instance.build_command(&["store", "copy", "env:FROM", &pair[1]]).env("FROM", &pair[0]))
                .assert_success(),
            &["copied"],
        );
    }
    let dump_store = |file: &str| {
        let dump = run_command(
            Command::new(mqwarden_lab::install::install_program("sqlite3", &["sqlite3"]).unwrap())
                .arg(instance.get_path(file))
                .arg(".dump"),
        )
        .assert_success();
        std::collections::BTreeSet::from_iter(
            dump.lines().filter(|line| !line.contains("sqlite_sequence")).map(str::to_owned),
        )
    };
    assert_eq!(dump_store("first.db"), dump_store("last.db"));
    std::env::var_os("MQWARDEN_KEEP_STORE").map(|file| fs::copy(instance.get_path("last.db"), file).unwrap());
    instance.run_cli(&["store", "copy", &stores[0], &stores[1]]).assert_failure(69, &["has been used"]);
    instance
        .run_cli(&["store", "copy", "sqlite://absent.db", "sqlite://new.db"])
        .assert_failure(69, &["there is no store"]);

    let webhook = Endpoint::start(|_| 200).unwrap();
    instance.write_config(&format_config(&groups, &stores[1], &webhook.url));
    instance.start();
    instance.wait_for_metric("mqwarden_notices_pending", &["ops"], 0.0);
    assert_eq!(
        Vec::from_iter(webhook.get_accepted_requests().iter().map(|request| &*request.body))
            .concat()
            .matches("\"opened\"")
            .count(),
        3
    );
    assert_eq!(instance.call_admin_api("POST", "rules", json!({"groups": "next", "max_lag": 5}))["id"], 2);
    instance.run_cli(&["store", "copy", &stores[1], "sqlite://backup.db"]).assert_success();
}

/// Each file in `released/` was saved by the previous test, and is never changed.
#[test]
fn released_stores_open() {
    let groups = GroupSetFixture::new(0);
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/it/store/released");
    let files = Vec::from_iter(fs::read_dir(directory).unwrap().flatten());
    assert!(!files.is_empty());
    for file in files {
        let webhook = Endpoint::start(|_| 200).unwrap();
        let mut instance = InstanceFixture::new(&format_config(&groups, "sqlite://old.db", &webhook.url));
        fs::copy(file.path(), instance.get_path("old.db")).unwrap();
        // These records are read before `serve` starts, because its retention task would delete them.
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            use mqwarden_store::{Location, Store};
            let store = Store::open(&Location::Sqlite(instance.get_path("old.db"))).await.unwrap();
            assert_eq!(store.list_runs("backup", 0, 9).await.unwrap()[0].failure_cause.as_deref(), Some("disk"));
            assert!(store.get_job("backup").await.unwrap().unwrap().last_ended_run.is_some());
            assert_eq!(store.list_pending_notifications("ops", &Default::default(), 9).await.unwrap().len(), 3);
            assert_eq!(store.list_silences(jiff::Timestamp::UNIX_EPOCH).await.unwrap().len(), 1);
            let tracker: Option<mqwarden_core::track::Tracker> =
                store.load_checkpoint_state("watch:trade").await.unwrap();
            assert!(tracker.is_some());
            store.close().await;
        });
        instance.start();
        let responses =
            NON_EXPIRING_PATHS.map(|path| instance.call_admin_api("GET", path, Value::Null).to_string()).concat();
        assert_contains_all(&responses, &["订单-*", "用户", "产地 = '大陆'", "键", "AP8gbHljaGVl", "backup"]);
        assert_eq!(
            instance.call_api("", "POST", "session", json!({"name": "用户", "password": "correct horse"})).0,
            204
        );
    }
}
