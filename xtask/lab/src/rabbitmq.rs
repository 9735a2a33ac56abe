//! RabbitMQ with its management plugin: Debian's, or a given version from conda-forge.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    Driver,
    driver::Program,
    find_free_port, install,
    process::{self, Process},
};

pub const CLIENT: Program = Program {
    class: "RabbitDriver",
    source: include_str!("../java/RabbitDriver.java"),
    // In this order, or Maven takes the client's older slf4j-api, which does not find this logger.
    artifacts: &["org.slf4j:slf4j-simple:2.0.20", "com.rabbitmq:amqp-client:5.39.0"],
};

pub const DEBIAN: &str = "debian";

#[derive(Clone, Default)]
pub struct Options {
    pub version: String,
    /// Additional lines of `rabbitmq.conf`.
    pub settings: String,
}

pub struct Node {
    pub amqp: u16,
    pub management: u16,
    /// `None` while it is stopped.
    pub process: Option<Process>,
    distribution: u16,
}

pub struct RabbitMq {
    pub nodes: Vec<Node>,
    options: Options,
    epmd_port: u16,
    _epmd: Process,
    home: TempDir,
}

/// Installs RabbitMQ `version`. Returns its script directory, and a `PATH` that contains its Erlang.
pub fn install_server(version: &str) -> Result<(PathBuf, String)> {
    let path = std::env::var("PATH")?;
    if version != DEBIAN {
        let prefix = install::install_conda(&format!("rabbitmq-server={version}"))?;
        return Ok((prefix.join("lib/rabbitmq/sbin"), format!("{}/bin:{path}", prefix.display())));
    }
    let releases = install::install_debian_server("rabbitmq-server")?.join("usr/lib/rabbitmq/lib");
    Ok((
        fs::read_dir(releases)?
            .next()
            .context("the rabbitmq-server package contains no release directory")??
            .path()
            .join("sbin"),
        path,
    ))
}

pub fn start_client(amqp: u16) -> Result<Driver> {
    CLIENT.start(&[], &[&amqp.to_string()])
}

/// Calls the management API as `guest`.
pub fn call_management_api(management: u16, method: &str, path: &str, body: Value) -> Result<Value> {
    let request = ureq::http::Request::builder()
        .method(method)
        .uri(format!("http://guest:guest@127.0.0.1:{management}/api/{path}"));
    let body = if body.is_null() { String::new() } else { body.to_string() };
    let mut response =
        crate::build_http_client().run(request.header("content-type", "application/json").body(body)?)?;
    let text = response.body_mut().with_config().limit(u64::MAX).read_to_string()?;
    ensure!(response.status().is_success(), "{method} {path}: {} {text}", response.status());
    Ok(serde_json::from_str(&text).unwrap_or_default())
}

impl RabbitMq {
    pub fn start(options: Options) -> Result<Self> {
        let home = crate::create_temp_directory("rabbitmq")?;
        let epmd_port = find_free_port();
        // An epmd that Erlang starts implicitly leaves the process group, and would outlive the node.
        let mut epmd = Command::new("epmd");
        epmd.env("PATH", install_server(&options.version)?.1).args([
            "-port",
            &epmd_port.to_string(),
            "-address",
            "127.0.0.1",
        ]);
        let epmd = Process::start(&mut epmd, &home.path().join("epmd.log"))?;
        fs::write(home.path().join("plugins"), "[rabbitmq_management].")?;
        let mut cluster = Self { nodes: Vec::new(), options, epmd_port, _epmd: epmd, home };
        cluster.add_node()?;
        Ok(cluster)
    }

    fn build_script_command(&self, name: &str, index: usize) -> Result<Command> {
        let (scripts, path) = install_server(&self.options.version)?;
        let home = self.home.path();
        let mut command = Command::new(scripts.join(name));
        command.current_dir(home).env("PATH", path).env("HOME", home).env("LANG", "C.UTF-8");
        command
            .env("ERL_EPMD_PORT", self.epmd_port.to_string())
            .env("RABBITMQ_NODENAME", format!("node{index}@localhost"));
        let files =
            [("CONFIG_FILE", format!("{index}.conf")), ("MNESIA_BASE", "data".into()), ("LOG_BASE", "log".into())];
        let unused = [
            ("CONF_ENV_FILE", "none".into()),
            ("ADVANCED_CONFIG_FILE", "none".into()),
            ("ENABLED_PLUGINS_FILE", "plugins".into()),
        ];
        for (name, file) in files.into_iter().chain(unused) {
            command.env(format!("RABBITMQ_{name}"), home.join(Path::new(&file)));
        }
        Ok(command)
    }

    pub fn run_rabbitmqctl(&self, index: usize, arguments: &[&str]) -> Result<String> {
        process::run(self.build_script_command("rabbitmqctl", index)?.args(arguments))
    }

    /// Starts a node. Every node after the first joins the cluster.
    pub fn add_node(&mut self) -> Result<()> {
        let index = self.nodes.len();
        let amqp = find_free_port();
        let management = find_free_port();
        let peers = String::from_iter(
            (0..=index).map(|n| format!("cluster_formation.classic_config.nodes.{n} = node{n}@localhost\n")),
        );
        let settings = format!(
            "listeners.tcp.default = 127.0.0.1:{amqp}\nmanagement.tcp.ip = 127.0.0.1\nmanagement.tcp.port = {management}\n\
             distribution.listener.interface = 127.0.0.1\ncluster_formation.peer_discovery_backend = classic_config\n\
             {peers}{}\n",
            self.options.settings
        );
        fs::write(self.home.path().join(format!("{index}.conf")), settings)?;
        self.nodes.push(Node { amqp, management, process: None, distribution: find_free_port() });
        self.start_node(index)
    }

    pub fn start_node(&mut self, index: usize) -> Result<()> {
        let mut server = self.build_script_command("rabbitmq-server", index)?;
        let node = &mut self.nodes[index];
        // RUNNING_UNDER_SYSTEMD makes the script exec the server instead of forking it.
        server.env("RABBITMQ_DIST_PORT", node.distribution.to_string()).env("RUNNING_UNDER_SYSTEMD", "true");
        server.env("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS", "+sbwt none +sbwtdcpu none +sbwtdio none");
        let process = node.process.insert(Process::start(&mut server, &self.home.path().join(format!("{index}.log")))?);
        process.wait_until_ready("RabbitMQ", || {
            std::net::TcpStream::connect(("127.0.0.1", node.amqp))?;
            call_management_api(node.management, "GET", "vhosts", Value::Null).map(drop)
        })
    }
}
