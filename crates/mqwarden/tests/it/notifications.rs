//! Notification delivery: over real SMTP, within DingTalk's limits, and across crashes and outages.

use std::collections::BTreeSet;

use mqwarden_lab::{Certificates, mail::SmtpServer};

use crate::support::*;

#[test]
fn every_smtp_tls_mode_works_and_plaintext_auth_requires_opt_in() {
    let certificates = Certificates::new().unwrap();
    let mut catcher = SmtpServer::start(Some(&certificates)).unwrap();
    let [implicit, starttls, plain] = [(); 3].map(|()| find_free_port());
    for (port, mode) in [(implicit, "implicit"), (starttls, "starttls"), (plain, "plain")] {
        catcher.listen(port, mode, Some("pa$$word")).unwrap();
    }
    let ca_setting = format!("ca_file = \"{}\"", certificates.path("ca.pem"));
    let run_notify = |scheme: &str, port: u16, password: &str, extra_settings: &str| {
        let smtp = format!(
            "url = \"{scheme}://127.0.0.1:{port}\"\nusername = \"me\"\npassword = \"${{P}}\"\nfrom = \"告警 <alerts@example.com>\""
        );
        let instance = InstanceFixture::new(&format!(
            "language = \"zh-CN\"\n[smtp]\n{smtp}\n{extra_settings}\n[channels.ops]\nkind = \"email\"\nto = \"a@example.com\""
        ));
        let output = run_command(instance.build_command(&["notify", "ops"]).env("P", password));
        assert!(!format!("{output:?}").contains(password));
        output
    };
    run_notify("smtp", plain, "pa$$word", "").assert_failure(69, &["allow_plaintext_auth"]);
    run_notify("smtp", plain, "pa$$word", "starttls = \"required\"").assert_failure(69, &["does not offer STARTTLS"]);
    run_notify("smtps", implicit, "pa$$word", "").assert_failure(69, &["ca_file"]);
    run_notify("smtp", starttls, "pa$$word", "allow_plaintext_auth = true").assert_failure(69, &["ca_file"]);
    assert_eq!(catcher.0.call("logins", Value::Null), json!([]));
    run_notify("smtps", implicit, "mistaken", &ca_setting).assert_failure(69, &["535", "check `username`"]);
    for (scheme, port, extra_settings) in [
        ("smtps", implicit, &*ca_setting),
        ("smtp", starttls, &ca_setting),
        ("smtp", plain, "allow_plaintext_auth = true"),
    ] {
        assert_contains_all(
            &run_notify(scheme, port, "pa$$word", extra_settings).assert_success(),
            &["a@example.com: sent: 250"],
        );
    }
    let subjects: Vec<_> = catcher.get_mails().unwrap().into_iter().map(|mail| mail.subject).collect();
    assert_eq!(subjects, ["【mqwarden】测试通知"; 3]);
}

#[test]
fn rejected_address_blocks_no_other_and_deferred_address_is_retried() {
    let mut groups = GroupSetFixture::new(1);
    let mut mailbox = SmtpFixture::start();
    let rule = "email = [\"refused@example.com\", \"grey@example.com\", \"z@example.com\"]\nnotify = \"team\"";
    let sections = mailbox.format_section() + "[channels.team]\nkind = \"email\"\nto = \"z@Example.com\"\n";
    let instance = InstanceFixture::start_new(&format!(
        "language = \"zh-CN\"\ntimezone = \"Asia/Shanghai\"\n{}",
        groups.format_config(&sections, rule)
    ));
    groups.commit_offsets(0..1, 3);
    let mail = mailbox.wait_for_mails("grey@example.com", 1).remove(0);
    assert_eq!(mail.subject, format!("【告警】积压超限（7 > 0）：trade / {}", groups.names[0]));
    assert_contains_all(&mail.body, &["+08:00", "下一步：mqwarden lag --watch --cluster trade --group "]);
    instance.wait_for_metric("mqwarden_notices_pending", &["@email"], 0.0);
    assert_eq!(mailbox.list_mails("z@example.com").len(), 1);
    assert_eq!(instance.get_metric("mqwarden_notices_parked", &["@email"]), Some(1.0));
    assert_contains_all(&instance.read_log(), &["were rejected and are parked", "refused@example.com", "no such user"]);
}

#[test]
fn notify_prints_dingtalk_response_and_fails_on_error_code_with_http_200() {
    let chat = MockDingTalk::start();
    let run_notify = |section: String, name| InstanceFixture::new(&section).run_cli(&["notify", name]);
    assert_contains_all(
        &run_notify(chat.format_section("ops"), "ops").assert_success(),
        &["ops: sent: HTTP 200", "\"errcode\":0"],
    );
    run_notify(chat.format_section("ops"), "opps").assert_failure(64, &["did you mean \"ops\""]);
    for setting in [SECRET, KEYWORD] {
        let output = run_notify(chat.format_section("ops").replace(setting, "wrong"), "ops")
            .assert_failure(69, &["310000", "check `secret`, `keyword`"]);
        assert!(!output.stderr.contains(TOKEN), "{output:?}");
    }
    let output = run_notify(format_dingtalk_section("ops", find_free_port()), "ops")
        .assert_failure(69, &["the HTTP request to 127.0.0.1 failed"]);
    assert!(!output.stderr.contains(TOKEN), "{output:?}");
    assert_eq!(chat.find_messages("").len(), 1);
}

