//! Fills the disk of an SQLite store while messages are sent to it. The disk is a tmpfs in its own mount namespace.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use mqwarden_lab::{
    AnyBroker, Endpoint, Versions,
    delivery_verifier::DeliveryVerifier,
    process::Process,
    retry_until_ok,
    trial::{Instance, TOKEN},
};
use serde_json::json;

pub fn run(binary: &Path, versions: &Versions) -> Result<String> {
    let broker = AnyBroker::start("kafka", versions, false)?;
    let webhook = Endpoint::start(|_| 200)?;
    let mut client = broker.start_client()?;
    let cluster = broker.build_config_section("trade", None);
    broker.create_topic(&mut client, "disk", 1)?;
    let channel = format!("[channels.ops]\nkind = \"webhook\"\nurl = \"{}\"\n", webhook.url);
    let outbox = "[outboxes.web]\ncluster = \"trade\"\ntopic = \"disk\"\n";
    let server =
        Instance::new(binary, &format!("store = \"sqlite://data/db\"\nnotify = \"ops\"\n{cluster}{channel}{outbox}"))?;
    let script = "mkdir data && mount -t tmpfs -o size=16m tmpfs data && exec \"$0\" serve";
    let mut command = Command::new("unshare");
    let mut process = Process::start(
        command.args(["-rm", "sh", "-c", script]).arg(binary).current_dir(&server.directory),
        &server.directory.path().join("log"),
    )?;
    process.wait_until_ready("mqwarden", || server.get_json("outboxes"))?;
    let filler = format!("/proc/{}/cwd/data/filler", process.child.id());

    let mut verifier = DeliveryVerifier::default();
    let mut rejected_count = 0;
    let mut send_until = |text: &str| {
        let sent = retry_until_ok(text, 180, || {
            let label = format!("k0-{}", verifier.committed.len() + rejected_count);
            let request = mqwarden_lab::build_http_client().post(server.url("/api/v1/outboxes/web/messages?key=k0"));
            match request
                .header("authorization", format!("Bearer {TOKEN}"))
                .send(format!("{label:9000}"))?
                .status()
                .as_u16()
            {
                202 => verifier.committed.push(label),
                _ => rejected_count += 1,
            }
            let is_notified = webhook.get_accepted_requests().iter().any(|request| request.body.contains(text));
            (is_notified || text.is_empty() && verifier.committed.len() > 10)
                .then_some(())
                .context("the expected notification has not arrived")
        });
        sent.with_context(|| server.read_log())
    };
    send_until("")?;
    ensure!(fs::write(&filler, vec![0; 16 << 20]).is_err(), "the disk did not fill");
    send_until("cannot use its store")?;
    fs::remove_file(&filler)?;
    send_until("can use its store again")?;
    let duplicate_count = retry_until_ok("the messages", 90, || {
        verifier.check(&serde_json::from_value::<Vec<String>>(
            client.try_call("read", json!({"topic": "disk", "brief": true}))?,
        )?)
    })?;
    ensure!(rejected_count > 0, "no send was rejected while the disk was full");
    Ok(format!(
        "Full disk: {} sends were accepted and all arrived, {duplicate_count} of them twice; {rejected_count} were refused and none of those arrived.",
        verifier.committed.len()
    ))
}
