//! Translates the query of a database URL, in libpq, MySQL or JDBC spelling, into the options that sqlx reads.
//!
//! sqlx ignores an unknown key, so every key that is not translated here is rejected. Errors never contain a value.

use std::{collections::BTreeMap, ops::RangeInclusive};

use sea_orm::DbBackend;
use url::Url;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum TlsMode {
    Disabled,
    Preferred,
    Required,
    VerifyCa,
    VerifyFull,
}

use TlsMode::{Disabled, Preferred, Required, VerifyCa, VerifyFull};

impl TlsMode {
    fn as_str(self, backend: DbBackend) -> &'static str {
        let [postgres_name, mysql_name] = match self {
            Disabled => ["disable", "disabled"],
            Preferred => ["prefer", "preferred"],
            Required => ["require", "required"],
            VerifyCa => ["verify-ca", "verify_ca"],
            VerifyFull => ["verify-full", "verify_identity"],
        };
        if backend == DbBackend::Postgres { postgres_name } else { mysql_name }
    }
}

/// The TLS modes that the option `key` permits.
struct TlsConstraint {
    key: String,
    modes: RangeInclusive<TlsMode>,
}

struct Options {
    backend: DbBackend,
    /// Values by sqlx's key.
    values: BTreeMap<String, String>,
    tls_constraints: Vec<TlsConstraint>,
    /// The mode to use, clamped to the range that `tls_constraints` permit.
    default_tls_mode: Option<TlsMode>,
}

/// Lowercases `text` and removes `-` and `_`, so that `sslMode`, `ssl-mode` and `ssl_mode` are equal.
fn normalize_spelling(text: &str) -> String {
    text.to_ascii_lowercase().replace(['-', '_'], "")
}

fn parse_boolean(key: &str, value: &str) -> Result<bool, String> {
    match &*normalize_spelling(value) {
        "" | "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err(format!("URL option `{key}` must be true or false")),
    }
}

fn parse_tls_mode(key: &str, value: &str) -> Result<RangeInclusive<TlsMode>, String> {
    match &*normalize_spelling(value) {
        "disable" | "disabled" => Ok(Disabled..=Disabled),
        "allow" | "prefer" | "preferred" => Ok(Preferred..=Preferred),
        // As in libpq, a CA file raises `require` to `verify-ca`.
        "require" | "required" => Ok(Required..=VerifyCa),
        "trust" | "skipverify" => Ok(Required..=Required),
        "verifyca" => Ok(VerifyCa..=VerifyCa),
        "verifyfull" | "verifyidentity" => Ok(VerifyFull..=VerifyFull),
        _ => Err(format!("URL option `{key}` must be disable, prefer, require, verify-ca or verify-full")),
    }
}

/// Accepts an option only if `value` is one of `supported_values`, which describe what mqwarden always does.
fn require_value(key: &str, value: &str, supported_values: &[&str]) -> Result<(), String> {
    if supported_values.iter().any(|supported| normalize_spelling(supported) == normalize_spelling(value)) {
        return Ok(());
    }
    Err(format!("URL option `{key}` supports only {}; change or remove it", supported_values.join(", ")))
}

impl Options {
    fn set_value(&mut self, key: &str, sqlx_key: &str, value: &str) -> Result<(), String> {
        match self.values.insert(sqlx_key.to_owned(), value.to_owned()) {
            Some(previous) if previous != value => Err(format!("URL option `{key}` is given twice; remove one")),
            _ => Ok(()),
        }
    }

    fn constrain_tls(&mut self, key: &str, modes: RangeInclusive<TlsMode>) {
        self.tls_constraints.push(TlsConstraint { key: key.to_owned(), modes });
    }

    /// Returns false if `key` is not a TLS option.
    fn add_tls_option(&mut self, key: &str, value: &str) -> Result<bool, String> {
        let modes = match &*normalize_spelling(key) {
            "sslmode" => {
                let modes = parse_tls_mode(key, value)?;
                self.default_tls_mode = Some(*modes.start());
                modes
            }
            "ssl" | "tls" => match parse_boolean(key, value) {
                Ok(true) => {
                    self.default_tls_mode.get_or_insert(VerifyFull);
                    Required..=VerifyFull
                }
                Ok(false) => Disabled..=Disabled,
                Err(_) => parse_tls_mode(key, value)?,
            },
            "usessl" | "requiressl" if parse_boolean(key, value)? => Required..=VerifyFull,
            "usessl" => Disabled..=Disabled,
            "verifyservercertificate" if parse_boolean(key, value)? => VerifyCa..=VerifyFull,
            "verifyservercertificate" => Disabled..=Required,
            "trustservercertificate" if parse_boolean(key, value)? => Disabled..=Required,
            "trustservercertificate" => VerifyCa..=VerifyFull,
            "requiressl" => Disabled..=VerifyFull,
            "sslrootcert" if value == "system" => VerifyFull..=VerifyFull,
            "sslrootcert" | "sslca" | "serversslcert" => {
                self.set_value(key, "ssl-ca", value)?;
                VerifyCa..=VerifyFull
            }
            name @ ("sslcert" | "sslkey") => {
                self.set_value(key, name, value)?;
                Required..=VerifyFull
            }
            _ => return Ok(false),
        };
        self.constrain_tls(key, modes);
        Ok(true)
    }

