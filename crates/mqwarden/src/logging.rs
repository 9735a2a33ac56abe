//! Configures logging to standard error.

use std::io::IsTerminal;

use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

#[derive(clap::Args)]
pub struct Logging {
    #[arg(long, value_enum, default_value_t, env = "MQWARDEN_LOG_FORMAT")]
    log_format: Format,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
}

impl Logging {
    pub fn start(&self) {
        self.install_subscriber(false);
    }

    /// Includes each event's target, which distinguishes mqwarden's lines from a child's output.
    pub fn start_with_target(&self) {
        self.install_subscriber(true);
    }

    /// Logs only mqwarden's events, because a library's may contain a URL with a token.
    fn install_subscriber(&self, with_target: bool) {
        let registry =
            tracing_subscriber::registry().with(Targets::new().with_target("mqwarden", tracing::Level::INFO));
        let layer = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(with_target);
        match self.log_format {
            Format::Text => registry.with(layer.with_ansi(std::io::stderr().is_terminal())).init(),
            Format::Json => registry.with(layer.json().flatten_event(true)).init(),
        }
    }
}
