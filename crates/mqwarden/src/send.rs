//! `mqwarden send`

use std::{
    collections::BTreeMap,
    fs::File,
    io::{Read, Seek},
    iter::Peekable,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use base64::{Engine, engine::general_purpose::STANDARD};
use indicatif::{ProgressBar, ProgressStyle};
use jiff::Timestamp;
use mqwarden_api::outboxes::{BatchResponse, MAX_BATCH_MESSAGES, MessageInput};
use mqwarden_config::MAX_MESSAGE_BYTES;
use mqwarden_i18n::format_number;
use mqwarden_relay::outbox::convert_input;
use serde_json::value::{RawValue, to_raw_value};

use crate::{
    backend::{Backend, BackendArgs},
    exit::UsageError,
    message_file::{InputLine, read_lines},
};

const MAX_BATCH_BYTES: usize = 1 << 20;
/// How long a batch is retried while the server is unavailable or the outbox is full.
const RETRY_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    outbox: String,
    /// The payload. Without it or --file, standard input is the payload
    #[arg(conflicts_with = "file")]
    payload: Option<std::ffi::OsString>,
    /// A message on each line, as {"topic":…,"key":…,"tag":…,"properties":{…},"body":"…"}; - is standard input.
    /// The flags below override each line's fields
    #[arg(long, short, value_name = "FILE")]
    file: Option<PathBuf>,
    /// On RabbitMQ, the exchange
    #[arg(long)]
    topic: Option<String>,
    #[arg(long)]
    key: Option<String>,
    /// On RabbitMQ, the routing key
    #[arg(long)]
    tag: Option<String>,
    #[arg(long, value_name = "TYPE")]
    content_type: Option<String>,
    /// A message header; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_header)]
    header: Vec<(String, String)>,
    /// Delay delivery by this duration
    #[arg(long, value_name = "DURATION")]
    delay: Option<String>,
    /// Makes it safe to run the same command again within 24 hours
    #[arg(long, value_name = "KEY")]
    idempotency_key: Option<String>,
    #[command(flatten)]
    backend_args: BackendArgs,
}

fn parse_header(text: &str) -> Result<(String, String), String> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("write NAME=VALUE".into())
}

pub async fn run(args: Args) -> Result<()> {
    let backend = args.backend_args.connect(&args.outbox).await?;
    let key = args.idempotency_key.clone().unwrap_or_else(|| uuid::Uuid::new_v4().to_string());
    let Some(path) = &args.file else {
        let mut payload = args.payload.clone().map(std::ffi::OsString::into_encoded_bytes).unwrap_or_default();
        if args.payload.is_none() {
            std::io::stdin().take(MAX_MESSAGE_BYTES as u64 + 1).read_to_end(&mut payload)?;
        }
        let line =
            args.apply_flags(MessageInput { body_base64: Some(STANDARD.encode(payload)), ..MessageInput::default() });
        println!("{}", args.send_batch(&backend, vec![line], &key).await?.ids.concat());
        return Ok(());
    };
    let open = || File::open(if path.as_os_str() == "-" { "/dev/stdin".as_ref() } else { path.as_path() });
    let mut file = open().map_err(|error| UsageError(format!("cannot read {}: {error}", path.display())))?;
    let progress = if file.metadata()?.is_file() {
        args.validate_file(&backend, &file).context("nothing was sent")?;
        file.rewind()?;
        let style = ProgressStyle::with_template("{wide_bar} {percent}% {msg} sent, {eta} left")?;
        ProgressBar::new(file.metadata()?.len()).with_style(style)
    } else {
        ProgressBar::new_spinner()
    };
    let mut lines = read_lines(progress.wrap_read(file)).peekable();
    let mut sent_count = 0;
    while lines.peek().is_some() {
        let stop_message = format!("stopped after {} message(s)", format_number(sent_count));
        let batch = take_batch(&mut lines).context(stop_message.clone())?;
        let first_line_number = batch[0].line_number;
        let inputs = batch.into_iter().map(|line| args.apply_flags(line.input)).collect();
        let result = args.send_batch(&backend, inputs, &format!("{key}:{first_line_number}")).await;
        let response = result.with_context(|| {
format!(
"{stop_message}, at the batch from line {first_line_number}; to resume, run the command again with --idempotency-key {key}"
)
})?;
        sent_count += response.ids.len();
        progress.set_message(format_number(sent_count));
    }
    progress.finish_and_clear();
    println!("{} message(s) sent", format_number(sent_count));
    Ok(())
}