    fn add_option(&mut self, key: &str, value: &str) -> Result<(), String> {
        if self.add_tls_option(key, value)? {
            return Ok(());
        }
        let is_postgres = self.backend == DbBackend::Postgres;
        match (&*normalize_spelling(key), is_postgres) {
            (name @ ("user" | "password"), _)
            | (name @ ("host" | "hostaddr" | "port" | "dbname" | "options"), true)
            | (name @ ("socket" | "charset" | "collation" | "timezone"), false) => self.set_value(key, name, value),
            ("statementcachecapacity", _) => self.set_value(key, "statement-cache-capacity", value),
            ("applicationname", true) => self.set_value(key, "application_name", value),
            ("currentschema" | "searchpath", true) => self.set_value(key, "options[search_path]", value),
            (_, true) if key.starts_with("options[") && key.ends_with(']') => self.set_value(key, key, value),
            ("targetsessionattrs" | "targetservertype", true) => {
                require_value(key, value, &["read-write", "primary", "master", "any"])
            }
            ("channelbinding" | "gssencmode", true) => require_value(key, value, &["disable", "prefer"]),
            ("clientencoding", true) => require_value(key, value, &["UTF-8"]),
            ("tlssniservername", false) => self.set_value(key, "tls-sni-servername", value),
            ("characterencoding", false) => require_value(key, value, &["UTF-8", "utf8mb4"]),
            ("useunicode" | "allowpublickeyretrieval" | "autoreconnect", false) => require_value(key, value, &["true"]),
            ("servertimezone" | "connectiontimezone", false) => require_value(key, value, &["UTC", "GMT"]),
            ("trustcertificatekeystoreurl" | "clientcertificatekeystoreurl" | "truststore" | "keystore", _) => {
                Err(format!("URL option `{key}` is not supported; give PEM files in sslrootcert, sslcert and sslkey"))
            }
            _ => Err(format!("URL option `{key}` is not supported; remove it")),
        }
    }

    /// Returns the mode nearest to `default_tls_mode` that every option permits, or `None` without TLS options.
    fn resolve_tls_mode(&self) -> Result<Option<TlsMode>, String> {
        let lower = self.tls_constraints.iter().max_by_key(|constraint| constraint.modes.start());
        let upper = self.tls_constraints.iter().min_by_key(|constraint| constraint.modes.end());
        let Some((lower, upper)) = lower.zip(upper) else { return Ok(None) };
        if lower.modes.start() > upper.modes.end() {
            return Err(format!("URL options `{}` and `{}` contradict each other; remove one", lower.key, upper.key));
        }
        Ok(Some(self.default_tls_mode.unwrap_or(Preferred).clamp(*lower.modes.start(), *upper.modes.end())))
    }
}

