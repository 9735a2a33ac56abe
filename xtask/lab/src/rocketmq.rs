//! RocketMQ, from its jars: a name server, brokers and a proxy.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    path::Path,
    process::Command,
    time::Duration,
};

use anyhow::{Result, ensure};
use serde_json::json;
use tempfile::TempDir;

use crate::{
    Driver,
    driver::Program,
    find_free_port, install,
    process::{self, Process},
};

pub const CLIENT: Program = Program {
    class: "RocketDriver",
    source: include_str!("../java/RocketDriver.java"),
    artifacts: &["org.apache.rocketmq:rocketmq-tools:5.5.1"],
};

pub const EVALUATOR: Program = Program {
    class: "FilterDriver",
    source: include_str!("../java/FilterDriver.java"),
    artifacts: &["org.apache.rocketmq:rocketmq-filter:5.5.1"],
};

pub const GRPC_CLIENT: Program = Program {
    class: "GrpcDriver",
    source: include_str!("../java/GrpcDriver.java"),
    artifacts: &["org.apache.rocketmq:rocketmq-client-java:5.2.2"],
};

/// Small store files, and a delay of 1 s for every retry level.
const SETTINGS: &str = "brokerClusterName=lab
brokerIP1=127.0.0.1
brokerIP2=127.0.0.1
mappedFileSizeCommitLog=67108864
mappedFileSizeConsumeQueue=60000
maxHashSlotNum=10000
maxIndexNum=400000
diskMaxUsedSpaceRatio=95
waitTimeMillsInSendQueue=10000
osPageCacheBusyTimeOutMills=10000
timerRollWindowSlot=600
timerFlushIntervalMs=600000
messageDelayLevel=1s 1s 1s 1s 1s 1s 1s 1s 1s 1s 1s 1s 1s 1s 1s 1s 1s 1s";

#[derive(Clone, Default)]
pub struct Options {
    pub version: String,
    /// Additional properties for every broker.
    pub settings: String,
    /// Options for every server's JVM.
    pub jvm_options: Vec<String>,
    /// Files to create in the home directory before the start. A broker's store is the directory `NAME-ID`.
    pub files: Vec<(&'static str, String)>,
    pub is_benchmark: bool,
}

pub struct Broker {
    pub port: u16,
    /// `None` while it is stopped.
    pub process: Option<Process>,
    file: String,
}

pub struct RocketMq {
    /// The name server's port.
    pub port: u16,
    pub brokers: Vec<Broker>,
    pub options: Options,
    other_processes: Vec<Process>,
    home: TempDir,
}

pub fn install_jars(version: &str) -> Result<String> {
    let parts: &[_] = if version.starts_with("4.") {
        &["namesrv", "broker", "tools"]
    } else {
        &["namesrv", "broker", "tools", "proxy"]
    };
    let artifacts = parts.iter().map(|part| format!("org.apache.rocketmq:rocketmq-{part}:{version}"));
    install::install_maven(&format!("rocketmq-{version}"), &Vec::from_iter(artifacts))
}

/// `credentials` is empty, or an access key and a secret key.
pub fn start_client(port: u16, credentials: &[&str], options: &[String]) -> Result<Driver> {
    let address = format!("127.0.0.1:{port}");
    // Without this property, parts of the client would look up the name server on a public host.
    let default_options =
        [format!("-Drocketmq.namesrv.addr={address}"), "-Drocketmq.client.rebalance.waitInterval=1000".into()];
    CLIENT.start(&[&default_options, options].concat(), &[&[address.as_str()], credentials].concat())
}

impl RocketMq {
    /// Starts a name server and the master `broker-a`.
    pub fn start(options: Options) -> Result<Self> {
        let mut cluster = Self::start_name_server(options)?;
        cluster.add_broker("broker-a", 0, find_free_port(), "")?;
        Ok(cluster)
    }

    pub fn start_name_server(options: Options) -> Result<Self> {
        let home = crate::create_temp_directory("rocketmq")?;
        let port = find_free_port();
        let logging = || "<configuration><root level=\"OFF\"/></configuration>".to_owned();
        let default_files = [
            ("conf/logback_namesrv.xml", logging()),
            ("conf/logback_broker.xml", logging()),
            ("conf/logback_tools.xml", logging()),
            ("namesrv.properties", format!("listenPort={port}\nbindAddress=127.0.0.1")),
        ];
        for (name, text) in default_files.iter().chain(&options.files) {
            fs::create_dir_all(home.path().join(name).parent().unwrap_or(Path::new("")))?;
            fs::write(home.path().join(name), text)?;
        }
        let mut cluster = Self { port, brokers: Vec::new(), options, other_processes: Vec::new(), home };
        let mut process = cluster.launch("namesrv.NamesrvStartup", &["-c", "namesrv.properties"])?;
        process.wait_until_ready("the name server", || get_cluster_info(port))?;
        cluster.other_processes.push(process);
        Ok(cluster)
    }

