//! A private certificate authority, a server certificate for 127.0.0.1 and a client certificate for `CN=monitor`.

use std::{fs, process::Command};

use anyhow::Result;
use tempfile::TempDir;

use crate::{install, process::run};

pub struct Certificates(TempDir);

impl Certificates {
    /// The password of `server.p12`.
    pub const PASSWORD: &str = "lab";

    /// Generates `ca.pem`, and for `server` and `monitor` a `.pem`, a `.key`, and both combined as `.both` and `.p12`.
    pub fn new() -> Result<Self> {
        let directory = crate::create_temp_directory("certificates")?;
        let program = install::install_program("openssl", &["openssl"])?;
        let openssl =
            |arguments: String| run(Command::new(&program).args(arguments.split(' ')).current_dir(&directory));
        let build_request = |name| {
            format!("req -x509 -newkey rsa:2048 -nodes -days 30 -subj /CN={name} -keyout {name}.key -out {name}.pem")
        };
        openssl(build_request("ca"))?;
        for name in ["server", "monitor"] {
            let extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
            openssl(format!("{} -CA ca.pem -CAkey ca.key {extensions}", build_request(name)))?;
            openssl(format!(
                "pkcs12 -export -in {name}.pem -inkey {name}.key -out {name}.p12 -passout pass:{}",
                Self::PASSWORD
            ))?;
            let read = |extension| fs::read(directory.path().join(format!("{name}.{extension}")));
            fs::write(directory.path().join(format!("{name}.both")), [read("key")?, read("pem")?].concat())?;
        }
        Ok(Self(directory))
    }

    pub fn path(&self, file: &str) -> String {
        self.0.path().join(file).display().to_string()
    }
}
