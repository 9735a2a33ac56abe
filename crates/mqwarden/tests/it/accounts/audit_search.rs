//! Searching the audit log, on each database.

use std::{process::Command, time::Instant};

use mqwarden_lab::databases::Database;

use crate::support::*;

/// Follows `next` to the end. Returns the subjects of the entries, and the number of requests.
fn search_subjects(instance: &InstanceFixture, query: &str) -> (Vec<String>, usize) {
    let mut subjects = Vec::new();
    let mut cursor = String::new();
    let mut request_count = 0;
    loop {
        let page = instance.call_admin_api("GET", &format!("audit?{query}&cursor={cursor}"), Value::Null);
        request_count += 1;
        let entries = page["items"].as_array().unwrap();
        subjects.extend(entries.iter().map(|entry| entry["subject"].as_str().unwrap().to_owned()));
        let Some(next) = page["next"].as_str() else { return (subjects, request_count) };
        cursor = next.to_owned();
    }
}

fn start_instance(store_url: &str) -> InstanceFixture {
    InstanceFixture::start_new(&format!("{ADMIN_CONFIG}store = {store_url:?}\n"))
}

fn assert_searches_match(store_url: &str) {
    let instance = start_instance(store_url);
    for (name, scope) in [("one", "ÉTÉ-*"), ("two", "订单_100%"), ("three", "pay\u{0}")] {
        instance.call_admin_api("POST", "accounts", json!({"name": name, "role": "editor", "scope": scope}));
    }
    instance.call_admin_api("PUT", "accounts/one", json!({"role": "viewer"}));
    instance.call_admin_api("DELETE", "accounts/three", Value::Null);
    for (name, value, expected) in [
        ("q", " éTé ", "one one"),
        ("q", "VIEWER été", "one"),
        ("q", "订单_100%", "two"),
        ("q", "%", "two"),
        ("q", "t*o edit?r create", "three two one"),
        ("q", "revoked", "three"),
        ("q", "吊销", "three"),
        ("q", "absent", ""),
        ("subject", " ONE ", "one one"),
        ("subject", "on", ""),
        ("actor", "(ADMIN_token)", "three one three two one"),
        ("action", "account", "three one"),
        ("action", "Account.Update", "one"),
    ] {
        let encoded_value = String::from_iter(value.bytes().map(|byte| format!("%{byte:02X}")));
        let (subjects, _) = search_subjects(&instance, &format!("limit=2&{name}={encoded_value}"));
        assert_eq!(subjects.join(" "), expected, "{name}={value}");
    }
    assert_eq!(instance.call_api(ADMIN_TOKEN, "GET", "audit?q=a&cursor=x", Value::Null).0, 422);
}

#[test]
fn searches_match_on_sqlite() {
    assert_searches_match("sqlite://mqwarden.db");
}

#[test]
fn searches_match_in_postgres_store() {
    assert_searches_match(&get_lab().postgres.create(&make_unique_name("store")).unwrap());
}

#[test]
fn searches_match_in_mysql_store() {
    assert_searches_match(&get_lab().mysql.create(&make_unique_name("store")).unwrap());
}

/// Puts 2^18 entries above one old entry, and prints the duration of each kind of search for it.
fn assert_large_log_is_searched(store_url: &str, run_sql: impl Fn(&InstanceFixture, &str)) {
    let instance = start_instance(store_url);
    instance.call_admin_api("POST", "accounts", json!({"name": "oldest", "role": "viewer"}));
    instance.call_admin_api("POST", "rules", json!({"groups": "order-*", "max_lag": 5, "min_consumers": 2}));
    let columns = "made_at, body, actor_key, action_key, subject_key, search_text";
    let duplicate_rows = format!(
        "INSERT INTO mqwarden_audit ({columns}) SELECT {columns} FROM mqwarden_audit WHERE search_text LIKE '%order%';"
    );
    run_sql(&instance, &duplicate_rows.repeat(18));
    for query in ["subject=oldest", "action=token", "q=OLDEST"] {
        let started_at = Instant::now();
        let (subjects, request_count) = search_subjects(&instance, query);
        println!("{query}: {request_count} request(s) in {:?}", started_at.elapsed());
        assert_eq!(subjects, ["oldest"]);
        assert!(request_count == 1 || query.starts_with("q="), "{query} took {request_count} requests");
    }
    let started_at = Instant::now();
    let page = instance.call_admin_api("GET", "audit?q=order&limit=50", Value::Null);
    println!("the first page of a frequent word: {:?}", started_at.elapsed());
    assert_eq!(page["items"].as_array().unwrap().len(), 50);
}

fn assert_large_server_log_is_searched(database: Database) {
    let name = make_unique_name("store");
    assert_large_log_is_searched(&database.create(&name).unwrap(), |_, sql| {
        database.run_sql(Some(&name), sql).unwrap();
    });
}

#[test]
#[ignore = "inserts 262,144 entries in each of three databases"]
fn oldest_entry_of_large_log_is_found() {
    let sqlite = mqwarden_lab::install::install_program("sqlite3", &["sqlite3"]).unwrap();
    assert_large_log_is_searched("sqlite://mqwarden.db", |instance, sql| {
        let mut command = Command::new(&sqlite);
        command.args(["-cmd", ".timeout 20000"]).arg(instance.get_path("mqwarden.db")).arg(sql);
        run_command(&mut command).assert_success();
    });
    assert_large_server_log_is_searched(get_lab().postgres);
    assert_large_server_log_is_searched(get_lab().mysql);
}