    /// Returns a command that runs `org.apache.rocketmq.CLASS` with RocketMQ's jars.
    pub fn build_java_command(&self, class: &str) -> Result<Command> {
        let mut java = process::build_java_command(
            &install_jars(&self.options.version)?,
            self.home.path(),
            self.options.is_benchmark,
        );
        java.arg(format!("-Drocketmq.namesrv.addr=127.0.0.1:{}", self.port)).env("ROCKETMQ_HOME", self.home.path());
        java.args([
            "-Drocketmq.broker.diskSpaceWarningLevelRatio=0.99",
            "-Drocketmq.broker.diskSpaceCleanForciblyRatio=0.99",
        ]);
        java.args(&self.options.jvm_options).arg(format!("org.apache.rocketmq.{class}"));
        Ok(java)
    }

    fn launch(&self, class: &str, arguments: &[&str]) -> Result<Process> {
        Process::start(
            self.build_java_command(class)?.args(arguments),
            &self.home.path().join(format!("{}.log", arguments[1])),
        )
    }

    /// Starts a broker. `id` is 0 for a master, and any other value for its slave.
    pub fn add_broker(&mut self, name: &str, id: u32, port: u16, extra_settings: &str) -> Result<()> {
        let file = format!("{name}-{id}.properties");
        let store = self.home.path().join(format!("{name}-{id}"));
        // Replication does not work between brokers that are bound to one address.
        let role = if id == 0 { "brokerRole=ASYNC_MASTER\nbindAddress=127.0.0.1" } else { "brokerRole=SLAVE" };
        let settings = format!(
            "{SETTINGS}\n{role}\nbrokerName={name}\nbrokerId={id}\nnamesrvAddr=127.0.0.1:{}\nlistenPort={port}\nhaListenPort={}\n\
             storePathRootDir={store}\nstorePathCommitLog={store}/commitlog\n{}\n{extra_settings}\n",
            self.port,
            port + 1,
            self.options.settings,
            store = store.display(),
        );
        fs::write(self.home.path().join(&file), settings)?;
        self.brokers.push(Broker { port, process: None, file });
        self.start_broker(self.brokers.len() - 1)
    }

    pub fn start_broker(&mut self, index: usize) -> Result<()> {
        let mut process = self.launch("broker.BrokerStartup", &["-c", &self.brokers[index].file])?;
        let address = format!(":{}\"", self.brokers[index].port);
        process.wait_until_ready("the broker", || {
            ensure!(
                get_cluster_info(self.port)?.contains(&address),
                "the broker has not registered with the name server"
            );
            Ok(())
        })?;
        self.brokers[index].process = Some(process);
        Ok(())
    }

    /// Starts a proxy, and returns its gRPC and remoting ports.
    pub fn add_proxy(&mut self) -> Result<(u16, u16)> {
        let grpc = find_free_port();
        let remoting = find_free_port();
        let name_server = format!("127.0.0.1:{}", self.port);
        let settings = json!({
            "rocketMQClusterName": "lab", "namesrvAddr": name_server, "proxyMode": "cluster", "grpcServerPort": grpc,
            "remotingListenPort": remoting, "localServeAddr": "127.0.0.1", "remotingAccessAddr": "127.0.0.1",
            "minInvisibleTimeMillsForRecv": 1000,
        });
        fs::write(self.home.path().join("proxy.json"), settings.to_string())?;
        let mut process = self.launch("proxy.ProxyStartup", &["-pc", "proxy.json", "-n", &name_server])?;
        process.wait_until_ready("the proxy", || {
            Ok(TcpStream::connect(("127.0.0.1", grpc)).map(drop).and(TcpStream::connect(("127.0.0.1", remoting)))?)
        })?;
        self.other_processes.push(process);
        Ok((grpc, remoting))
    }
}

/// Encodes a request frame with a JSON header.
pub fn encode_frame(code: u32, opaque: usize, fields: serde_json::Value) -> Vec<u8> {
    let header =
        json!({"code": code, "language": "OTHER", "version": 409, "opaque": opaque, "flag": 0, "extFields": fields})
            .to_string();
    [&(header.len() as u32 + 4).to_be_bytes(), &(header.len() as u32).to_be_bytes(), header.as_bytes()].concat()
}

pub fn read_frame(stream: &mut impl Read) -> Result<Vec<u8>> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let mut frame = vec![0; u32::from_be_bytes(length) as usize];
    stream.read_exact(&mut frame)?;
    Ok(frame)
}

fn get_cluster_info(port: u16) -> Result<String> {
    let mut stream = TcpStream::connect(("127.0.0.1", port))?;
    stream.set_read_timeout(Some(Duration::from_secs(5)))?;
    stream.write_all(&encode_frame(106, 1, json!({})))?;
    Ok(String::from_utf8_lossy(&read_frame(&mut stream)?).into_owned())
}
