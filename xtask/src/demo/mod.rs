//! `cargo xtask demo`: three real brokers, traffic on each, and one consumer that hangs and is recovered.

mod runbook;

use std::{
    fs,
    process::Command,
    sync::atomic::Ordering,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use mqwarden_lab::{
    Driver, Versions, find_free_port,
    kafka::{self, Kafka},
    mail::{self, SmtpServer},
    rabbitmq::{self, RabbitMq},
    rocketmq::{self, RocketMq},
};
use serde_json::json;

/// How long the consumer runs before it hangs, and the pause before each later step.
const HEALTHY_DURATION: Duration = Duration::from_secs(5);
const STEP_DELAY: Duration = Duration::from_secs(15);

pub fn run() -> Result<()> {
    let binary = crate::build_binary(false)?;
    let versions = Versions::current();
    kafka::install_jars(&versions.kafka)?;
    rocketmq::install_jars(&versions.rocketmq)?;
    [kafka::CLIENT, rocketmq::CLIENT, rabbitmq::CLIENT, mail::SERVER]
        .iter()
        .try_for_each(|program| program.install().map(drop))?;
    rabbitmq::install_server(&versions.rabbitmq)?;

    let interrupted = crate::register_interrupt_flag()?;
    println!("Starting RocketMQ, Kafka, RabbitMQ and an SMTP server…");
    let (kafka, rocketmq, rabbitmq) = thread::scope(|scope| {
        let kafka = scope.spawn(|| Kafka::start(versions.kafka_options()));
        let rocketmq = scope.spawn(|| RocketMq::start(versions.rocketmq_options()));
        let rabbitmq = RabbitMq::start(versions.rabbitmq_options());
        anyhow::Ok((
            kafka.join().expect("a server's startup thread panicked")?,
            rocketmq.join().expect("a server's startup thread panicked")?,
            rabbitmq?,
        ))
    })?;
    let started_at = Instant::now();
    let node = &rabbitmq.nodes[0];
    let mut smtp_server = SmtpServer::start(None)?;
    let smtp = find_free_port();
    let listen = find_free_port();
    let directory = mqwarden_lab::create_temp_directory("demo")?;
    smtp_server.listen(smtp, "plain", None)?;
    let mut clients: [(Driver, _, _); 3] = [
        (rocketmq::start_client(rocketmq.port, &[], &[])?, "orders", "billing"),
        (kafka::start_client(kafka.port)?, "clicks", "analytics"),
        (rabbitmq::start_client(node.amqp)?, "sms", "sms"),
    ];
    for (client, topic, group) in &mut clients {
        client.try_call("create", json!({"topic": topic}))?;
        client.try_call("consume", json!({"id": group, "topic": topic, "group": group, "instance": "billing-1"}))?;
    }

    let config = directory.path().join("mqwarden.toml");
    let cluster = |name, kind, address| {
        format!(
            "[clusters.{name}]\nkind = \"{kind}\"\naddress = \"{address}\"\nscan_every = \"2s\"\nallow_writes = true\n"
        )
    };
    let text = [
        format!("listen = \"127.0.0.1:{listen}\"\nnotify = [\"ops\"]\n"),
        cluster("trade", "rocketmq", format!("127.0.0.1:{}", rocketmq.port)),
        cluster("events", "kafka", format!("127.0.0.1:{}", kafka.port)),
        cluster("tasks", "rabbitmq", format!("http://guest:guest@127.0.0.1:{}", node.management)),
        format!("[smtp]\nurl = \"smtp://127.0.0.1:{smtp}\"\nfrom = \"mqwarden <alerts@example.com>\"\n"),
        "[channels.ops]\nkind = \"email\"\nto = [\"ops@example.com\"]\n".into(),
        "[[rules]]\ngroups = \"*\"\nmin_consumers = 1\nmax_lag = 1000\nfor = \"30s\"\nstall_after = \"15s\"\n".into(),
    ];
    fs::write(&config, text.join("\n"))?;
    let mut server = mqwarden_lab::start_server(
        Command::new(&binary).arg("serve").arg("--config").arg(&config),
        &directory.path().join("log"),
        listen,
    )?;
    let sign_in_link =
        mqwarden_lab::process::run(Command::new(&binary).arg("sign-in-link").arg("--config").arg(&config))?;
    println!(
        "The brokers are up, and mqwarden is watching them. Open the console:\n\n  {sign_in_link}\nor, in another terminal, try:\n"
    );
    println!(
        "  {} lag --watch --config {}\n  curl http://127.0.0.1:{listen}/metrics\n",
        binary.display(),
        config.display()
    );

    let mut hang_at = Some(Instant::now() + HEALTHY_DURATION);
    let mut skip_at = None;
    let mut replay_at = None;
    let runbook = runbook::Runbook { binary: &binary, config: &config };
    let mut printed_count = 0;
    while !interrupted.load(Ordering::Relaxed) {
        ensure!(server.child.try_wait()?.is_none(), "mqwarden ended:\n{}", server.read_output());
        for (client, topic, _) in &mut clients {
            client.try_call("send", json!({"topic": topic, "count": 3}))?;
        }
        if hang_at.take_if(|deadline| *deadline <= Instant::now()).is_some() {
            println!(
                "The consumer of `billing` now hangs on one message. Its process stays alive. Waiting for the alert…"
            );
            clients[0].0.try_call("send", json!({"topic": "orders", "body": "hang", "key": "order-1042"}))?;
        }
        if skip_at.take_if(|deadline| *deadline <= Instant::now()).is_some() {
            runbook.skip_stuck_message()?;
            replay_at = Some(Instant::now() + STEP_DELAY);
        }
        if replay_at.take_if(|deadline| *deadline <= Instant::now()).is_some() {
            runbook.replay_skipped_message(&mut clients[0].0)?;
            println!("\nThat was the demo. It keeps running until Ctrl-C.");
        }
        for mail in smtp_server.get_mails()?.into_iter().skip(printed_count) {
            println!("\n--- mail to {}, {}s after the brokers were up ---", mail.to, started_at.elapsed().as_secs());
            println!("Subject: {}\n\n{}\n", mail.subject, mail.body.replace('\r', "").trim_end());
            printed_count += 1;
            if printed_count == 1 {
                skip_at = Some(Instant::now() + STEP_DELAY);
            }
        }
        thread::sleep(Duration::from_millis(500));
    }
    println!("Stopping everything.");
    Ok(())
}