/// Takes the next line, and the valid lines after it that fit in the same batch.
fn take_batch(lines: &mut Peekable<impl Iterator<Item = Result<InputLine>>>) -> Result<Vec<InputLine>> {
    let mut batch = Vec::new();
    let mut batch_bytes = 0;
    while batch.len() < MAX_BATCH_MESSAGES {
        let fits = |line: &InputLine| batch_bytes + line.text.len() < MAX_BATCH_BYTES;
        let Some(line) = lines.next_if(|line| batch.is_empty() || line.as_ref().is_ok_and(fits)) else { break };
        let line = line?;
        batch_bytes += line.text.len();
        batch.push(line);
    }
    Ok(batch)
}

impl Args {
    /// Returns `line` with each field that a flag gives replaced.
    fn apply_flags(&self, line: MessageInput) -> MessageInput {
        MessageInput {
            topic: self.topic.clone().or(line.topic),
            key: self.key.clone().or(line.key),
            tag: self.tag.clone().or(line.tag),
            content_type: self.content_type.clone().or(line.content_type),
            deliver_at: line.deliver_at.filter(|_| self.delay.is_none()),
            delay: self.delay.clone().or(line.delay),
            properties: self.merge_headers(line.properties),
            ..line
        }
    }

    /// Adds each `--header` to `properties`. A value that is not a JSON object is left for validation to reject.
    fn merge_headers(&self, properties: Option<Box<RawValue>>) -> Option<Box<RawValue>> {
        if self.header.is_empty() {
            return properties;
        }
        let json = properties.as_deref().map_or("{}", RawValue::get);
        let Ok(mut headers) = serde_json::from_str::<BTreeMap<String, serde_json::Value>>(json) else {
            return properties;
        };
        headers.extend(self.header.iter().map(|(name, value)| (name.clone(), value.as_str().into())));
        to_raw_value(&headers).ok()
    }

    /// Validates every line of `file`, so that nothing is sent from a file with an error.
    fn validate_file(&self, backend: &Backend, file: &File) -> Result<()> {
        for line in read_lines(file) {
            let InputLine { line_number, input, .. } = line?;
            let mut message = convert_input(self.apply_flags(input), None, Timestamp::now())
                .map_err(|reason| UsageError(format!("line {line_number}: {reason}")))?;
            if let Backend::Database(pipeline, _) = backend {
                pipeline.as_outbox()?.validate_message(&mut message).with_context(|| format!("line {line_number}"))?;
            }
        }
        Ok(())
    }

    /// Sends `lines`. The idempotency key `key` makes retries safe.
    async fn send_batch(&self, backend: &Backend, inputs: Vec<MessageInput>, key: &str) -> Result<BatchResponse> {
        let client = match backend {
            Backend::Database(pipeline, _) => {
                let reservation = pipeline.as_outbox()?.reserve_memory(0, inputs.len()).await?;
                return Ok(pipeline.ingest_inputs(inputs, reservation, Some(key.as_bytes())).await?);
            }
            Backend::Server(client) => client,
        };
        let started_at = Instant::now();
        loop {
            let result = client.send_batch(&self.outbox, &inputs, key).await;
            let status = result.as_ref().err().and_then(|error| error.status());
            let is_retryable = status.is_some_and(|status| matches!(status.as_u16(), 429 | 503));
            if !is_retryable || self.file.is_none() || started_at.elapsed() > RETRY_TIMEOUT {
                return Ok(result?);
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}
