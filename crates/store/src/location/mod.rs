//! The location of a database: an SQLite file or a server URL.

mod url_options;

use std::{
    fmt,
    fs::{File, TryLockError},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use sea_orm::DbBackend;
use secrecy::{ExposeSecret, SecretString};
use url::Url;
use url_options::normalize_options;

use crate::{Error, Result};

#[derive(Clone, Debug)]
pub enum Location {
    Sqlite(PathBuf),
    Server(SecretString),
}

impl Location {
    /// Parses a database `url`. A relative SQLite path is resolved against `base_directory`.
    pub fn parse(url: &str, base_directory: &Path) -> Result<Self, String> {
        let expected_forms = "the database URL must be sqlite://FILE, postgres://USER:PASS@HOST/DATABASE or \
            mysql://USER:PASS@HOST/DATABASE";
        let (scheme, rest) = url.trim().split_once("://").filter(|(_, rest)| !rest.is_empty()).ok_or(expected_forms)?;
        let scheme = match scheme.to_ascii_lowercase().trim_start_matches("jdbc:") {
            "sqlite" => return Ok(Self::Sqlite(base_directory.join(rest))),
            "postgres" | "postgresql" => "postgres",
            "mysql" | "mariadb" => "mysql",
            _ => return Err(expected_forms.into()),
        };
        let url = Url::parse(&format!("{scheme}://{rest}"))
            .ok()
            .filter(|url| url.fragment().is_none() && !url.path().contains('@'));
        match url {
            Some(mut url) if url.path().len() > 1 => {
                normalize_options(&mut url, if scheme == "mysql" { DbBackend::MySql } else { DbBackend::Postgres })?;
                Ok(Self::Server(url.as_str().into()))
            }
            _ => Err(format!("{expected_forms}; percent-encode any / # ? in the password")),
        }
    }

    /// On SQLite, takes a file lock that excludes other servers until the returned file is closed.
    pub fn lock_sqlite_file(&self) -> Result<Option<File>> {
        let Self::Sqlite(path) = self else { return Ok(None) };
        create_private_file(path)?;
        let lock = create_private_file(&path.canonicalize()?.with_added_extension("lock"))?;
        match lock.try_lock() {
            Ok(()) => Ok(Some(lock)),
            Err(TryLockError::WouldBlock) => Err(Error::InUse { path: path.clone() }),
            Err(TryLockError::Error(error)) => Err(error.into()),
        }
    }
}

/// Compares the whole URL, including the credentials and options that `Display` omits.
impl PartialEq for Location {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Sqlite(path), Self::Sqlite(other_path)) => path == other_path,
            (Self::Server(url), Self::Server(other_url)) => url.expose_secret() == other_url.expose_secret(),
            _ => false,
        }
    }
}

impl Eq for Location {}

/// Formats the URL without credentials and options.
impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sqlite(path) => write!(f, "sqlite://{}", path.display()),
            Self::Server(url) => {
                let url = Url::parse(url.expose_secret()).map_err(|_| fmt::Error)?;
                write!(f, "{}://{}", url.scheme(), &url[url::Position::BeforeHost..url::Position::AfterPath])
            }
        }
    }
}

pub(crate) fn create_private_file(path: &Path) -> std::io::Result<File> {
    File::options().create(true).append(true).mode(0o600).open(path)
}
