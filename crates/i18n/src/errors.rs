//! Localized descriptions of the errors of brokers, databases and endpoints, which arrive as English text.

use crate::{Language, Translator, sanitize_text};

/// Message ids, each with the lowercase fragments that identify its error class. The first match is used.
/// Errors are stored as text, so the fragments include those of earlier releases.
const ERROR_PATTERNS: &[(&str, &[&str])] = &[
    ("error-refused", &["connection refused"]),
    ("error-dns", &["failed to lookup address", "name or service not known", "dns error"]),
    ("error-unreachable", &["no route to host", "network is unreachable"]),
    ("error-certificate", &["certificate is not trusted", "certificate verify failed"]),
    ("error-tls", &["tls failed"]),
    ("error-login", &["refused user", "authentication failed", "401 unauthorized", "access_refused"]),
    (
        "error-permission",
        &["access was refused", "account needs", "authorizationfailed", "permission", "access denied", "403 forbidden"],
    ),
    ("error-no-leader", &["no leader"]),
    ("error-coordinator", &["coordinator is"]),
    ("error-timeout", &["no answer within", "no connection within", "did not answer within", "timed out"]),
    ("error-closed", &["closed the connection", "connection was lost", "connection reset", "broken pipe"]),
    (
        "error-protocol",
        &["not rocketmq's protocol", "this is a kafka port", "invalid rocketmq response", "check the port"],
    ),
    ("error-disk-full", &["no space left", "disk is full", "disk full"]),
    ("error-queue-full", &["is full"]),
    ("error-too-large", &["too large", "toolarge"]),
    ("error-not-found", &["does not exist", "no longer exists", "has been deleted", "unknowntopic", "404 not found"]),
    ("error-server", &["it answered 5", "http 5"]),
    ("error-not-read", &["have not been read yet"]),
    (
        "error-broker",
        &["the broker answered", "the server answered code", "the broker returned error", "the server returned code"],
    ),
];

impl Translator {
    /// Returns the localized name of the class of `error`, or `None` if no pattern matches.
    pub(crate) fn classify_error(&self, error: &str) -> Option<String> {
        let error = error.to_ascii_lowercase();
        let (message_id, _) =
            ERROR_PATTERNS.iter().find(|(_, fragments)| fragments.iter().any(|fragment| error.contains(fragment)))?;
        Some(self.get_message(message_id))
    }

    /// Returns `error` sanitized. In a language other than English, a description precedes the original text.
    pub fn describe_error(&self, error: &str) -> String {
        match self.classify_error(error) {
            Some(description) if self.language != Language::English => {
                self.append_measurement(&description, &sanitize_text(error))
            }
            _ => sanitize_text(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chinese_text_describes_an_error_and_keeps_the_original() {
        let cases = [
            ("127.0.0.1:9092: cannot connect: Connection refused (os error 111)", "连接被拒绝"),
            ("127.0.0.1:9876: no answer within 10s", "请求超时"),
            ("it refused user \"ops\" (bad login); check `username`, the password and `sasl`", "认证失败"),
            ("this account needs Describe on the group", "权限不足"),
            ("3 partitions have no leader", "分区没有 Leader"),
        ];
        for (error, description) in cases {
            assert_eq!(Language::Chinese.get_translator().describe_error(error), format!("{description}（{error}）"));
            assert_eq!(Language::English.get_translator().describe_error(error), error);
        }
        assert_eq!(Language::Chinese.get_translator().describe_error("unlisted\nerror"), "unlisted error");
    }

    #[test]
    fn every_pattern_has_a_translation_and_is_not_shadowed() {
        let translator = Language::Chinese.get_translator();
        for (message_id, fragments) in ERROR_PATTERNS {
            for fragment in *fragments {
                assert_eq!(translator.classify_error(fragment), Some(translator.get_message(message_id)), "{fragment}");
            }
        }
    }
}
