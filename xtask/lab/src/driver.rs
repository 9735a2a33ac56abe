//! Runs the brokers' stock Java clients, which take JSON commands on standard input. Their sources are in `java/`.

use std::{
    ffi::OsString,
    fs,
    io::{BufRead, BufReader, Write},
    path::PathBuf,
    process::{ChildStdout, Command, Stdio},
};

use anyhow::{Context, Result, bail};
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    install,
    process::{self, Process},
};

/// Set by benchmarks, so that the clients' JVMs get the optimizing compiler.
pub static IS_BENCHMARK: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);

pub struct Driver {
    pub process: Process,
    responses: BufReader<ChildStdout>,
    java_arguments: Vec<OsString>,
    _home: TempDir,
}

const JAR_NAME: &str = "driver.jar";
const COMMON_ARTIFACTS: [&str; 3] = [
    "com.google.code.gson:gson:2.15.0",
    "org.postgresql:postgresql:42.7.15",
    "org.mariadb.jdbc:mariadb-java-client:4.0.0",
];

/// A driver's source and its Maven dependencies.
pub struct Program {
    pub class: &'static str,
    pub source: &'static str,
    pub artifacts: &'static [&'static str],
}

impl Program {
    /// Compiles the driver with warnings as errors, and returns its class path.
    pub fn install(&self) -> Result<String> {
        self.install_with_directory().map(|(class_path, _)| class_path)
    }

    /// Returns the class path, and the directory of the driver's jar.
    fn install_with_directory(&self) -> Result<(String, PathBuf)> {
        let artifacts = self.artifacts.iter().chain(&COMMON_ARTIFACTS).map(|artifact| (*artifact).to_owned());
        let jars = install::install_maven(&format!("{}-jars", self.class), &Vec::from_iter(artifacts))?;
        let mut sources = vec![("Driver", include_str!("../java/Driver.java")), (self.class, self.source)];
        // This base class compiles only with Debezium's jars.
        if self.source.contains("extends DebeziumEngineDriver") {
            sources.push(("DebeziumEngineDriver", include_str!("../java/DebeziumEngineDriver.java")));
        }
        let directory = install::install_cached(self.class, (&jars, &sources, JAR_NAME), |directory| {
            let mut javac = Command::new("javac");
            javac.current_dir(directory).args([
                "--release",
                "25",
                "-Xlint:all,-path,-classfile",
                "-Werror",
                "-d",
                "classes",
                "-cp",
                &jars,
            ]);
            for (class, source) in &sources {
                fs::write(directory.join(format!("{class}.java")), source)?;
                javac.arg(format!("{class}.java"));
            }
            process::run(&mut javac)?;
            // A JVM archives only classes that come from a jar.
            process::run(Command::new("jar").args(["cf", JAR_NAME, "-C", "classes", "."]).current_dir(directory))
                .map(drop)
        })?;
        Ok((format!("{}:{jars}", directory.join(JAR_NAME).display()), directory))
    }

    pub fn start(&self, options: &[String], arguments: &[&str]) -> Result<Driver> {
        let home = crate::create_temp_directory("client")?;
        let (class_path, directory) = self.install_with_directory()?;
        let is_benchmark = IS_BENCHMARK.load(std::sync::atomic::Ordering::Relaxed);
        let mut java = process::build_java_command(&class_path, home.path(), is_benchmark);
        if !is_benchmark {
            // The JVM logs to standard output, which carries the responses.
            java.args(["-Xlog:disable", "-XX:+AutoCreateSharedArchive"]);
            java.arg(format!("-XX:SharedArchiveFile={}", directory.join("classes.jsa").display()));
        }
        java.args(options).arg(self.class).args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped());
        let java_arguments = java.get_args().map(ToOwned::to_owned).collect();
        let mut process = Process::start_piped(&mut java, &home.path().join("log"))?;
        let responses = BufReader::new(process.child.stdout.take().context("the driver's stdout is not piped")?);
        Ok(Driver { process, responses, java_arguments, _home: home })
    }
}

impl Driver {
    /// Returns the command line of a process that runs one consumer with the settings `consume`.
    pub fn build_consumer_command(&self, consume: &Value) -> Result<Vec<OsString>> {
        let java = install::find_program("java").context("java is not on PATH")?;
        Ok([java.into(), format!("-Dlab.consume={consume}").into()]
            .into_iter()
            .chain(self.java_arguments.iter().cloned())
            .collect())
    }

    pub fn try_call(&mut self, operation: &str, mut arguments: Value) -> Result<Value> {
        arguments["op"] = operation.into();
        self.process
            .child
            .stdin
            .as_mut()
            .context("the driver's stdin is not piped")?
            .write_all(format!("{arguments}\n").as_bytes())?;
        let mut line = String::new();
        self.responses.read_line(&mut line)?;
        match serde_json::from_str::<Value>(&line).unwrap_or_default().get_mut("ok") {
            Some(response) => Ok(response.take()),
            None => bail!("{operation} failed: {line}\n{}", self.process.read_output()),
        }
    }

    #[track_caller]
    pub fn call(&mut self, operation: &str, arguments: Value) -> Value {
        self.try_call(operation, arguments).unwrap_or_else(|error| panic!("{error:#}"))
    }
}
