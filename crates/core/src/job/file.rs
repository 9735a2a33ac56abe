//! Extracts the DingTalk robot settings and the secrets from a DataX or Addax job file. DataX accepts invalid JSON, and
//! its errors quote files that it rejects, so this parser only scans for key-value pairs and never fails.

use std::{borrow::Cow, collections::BTreeMap, sync::LazyLock};

use regex::Regex;
use serde::{Deserialize, Serialize};

const ROBOT_BLOCK_KEY: &str = "dingtalkreporter";

/// Matches a comment, a single- or double-quoted string, an unquoted token, a brace or a colon.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let unquoted_token = r#"(?:\$\{[^}\s]*\}|:[^\s"'{}\[\],]*//|[^\s"'{}\[\],:])+"#;
    Regex::new(&format!(
        r#"(?s)//[^\n]*|#[^\n]*|/\*.*?\*/|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|{unquoted_token}|[{{}}:]"#
    ))
    .expect("the constant regex must compile")
});
static PLACEHOLDER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\$\{([A-Za-z0-9_]+)\}|\$([A-Za-z0-9_]+)").expect("the constant regex must compile"));

/// A line of block-style YAML with an unquoted value, as the key, the value and an optional comment.
static PLAIN_SCALAR: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?mR)^([ \t-]*[\w.-]+:[ \t]+)([^\s"'{\[#|>&*].*?)(?:[ \t]+#.*)?[ \t]*$"#)
        .expect("the constant regex must compile")
});

/// The block `job.dingTalkReporter`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RobotConfig {
    pub access_token: Option<String>,
    pub secret: Option<String>,
    pub title: Option<String>,
}

#[derive(Clone, Default, PartialEq)]
pub struct JobFile {
    pub robot_config: Option<RobotConfig>,
    pub secrets: Vec<String>,
}

fn is_secret(key: &str) -> bool {
    let key = key.to_ascii_lowercase().replace(['_', '-', '.'], "");
    ["password", "passwd", "pwd", "secret", "token", "accesskey", "secretkey", "accessid", "apikey", "credentials"]
        .iter()
        .any(|suffix| key.ends_with(suffix))
}

fn unquote(token: &str) -> String {
    match token.strip_prefix(['"', '\'']) {
        Some(_) => serde_json::from_str(token).unwrap_or_else(|_| token[1..token.len() - 1].to_owned()),
        None => token.to_owned(),
    }
}

fn is_comment(token: &str) -> bool {
    ["//", "/*", "#"].iter().any(|start| token.starts_with(start))
}

fn iter_tokens(text: &str) -> impl Iterator<Item = &str> {
    TOKEN.find_iter(text).map(|token| token.as_str()).filter(|token| !is_comment(token))
}

/// Quotes the unquoted values of a YAML file, which run to the end of the line, so that each is one token.
fn quote_plain_scalars(text: &str) -> Cow<'_, str> {
    if iter_tokens(text.trim_start_matches('\u{feff}')).next() == Some("{") {
        return text.into();
    }
    PLAIN_SCALAR.replace_all(text, |captures: &regex::Captures| match &captures[2] {
        "null" | "~" => format!("{}null", &captures[1]),
        value => format!("{}{}", &captures[1], serde_json::Value::from(value)),
    })
}

impl JobFile {
    /// Parses the job file `text`. Each `-Dname=value` in `argv` replaces the placeholder `${name}` or `$name`.
    pub fn parse<'a>(text: &str, argv: impl Iterator<Item = &'a str>) -> Self {
        let parameters = argv.filter_map(|argument| argument.split_once("-D")?.1.split_once('='));
        let parameters = BTreeMap::from_iter(parameters.map(|(name, value)| (name, value.trim_matches(['"', '\'']))));
        let text = PLACEHOLDER.replace_all(text, |captures: &regex::Captures| {
            let name = captures.get(1).or(captures.get(2)).map_or("", |name| name.as_str());
            parameters.get(name).copied().unwrap_or(&captures[0]).to_owned()
        });
        let secrets = parameters.iter().filter(|(name, _)| is_secret(name)).map(|(_, value)| (*value).to_owned());
        let mut file = Self { robot_config: None, secrets: secrets.collect() };
        let text = quote_plain_scalars(&text);
        let tokens = Vec::from_iter(iter_tokens(&text));
        // The brace depth inside the robot block. YAML has no braces, so there the first unknown key ends the block.
        let mut depth = None;
        for (index, token) in tokens.iter().enumerate() {
            depth = match (*token, depth) {
                ("{", Some(depth)) => Some(depth + 1),
                ("}", Some(depth)) => (depth > 1).then(|| depth - 1),
                _ => depth,
            };
            let (Some(&":"), Some(value)) = (tokens.get(index + 1), tokens.get(index + 2)) else { continue };
            let key = unquote(token).to_ascii_lowercase();
            let is_value = !["{", "}", ":", "null"].contains(value) && tokens.get(index + 3) != Some(&":");
            let text = is_value.then(|| unquote(value).trim().to_owned()).filter(|text| !text.is_empty());
            if let Some(text) = text.as_ref().filter(|_| is_secret(&key)) {
                file.secrets.extend([text.clone(), value.trim_matches(['"', '\'']).to_owned()]);
            }
            match (key.as_str(), depth, &mut file.robot_config) {
                (ROBOT_BLOCK_KEY, ..) => {
                    depth = Some(0);
                    file.robot_config = Some(RobotConfig::default());
                }
                ("accesstoken", Some(0 | 1), Some(robot_config)) => robot_config.access_token = text,
                ("secret", Some(0 | 1), Some(robot_config)) => robot_config.secret = text,
                ("title", Some(0 | 1), Some(robot_config)) => robot_config.title = text,
                (_, Some(0), _) => depth = None,
                _ => {}
            }
        }
        file
    }
}