#[test]
fn dingtalk_is_reached_through_proxy() {
    // The mock also accepts absolute-form requests, so it can act as the proxy. Nothing listens on `unused_port`.
    let chat = MockDingTalk::start();
    let unused_port = find_free_port();
    let section = format_dingtalk_section("ops", unused_port);
    let proxy = format!("http://127.0.0.1:{}", chat.port);
    InstanceFixture::new(&format!("{section}proxy = \"{proxy}\"")).run_cli(&["notify", "ops"]).assert_success();
    let instance = InstanceFixture::new(&section);
    run_command(instance.build_command(&["notify", "ops"]).env("HTTP_PROXY", &proxy)).assert_success();
    run_command(instance.build_command(&["notify", "ops"]).env("HTTP_PROXY", &proxy).env("NO_PROXY", "127.0.0.1"))
        .assert_failure(69, &["the HTTP request to"]);
    assert_eq!(
        chat.lock_state()
            .request_targets
            .iter()
            .filter(|target| target.starts_with(&format!("http://127.0.0.1:{unused_port}/")))
            .count(),
        2
    );

    let tunnel = tiny_http::Server::http("127.0.0.1:0").unwrap();
    instance.write_config(&section.replace("http://", "https://"));
    let mut command = instance.build_command(&["notify", "ops"]);
    command.env("HTTPS_PROXY", format!("http://{}", tunnel.server_addr()));
    let notify_thread = std::thread::spawn(move || run_command(&mut command));
    let request = tunnel.recv_timeout(WAIT_TIMEOUT).unwrap().unwrap();
    assert_eq!(request.method().as_str(), "CONNECT");
    assert_eq!(request.url(), &*format!("127.0.0.1:{unused_port}"));
    drop(request);
    notify_thread.join().unwrap().assert_failure(69, &["not sent"]);
}

#[test]
fn five_hundred_incidents_are_batched_into_digests() {
    let mut groups = GroupSetFixture::new(500);
    let mut mailbox = SmtpFixture::start();
    let chat = MockDingTalk::start();
    groups.commit_offsets(0..500, 0);
    let config = groups.format_config(
        &(mailbox.format_section() + &chat.format_section("ops")),
        "notify = \"ops\"\nemail = \"a@example.com\"",
    );
    let _instance = InstanceFixture::start_new(&config);
    let digests = wait_until(|| chat.find_messages("[Alert]"), |texts| groups.count_mentioned_groups(texts) == 500);
    assert!(digests.len() <= 4, "{}", digests.len());
    let counts = digests.iter().map(|text| text.split(['(', ')']).nth(1).unwrap().parse::<u32>().unwrap());
    assert_eq!(counts.sum::<u32>(), 500);
    let mails = mailbox.wait_for_mails("a@example.com", 1);
    assert_eq!(mails.len(), 1);
    assert_eq!(groups.count_mentioned_groups(&[mails[0].body.clone()]), 500);
    groups.commit_offsets(0..500, 10);
    wait_until(
        || groups.count_mentioned_groups(&chat.find_messages("[Resolved]")),
        |mentioned_count| *mentioned_count == 500,
    );
    assert_eq!(chat.lock_state().error_codes, [0; 0]);
}

#[test]
#[ignore = "waits for the rate limit"]
fn sequential_incidents_respect_rate_limit_across_restarts() {
    let mut groups = GroupSetFixture::new(30);
    let chat = MockDingTalk::start();
    // Two channels with the same token share one rate limit.
    let mut instance =
        InstanceFixture::start_new(&groups.format_config(
            &(chat.format_section("ops") + &chat.format_section("twin")),
            "notify = [\"ops\", \"twin\"]",
        ));
    for index in 0..30 {
        groups.commit_offsets(index..index + 1, 0);
        // One scan per commit, so that the incidents open separately instead of in one digest.
        instance.wait_for_scans("trade", 1);
        if index % 10 == 9 {
            instance.kill();
            instance.start();
        }
    }
    wait_until(|| groups.count_mentioned_groups(&chat.find_messages("")), |mentioned_count| *mentioned_count == 30);
    assert_eq!(chat.lock_state().error_codes, [0; 0]);
}

