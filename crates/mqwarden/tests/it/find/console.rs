use super::*;
use crate::console::{assert_page_is_valid, start_signed_in_browser, wait_for_text};

#[test]
fn search_shows_matches_as_text_and_can_be_cancelled() {
    let mut broker = BrokerFixture::connect_shared("kafka");
    let topic = broker.name.clone();
    broker.create_topic(&topic);
    broker.call("send", json!({"count": 2, "key": "order-104#", "body": "<img src=x onerror=alert(1)>"}));
    let billing = commit_new_group(&mut broker, &[2, 0, 0]);
    let audit = commit_new_group(&mut broker, &[1, 0, 0]);
    let proxy = FaultProxy::start(get_lab().kafka).unwrap();
    proxy.set_blackhole(true);
    let unresponsive_cluster = BrokerTarget::new("kafka", proxy.port).format_section("unresponsive");
    let instance = InstanceFixture::start_new(&format!(
        "{}{unresponsive_cluster}timeout = \"1m\"\n",
        broker.format_section("trade")
    ));
    let browser = start_signed_in_browser(&instance, "en-GB");
    browser.click("nav a[href='./find']");
    browser.fill("[name=topic]", &topic);
    browser.fill("[name=text]", "order-1041");
    browser.fill("[name=since]", "yesterday");
    browser.click("#start");
    wait_for_text(&browser, "#find .problem", &["\"yesterday\" is not a time"]);
    browser.fill("[name=since]", "2020-01-05 09:00");
    browser.click("[name=all_partitions]");
    browser.click("#start");
    let states = [format!("consumed {billing}"), format!("waiting {audit}")];
    wait_for_text(&browser, "#matches", &["0 @ 1", "<img src=x", &states[0], &states[1]]);
    wait_for_text(&browser, "#coverage", &["Every retained message", "Read 2 message(s)", "2020-01-05T01:00:00Z"]);
    assert_page_is_valid(&browser, "find");
    browser.resize(390, 844);
    assert_page_is_valid(&browser, "phone-find");

    browser.click("[name=cluster] option:last-child");
    browser.click("#start");
    wait_for_text(&browser, "#status", &["Searching"]);
    assert_eq!(browser.eval("document.querySelector('#progress').checkVisibility()"), true);
    browser.click("#cancel");
    wait_for_text(&browser, "#status", &["cancelled"]);
    assert_eq!(browser.get_text("#matches, #cancel"), "");
    browser.click("#language");
    wait_for_text(&browser, "h1", &["查找消息"]);
    assert_eq!(browser.eval("document.querySelector('[name=text]').value"), "order-1041");
    assert_page_is_valid(&browser, "phone-find-zh");
}
