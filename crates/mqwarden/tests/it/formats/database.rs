//! A new database of any kind, loaded from a SQL fixture through the stock client.

use std::{path::PathBuf, process::Command};

use mqwarden_lab::{databases::Database, install};

use super::read_fixture;
use crate::support::*;

pub enum TestDatabase {
    Sqlite { path: PathBuf },
    Server { server: Database, name: String },
}

impl TestDatabase {
    pub fn create_on(server: Database) -> Self {
        let name = make_unique_name("released");
        server.create(&name).unwrap();
        Self::Server { server, name }
    }

    pub fn get_url(&self) -> String {
        match self {
            Self::Sqlite { path } => format!("sqlite://{}", path.display()),
            Self::Server { server, name } => server.get_url(name),
        }
    }

    /// Runs `sql` and returns its output, with one line for each row.
    #[track_caller]
    pub fn execute(&self, sql: &str) -> String {
        match self {
            Self::Sqlite { path } => {
                let mut client = Command::new(install::install_program("sqlite3", &["sqlite3"]).unwrap());
                client.args(["-bail", "-cmd", ".timeout 30000"]).arg(path).arg(sql);
                run_command(&mut client).assert_success().trim().to_owned()
            }
            Self::Server { server, name } => server.run_sql(Some(name), sql).unwrap(),
        }
    }

    /// Loads `{directory}/{dialect}.sql`, then runs `{directory}/renew.sql` so that no row is expired or delayed.
    #[track_caller]
    pub fn load_fixture(&self, directory: &str) {
        let dialect = match self {
            Self::Sqlite { .. } => "sqlite",
            Self::Server { server: Database::Postgres(_), .. } => "postgres",
            Self::Server { server: Database::MySql(_), .. } => "mysql",
        };
        self.execute(&read_fixture(&format!("{directory}/{dialect}.sql")));
        let now_ms = jiff::Timestamp::now().as_millisecond().to_string();
        self.execute(&read_fixture(&format!("{directory}/renew.sql")).replace("{now_ms}", &now_ms));
    }

    /// Returns the JSON that `mqwarden_values` holds under `name`.
    #[track_caller]
    pub fn read_value(&self, name: &str) -> Value {
        let text = self.execute(&format!("SELECT value FROM mqwarden_values WHERE name = '{name}'"));
        serde_json::from_str(&text).unwrap_or_else(|error| panic!("value {name:?} is {text:?}: {error}"))
    }
}
