//! Tests of the rendered text of notifications. `--nocapture` prints each one in both languages.

mod on_call;
mod samples;

use jiff::tz::TimeZone;
use mqwarden_core::incident::{CloseReason, Event, Notification};
use mqwarden_i18n::Language;
use samples::*;

use super::{NotificationRecord, RenderedMessage, Renderer};
use crate::digest;

fn build_renderer(language: Language) -> Renderer {
    let public_url = "https://ops.example.com/mq".parse().unwrap();
    Renderer { language, zone: TimeZone::UTC, public_url, include_links: true, templates: Default::default() }
}

fn render_message(notification: &Notification, language: Language) -> RenderedMessage {
    build_renderer(language).render_notification(notification, usize::MAX)
}

#[track_caller]
fn assert_subjects(notifications: &[Notification], language: Language, expected: &[&str]) {
    assert_eq!(
        Vec::from_iter(notifications.iter().map(|notification| render_message(notification, language).subject)),
        expected
    );
}

#[test]
fn group_subject_starts_with_the_problem_and_its_measurement() {
    let expected = [
        "[Alert] stalled for 11m: trade / billing",
        "[Alert] no consumers, 1,204 waiting: trade / billing",
        "[Alert] backlog too high (1,204 > 1,000): trade / billing",
        "[Alert] messages are delayed (6m 11s > 5m): trade / billing",
        "[Alert] failing (15 failed attempts): trade / billing",
        "[Alert] too few consumers (1 < 2): trade / billing",
        "[Alert] blocked, 1,204 waiting: trade / billing",
        "[Alert] progress is unknown: trade / billing",
        "[Alert] group vanished: trade / billing",
        "[Alert] new dead letters (5 > 0): trade / billing",
        "[Worse] stalled for 11m: trade / billing",
        "[Still open] stalled for 11m: trade / billing",
        "[Resolved] back to normal: trade / billing",
    ];
    assert_subjects(&list_group_notifications(), Language::English, &expected);
    let expected = [
        "【告警】消费停滞 11分钟：trade / billing",
        "【告警】没有消费者在线，1,204 条待消费：trade / billing",
        "【告警】积压超限（1,204 > 1,000）：trade / billing",
        "【告警】消费延迟（6分11秒 > 5分钟）：trade / billing",
        "【告警】消费持续失败（失败 15 次）：trade / billing",
        "【告警】消费者不足（1 < 2）：trade / billing",
        "【告警】消费受阻，1,204 条待消费：trade / billing",
        "【告警】消费状态未知：trade / billing",
        "【告警】消费组消失：trade / billing",
        "【告警】新增死信过多（5 > 0）：trade / billing",
        "【恶化】消费停滞 11分钟：trade / billing",
        "【仍未恢复】消费停滞 11分钟：trade / billing",
        "【已恢复】消费正常：trade / billing",
    ];
    assert_subjects(&list_group_notifications(), Language::Chinese, &expected);
}

#[test]
fn process_job_and_outage_subjects_start_with_the_problem() {
    let expected = [
        "[Alert] stalled for 11m: Process sms@app-1",
        "[Alert] stalled for 11m, restart held back: Process sms@app-1",
        "[Alert] no heartbeat for 5m, restarted: Process sms@app-1",
        "[Alert] keeps crashing: Process sms@app-1",
        "[Alert] supervisor lost: Process sms@app-1",
        "[Worse] stalled for 11m, restarts did not help: Process sms@app-1",
        "[Resolved] running: Process sms@app-1",
    ];
    assert_subjects(&list_process_notifications(), Language::English, &expected);
    let expected = [
        "【运行报告】成功（写入 3,000 行）：任务 backup",
        "【告警】失败：任务 backup",
        "【再次发生】已连续失败 2 次：任务 backup",
        "【告警】超时（10秒）：任务 backup",
        "【告警】成功，但有脏数据（6 行）：任务 backup",
        "【告警】行数异常（3,000 行，通常为 999,900 行）：任务 backup",
        "【告警】未按时启动：任务 backup",
        "【已恢复】上报正常：任务 backup",
    ];
    assert_subjects(&list_job_notifications(), Language::Chinese, &expected);
    assert_subjects(
        &list_outage_notifications()[..1],
        Language::Chinese,
        &["【告警】无法读取集群（连接被拒绝）：trade"],
    );
}

