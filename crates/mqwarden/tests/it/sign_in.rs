//! The sign-in rate limit behind a reverse proxy.

use std::process::Command;

use mqwarden_lab::{Certificates, external_services};

use crate::support::*;

const MAX_ATTEMPTS_PER_CLIENT: usize = 30;

/// Posts a wrong sign-in link `attempt_count` times from `source_address`, each time with another `X-Forwarded-For`,
/// and returns how many attempts were not rate-limited.
fn count_admitted_attempts(url: &str, ca_file: &str, source_address: &str, attempt_count: usize) -> usize {
    let mut curl = Command::new(mqwarden_lab::install::install_program("curl", &["curl"]).unwrap());
    for index in 0..attempt_count {
        curl.args((index > 0).then_some("--next"));
        curl.args(["--noproxy", "*", "-sS", "--cacert", ca_file, "--interface", source_address]);
        curl.args(["-H", "Content-Type: application/json", "-H", &format!("X-Forwarded-For: 192.0.2.{index}")]);
        curl.args(["-o", "/dev/null", "-w", "%{http_code}\n", "-d", r#"{"link": "wrong"}"#, url]);
    }
    let statuses = run_command(&mut curl).assert_success();
    assert!(statuses.lines().all(|status| ["401", "429"].contains(&status)), "{statuses}");
    statuses.matches("401").count()
}

#[test]
fn proxied_clients_are_rate_limited_separately_despite_spoofed_header() {
    let certificates = Certificates::new().unwrap();
    let ca_file = certificates.path("ca.pem");
    let proxy_port = find_free_port();
    let public_url = format!("https://127.0.0.1:{proxy_port}/mq");
    let instance = InstanceFixture::start_new(&format!("public_url = \"{public_url}\"\n"));
    let _proxy = external_services::start_nginx(proxy_port, &instance.get_url("/"), &certificates).unwrap();
    let proxy_url = format!("{public_url}/api/v1/session");
    let direct_url = instance.get_url("/api/v1/session");
    let exceed_limit = |url: &str, source_address: &str| {
        count_admitted_attempts(url, &ca_file, source_address, MAX_ATTEMPTS_PER_CLIENT + 2)
    };

    assert_eq!(exceed_limit(&proxy_url, "127.0.0.2"), MAX_ATTEMPTS_PER_CLIENT);
    assert_eq!(count_admitted_attempts(&proxy_url, &ca_file, "127.0.0.3", 1), 1);
    // A peer that is not in `trusted_proxies` is limited by its own address.
    assert_eq!(exceed_limit(&direct_url, "127.0.0.4"), MAX_ATTEMPTS_PER_CLIENT);
    instance.reload_config(&format!("public_url = \"{public_url}\"\ntrusted_proxies = [\"127.0.0.4/30\"]\n"));
    assert_eq!(count_admitted_attempts(&direct_url, &ca_file, "127.0.0.4", 1), 1);
}
