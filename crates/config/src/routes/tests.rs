use std::path::Path;

use super::Route;
use crate::Config;

/// Returns a route on `vhost`, which is URL-encoded. `from_keys` are the keys of `from` other than `cluster`.
fn parse_queue_route(vhost: &str, from_keys: &str) -> Route {
    let text = format!(
        "[clusters.tasks]\nkind = 'rabbitmq'\naddress = 'http://127.0.0.1:15672'\n\
         amqp = 'amqp://127.0.0.1:5672/{vhost}'\n[routes.hook]\nfrom = {{ cluster = 'tasks', {from_keys} }}\n\
         to = {{ cluster = 'tasks', queue = 'order-all' }}"
    );
    let (config, errors) = Config::parse(&text, Path::new("/etc/mq"), &|_| None);
    assert_eq!(errors, []);
    config.routes["hook"].clone()
}

#[test]
fn route_reads_only_the_queues_of_its_vhost() {
    for (vhost, pattern, qualified_name, expected) in [
        ("%2f", "*-paid", "order-paid", true),
        ("%2f", "*-paid", "shop/order-paid", false),
        ("%2f", "jobs/paid", "jobs/paid", true),
        ("%2f", "jobs/*", "jobs/paid", true),
        ("shop", "*-paid", "shop/order-paid", true),
        ("shop", "*-paid", "shop/jobs/order-paid", true),
        ("shop", "*-paid", "order-paid", false),
    ] {
        let route = parse_queue_route(vhost, &format!("queue = '{pattern}'"));
        assert_eq!(route.reads_queue(qualified_name), expected, "{pattern} in {vhost} on {qualified_name}");
    }
}

#[test]
fn routes_that_share_no_queue_have_different_sources() {
    let wildcard_source = parse_queue_route("shop", "queue = 'order*', exclude = 'order-big'").describe_source();
    for (pattern, expected) in
        [("order-paid", true), ("order-p*", true), ("order-big", false), ("orders.dlq", false), ("order*.dlq", false)]
    {
        let source = parse_queue_route("shop", &format!("queue = '{pattern}'")).describe_source();
        assert_eq!(source.is_same_as(&wildcard_source), expected, "{pattern}");
        assert_eq!(wildcard_source.is_same_as(&source), expected, "{pattern}");
    }
}