#[test]
fn sigkill_at_any_time_loses_no_notification() {
    let mut groups = GroupSetFixture::new(24);
    let mut mailbox = SmtpFixture::start();
    let mut instance = InstanceFixture::new(
        &groups.format_config(&mailbox.format_section(), "email = [\"a@example.com\", \"b@example.com\"]"),
    );
    for index in 0..24 {
        groups.commit_offsets(index..index + 1, 0);
        instance.start();
        // The delay is the input: it moves the kill through the first scan and the first send.
        sleep(Duration::from_millis(index as u64 * 20));
        instance.kill();
    }
    instance.start();
    for address in ["a@example.com", "b@example.com"] {
        let list_texts = |mailbox: &mut SmtpFixture| {
            Vec::from_iter(mailbox.list_mails(address).into_iter().map(|mail| mail.subject + &mail.body))
        };
        wait_until(
            || groups.count_mentioned_groups(&list_texts(&mut mailbox)),
            |mentioned_count| *mentioned_count == 24,
        );
    }
    instance.wait_for_metric("mqwarden_incidents_open", &["trade"], 24.0);
}

/// Blackholes one channel and disconnects another, until `outage_seconds` after a recovery. Email must be unaffected.
fn assert_channel_outage_is_isolated(outage_seconds: u64) {
    let mut groups = GroupSetFixture::new(1);
    let mut mailbox = SmtpFixture::start();
    let chats = [MockDingTalk::start(), MockDingTalk::start()];
    let [blackholed_proxy, disconnected_proxy] = chats.each_ref().map(|chat| FaultProxy::start(chat.port).unwrap());
    blackholed_proxy.set_blackhole(true);
    disconnected_proxy.set_disconnected(true);
    let sections = [
        mailbox.format_section(),
        format_dingtalk_section("silent", blackholed_proxy.port),
        format_dingtalk_section("cut", disconnected_proxy.port),
    ]
    .concat();
    let mut instance =
        InstanceFixture::start_new(&groups.format_config(
            &sections,
            "notify = [\"silent\", \"cut\"]\nemail = \"a@example.com\"\nremind_every = \"1s\"",
        ));
    groups.commit_offsets(0..1, 0);
    mailbox.wait_for_mails("a@example.com", 2);
    assert!(
        !instance.read_log().contains("channel=silent"),
        "email was delayed until the blackholed channel timed out"
    );
    groups.commit_offsets(0..1, 10);
    let mails =
        wait_until(|| mailbox.list_mails("a@example.com"), |mails| mails.last().unwrap().subject.contains("Resolved"));
    // The length of the outage is the input.
    sleep(Duration::from_secs(outage_seconds));
    assert_eq!(
        instance.get_metric("mqwarden_notices_pending", &["cut"]),
        Some(2.0),
        "reminders accumulated in the queue"
    );
    instance.kill();
    blackholed_proxy.set_blackhole(false);
    disconnected_proxy.set_disconnected(false);
    instance.start();
    for chat in &chats {
        let texts = chat.wait_for_messages("", 2);
        assert_eq!(texts.len(), 2, "{texts:?}");
        assert!(texts[0].contains("[Alert]"), "{texts:?}");
        assert!(texts[1].contains("[Resolved]"), "{texts:?}");
    }
    let all_mails = mailbox.list_mails("a@example.com");
    assert_eq!(all_mails.len(), mails.len());
    assert_eq!(BTreeSet::from_iter(all_mails.iter().map(|mail| &mail.id)).len(), mails.len());
    assert!(!instance.read_log().contains(TOKEN));
}

#[test]
fn channel_outage_causes_no_loss_and_no_delay_or_duplicates_on_other_channels() {
    assert_channel_outage_is_isolated(0);
}

#[test]
#[ignore = "takes several minutes"]
fn long_channel_outage_loses_no_notification() {
    assert_channel_outage_is_isolated(240);
}

#[test]
fn notification_is_retried_after_invalid_secret_busy_service_and_rejected_link() {
    let mut groups = GroupSetFixture::new(1);
    let chat = MockDingTalk::start();
    let config = groups.format_config(&chat.format_section("ops"), "notify = \"ops\"");
    let instance = InstanceFixture::start_new(&config.replace(SECRET, "SECwrong"));
    groups.commit_offsets(0..1, 0);
    instance.wait_for_log("310000");
    // Longer than the first two backoff delays of an ordinary outage.
    instance.wait_for_observed_seconds("trade", 3.0);
    assert_eq!(chat.lock_state().error_codes, [310000], "a signature error must not be retried immediately");
    chat.lock_state().injected_errors = vec![-1, 430101];
    instance.reload_config(&config);
    assert!(!chat.wait_for_messages("[Alert]", 1)[0].contains("http"));

    chat.lock_state().injected_errors = vec![410100];
    groups.commit_offsets(0..1, 10);
    // The ban is stored before the error is logged.
    instance.wait_for_log("410100");
    instance.reload_config(&config);
    instance.wait_for_observed_seconds("trade", 3.0);
    assert_eq!(chat.lock_state().request_targets.len(), 5, "a reload must not end the ban of ten minutes");
    assert!(!instance.read_log().contains(TOKEN));
}
