//! `cargo xtask lab up|down`. A daemon process runs the servers for as long as the lab file exists.

use std::{
    fs::{self, File},
    os::unix::process::CommandExt,
    process::{Command, Stdio},
    thread::sleep,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use mqwarden_lab::{Lab, Servers, Versions, databases::Database};

#[derive(clap::Subcommand)]
pub enum Action {
    /// Start the servers and print their addresses
    Up {
        #[arg(value_enum, default_value = "current")]
        versions: VersionSet,
    },
    /// Stop them and remove their data
    Down,
    #[command(hide = true)]
    Keep {
        #[arg(value_enum)]
        versions: VersionSet,
    },
}

/// The server versions on which `test --full` runs.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum VersionSet {
    Current,
    /// Kafka 3.9 and MySQL 8.4
    Intermediate,
    /// The oldest supported Kafka, RocketMQ and MySQL, and RabbitMQ 4
    Oldest,
}

impl VersionSet {
    pub fn to_versions(self) -> Versions {
        match self {
            Self::Current => Versions::current(),
            Self::Intermediate => Versions { kafka: "3.9.2".into(), mysql: "8.4".into(), ..Versions::current() },
            Self::Oldest => Versions::new("2.8.2", "4.9.7", "4.2.5", "5.7"),
        }
    }
}

/// Opens the file that the daemon keeps locked while it runs.
fn open_daemon_lock() -> Result<File> {
    Ok(File::create(Lab::get_file_path()?.with_extension("lock"))?)
}

pub fn run(action: &Action) -> Result<()> {
    match action {
        Action::Up { versions } => start_lab(*versions),
        Action::Down => {
            fs::remove_file(Lab::get_file_path()?).ok();
            Ok(open_daemon_lock()?.lock()?)
        }
        Action::Keep { versions } => {
            let lock = open_daemon_lock()?;
            let file = Lab::get_file_path()?;
            lock.try_lock()?;
            let servers = Servers::start(versions.to_versions())?;
            fs::write(&file, serde_json::to_string(&servers.lab)?)?;
            while file.exists() {
                sleep(Duration::from_millis(300));
            }
            Ok(())
        }
    }
}

fn start_lab(versions: VersionSet) -> Result<()> {
    if open_daemon_lock()?.try_lock().is_ok() {
        fs::remove_file(Lab::get_file_path()?).ok();
        let log = Lab::get_file_path()?.with_extension("log");
        let mut daemon = Command::new(std::env::current_exe()?);
        daemon
            .args(["lab", "keep", versions.to_possible_value().context("the version set has no name")?.get_name()])
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(File::create(&log)?);
        let mut daemon = daemon.spawn()?;
        eprintln!("starting the lab; the first time, this installs its servers (see {})", log.display());
        while Lab::load().is_err() {
            if daemon.try_wait()?.is_some() {
                bail!("{}", fs::read_to_string(log)?);
            }
            sleep(Duration::from_millis(300));
        }
    }
    let lab = Lab::load()?;
    println!("--kafka 127.0.0.1:{}\n--rocketmq 127.0.0.1:{}", lab.kafka, lab.rocketmq);
    println!("--rabbitmq http://guest:guest@127.0.0.1:{}  (AMQP on {})", lab.management, lab.amqp);
    for database in [lab.postgres, lab.mysql] {
        match database {
            Database::Postgres(port) => println!("postgres://lab@127.0.0.1:{port}/postgres"),
            Database::MySql(port) => println!("mysql://root@127.0.0.1:{port}/mysql"),
        }
    }
    Ok(())
}