#[test]
fn body_respects_line_limits_and_does_not_repeat_the_subject() {
    for language in [Language::English, Language::Chinese] {
        for notification in list_all_notifications() {
            let RenderedMessage { subject, body, .. } = render_message(&notification, language);
            println!("{subject}\n{body}");
            assert!((1..=8).contains(&body.lines().count()), "{body}");
            for line in body.lines() {
                assert!(line.chars().count() <= 130, "{line}");
                assert!(!subject.contains(line), "{line}");
            }
            let next_step_label = language.get_translator().get_message("label-next");
            assert!(!notification.event.is_closing() || !body.contains(&next_step_label), "{body}");
        }
    }
}

#[test]
fn catch_up_time_is_shown_only_for_a_consuming_group() {
    let bodies = Vec::from_iter(
        list_group_notifications().iter().map(|notification| render_message(notification, Language::English).body),
    );
    assert_eq!(
        Vec::from_iter(bodies[..3].iter().map(|body| body.contains("Time to catch up: 2m"))),
        [false, false, true]
    );
    assert!(bodies[2].ends_with("\nNext: mqwarden lag --watch --cluster trade --group billing"), "{}", bodies[2]);
}

#[test]
fn chinese_text_has_chinese_units_and_describes_errors() {
    let render_body = |notification: &Notification| render_message(notification, Language::Chinese).body;
    assert!(render_body(&list_job_notifications()[0]).contains("300 行/秒，748 B/秒"));
    assert!(render_body(&list_pipeline_notifications()[0]).starts_with("错误：连接被拒绝（10.0.0.9:9092"));
    assert!(render_body(&change_event(build_stalled_notification(), Event::Reminder)).contains("持续时长：1分59秒"));
}

#[test]
fn only_a_recovery_is_rendered_as_resolved() {
    let close =
        |close_reason| Notification { close_reason, ..change_event(build_stalled_notification(), Event::Withdrawn) };
    let notification = close(Some(CloseReason::GroupDeleted));
    let message = render_message(&notification, Language::English);
    assert_eq!(message.subject, "[Closed] the group was deleted: trade / billing");
    assert!(message.body.starts_with("Last seen: stalled for 11m\n"), "{}", message.body);
    assert_eq!(
        NotificationRecord::new(&notification, message, &build_renderer(Language::English)).close_reason,
        Some("group_deleted")
    );
    // Notifications that earlier releases stored have no `close_reason`.
    assert_eq!(render_message(&close(None), Language::Chinese).subject, "【已关闭】未确认恢复：trade / billing");

    for reason in CloseReason::ALL.iter().copied().filter(|reason| *reason != CloseReason::Recovered) {
        for language in [Language::English, Language::Chinese] {
            let RenderedMessage { subject, body, .. } = render_message(&close(Some(reason)), language);
            let text = subject + &body;
            assert!(["Resolved", "normal", "已恢复", "正常"].iter().all(|word| !text.contains(word)), "{text}");
        }
    }
}

#[test]
fn digest_lists_problems_first() {
    let notifications = list_all_notifications();
    for language in [Language::English, Language::Chinese] {
        let (message, count) =
            digest::compose_message(&Vec::from_iter(&notifications), &build_renderer(language), false, &|_| true);
        assert_eq!(count, notifications.len());
        assert!(
            message.subject.starts_with("[Worse]") || message.subject.starts_with("【恶化】"),
            "{}",
            message.subject
        );
    }
    let stalled = build_stalled_notification();
    let (message, _) = digest::compose_message(&[&stalled; 4], &build_renderer(Language::English), false, &|_| true);
    assert_eq!(message.subject, "[Alert] stalled (4): trade");
    assert!(message.body.starts_with("- billing: stalled for 11m\n"), "{}", message.body);
}