/// Rewrites the query of `url` in sqlx's spelling, sorted by key, so that equivalent URLs compare equal.
pub fn normalize_options(url: &mut Url, backend: DbBackend) -> Result<(), String> {
    let mut options = Options { backend, values: BTreeMap::new(), tls_constraints: Vec::new(), default_tls_mode: None };
    for (key, value) in url.query_pairs() {
        // Such a key may be the end of a password that contains `?`, so the error must not quote it.
        if !key.chars().all(|character| character.is_ascii_alphanumeric() || "-_.[]".contains(character)) {
            return Err("the URL has a malformed option; percent-encode any / # ? in the password".into());
        }
        options.add_option(&key, &value)?;
    }
    if options.values.contains_key("sslcert") != options.values.contains_key("sslkey") {
        return Err("URL options `sslcert` and `sslkey` must be given together".into());
    }
    if let Some(mode) = options.resolve_tls_mode()? {
        options.values.insert("sslmode".into(), mode.as_str(backend).into());
    }
    // sqlx reads MySQL's credentials only from the authority. The setters encode every reserved character except `%`.
    if backend == DbBackend::MySql {
        let missing_host = |()| "URL options `user` and `password` need a host".to_owned();
        if let Some(user) = options.values.remove("user") {
            url.set_username(&user.replace('%', "%25")).map_err(missing_host)?;
        }
        if let Some(password) = options.values.remove("password") {
            url.set_password(Some(&password.replace('%', "%25"))).map_err(missing_host)?;
        }
    }
    url.set_query(None);
    if !options.values.is_empty() {
        url.query_pairs_mut().extend_pairs(&options.values);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn normalize(text: &str) -> Result<Url, String> {
        let mut url = Url::parse(text).unwrap();
        let backend = if url.scheme() == "mysql" { DbBackend::MySql } else { DbBackend::Postgres };
        normalize_options(&mut url, backend).map(|()| url)
    }

    #[test]
    fn translates_options() {
        for (scheme, query, expected) in [
            ("mysql", "sslMode=VERIFY_IDENTITY", "sslmode=verify_identity"),
            ("mysql", "useSSL=true", "sslmode=required"),
            ("mysql", "useSSL=true&verifyServerCertificate=true", "sslmode=verify_ca"),
            ("mysql", "useSSL=false&characterEncoding=utf8&serverTimezone=UTC", "sslmode=disabled"),
            ("mysql", "ssl-ca=ca.pem", "ssl-ca=ca.pem&sslmode=verify_ca"),
            ("postgres", "ssl=true", "sslmode=verify-full"),
            ("postgres", "sslmode=require", "sslmode=require"),
            ("postgres", "ssl=true&sslmode=require", "sslmode=require"),
            ("postgres", "sslmode=require&sslrootcert=ca.pem", "ssl-ca=ca.pem&sslmode=verify-ca"),
            ("postgres", "currentSchema=app&ApplicationName=a", "application_name=a&options%5Bsearch_path%5D=app"),
        ] {
            assert_eq!(normalize(&format!("{scheme}://db/app?{query}")).unwrap().query(), Some(expected), "{query}");
        }
        assert_eq!(normalize("mysql://db/app?user=u&password=a%25%40b").unwrap().as_str(), "mysql://u:a%25%40b@db/app");
    }

    #[test]
    fn rejects_options_by_name_without_their_values() {
        for (url, expected) in [
            ("mysql://db/app?trustCertificateKeyStorePassword=hunter2", "`trustCertificateKeyStorePassword`"),
            ("mysql://db/app?sslMode=hunter2", "`sslMode`"),
            ("mysql://db/app?useSSL=false&sslMode=REQUIRED", "`sslMode` and `useSSL`"),
            ("postgres://db/app?sslmode=prefer&sslrootcert=hunter2", "`sslrootcert` and `sslmode`"),
            ("postgres://db/app?channel_binding=require", "`channel_binding`"),
            ("postgres://db/app?sslcert=hunter2", "`sslkey`"),
            ("postgres://user:1/a?hunter2@db/app", "percent-encode"),
        ] {
            let error = normalize(url).unwrap_err();
            assert!(error.contains(expected) && !error.contains("hunter2"), "{url}: {error}");
        }
    }

    /// Exhaustive over all sequences of three options.
    #[test]
    fn no_combination_of_options_weakens_tls() {
        let options = [
            ("sslMode=DISABLED", Disabled),
            ("useSSL=false", Disabled),
            ("requireSSL=false", Disabled),
            ("trustServerCertificate=true", Disabled),
            ("sslmode=prefer", Preferred),
            ("useSSL=true", Required),
            ("ssl=true", Required),
            ("sslmode=require", Required),
            ("ssl-ca=ca.pem", VerifyCa),
            ("verifyServerCertificate=true", VerifyCa),
            ("sslMode=VERIFY_IDENTITY", VerifyFull),
        ];
        for index in 0..options.len().pow(3) {
            let selected = [0, 1, 2].map(|digit| options[index / options.len().pow(digit) % options.len()]);
            let query = selected.map(|(option, _)| option).join("&");
            let Ok(url) = normalize(&format!("mysql://db/app?{query}")) else { continue };
            let (_, mode) = url.query_pairs().find(|(key, _)| key == "sslmode").unwrap();
            let actual = *parse_tls_mode("sslmode", &mode).unwrap().start();
            assert!(selected.iter().all(|(_, minimum)| actual >= *minimum), "{query}: {actual:?}");
            assert_eq!(normalize(url.as_str()).unwrap(), url);
        }
    }
}
