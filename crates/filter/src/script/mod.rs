//! Runs the JavaScript `function match(message)` in a child process, because the engine does not enforce a timeout
//! inside its built-in functions.
//!
//! Parent and child exchange length-prefixed frames. The first request holds the script, and its response is empty or
//! an error. Each later request holds messages, and its response has a result for each of a prefix of them.

mod host;

use std::{io, process::Stdio, sync::Arc, time::Duration};

use bytes::{Buf, BufMut};
pub use host::run_host;
use mqwarden_core::message::Message;
use mqwarden_process::Child;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// The hidden subcommand that calls `run_host`.
pub const HOST_COMMAND: &str = "script-host";
const MAX_FRAME_BYTES: usize = 1 << 20;
/// Detects a child that is stopped or hung, and so cannot enforce its own CPU limit.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(30);
const STATUS_NO_MATCH: u8 = 0;
const STATUS_MATCH: u8 = 1;
/// The script threw. An error message follows.
const STATUS_FAILED: u8 = 2;
/// The child is exiting. An error message follows.
const STATUS_FATAL: u8 = 3;

/// Whether a message matches the script.
pub type MatchResult = Result<bool, ScriptError>;

/// The failure of a script on one message.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ScriptError {
    /// The script threw. The text may quote the message's payload.
    #[error("the script failed: {0}")]
    Exception(String),
    /// The child process exceeded a resource limit, or could not load the script.
    #[error("{0}")]
    Fatal(String),
}

pub struct Script {
    source: Arc<str>,
    host: Option<Child>,
}

fn write_field(output: &mut Vec<u8>, field: Option<&[u8]>) {
    output.put_i32_le(field.map_or(-1, |field| field.len() as i32));
    output.put_slice(field.unwrap_or_default());
}

fn read_field<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = usize::try_from(input.try_get_i32_le().ok()?).ok()?;
    input.split_off(..length)
}

impl Script {
    /// Spawns the child process and loads `source`. Fails if `source` is too large or does not load.
    pub async fn start(source: Arc<str>) -> io::Result<Self> {
        if source.len() > crate::MAX_SOURCE_BYTES {
            return Err(io::Error::other(format!("the script has {} bytes, over the limit of 64 KiB", source.len())));
        }
        let host = Some(spawn_host(&source).await?);
        Ok(Self { source, host })
    }

    /// Returns a result for each of `messages`. The call itself fails only if the child process cannot be restarted.
    pub async fn evaluate_messages(&mut self, messages: &[&Message]) -> io::Result<Vec<MatchResult>> {
        let mut results = Vec::with_capacity(messages.len());
        let mut isolation_end_index = 0;
        while results.len() < messages.len() {
            let mut frame = Vec::new();
            let mut message_count = 0;
            let start_index = results.len();
            let max_message_count = if start_index < isolation_end_index { 1 } else { messages.len() };
            for message in messages[start_index..].iter().take(max_message_count) {
                encode_message(message, &mut frame);
                message_count += 1;
                if frame.len() >= MAX_FRAME_BYTES {
                    break;
                }
            }
            // `take` ensures that a cancelled call drops the child, whose response may be partly read.
            let mut host = match self.host.take() {
                Some(host) => host,
                None => spawn_host(&self.source).await?,
            };
            match send_request(&mut host, &frame).await {
                Ok(response) => self.host = decode_response(&response, &mut results).then_some(host),
                Err(_) if start_index < isolation_end_index => {
                    results.push(Err(ScriptError::Fatal("the script's process ended, probably out of memory".into())))
                }
                // The message that caused the crash is unknown, so those of this frame are sent again one at a time.
                Err(_) => isolation_end_index = start_index + message_count,
            }
        }
        Ok(results)
    }
}

fn encode_message(message: &Message, output: &mut Vec<u8>) {
    let key = message.key.as_ref().map(|key| &*key.0);
    let tag = message.tag.as_ref().map(String::as_bytes);
    [Some(message.topic.as_bytes()), key, tag, Some(&*message.payload)]
        .into_iter()
        .for_each(|field| write_field(output, field));
    let content_type = message.content_type.iter().map(|value| (mqwarden_core::message::TYPE_HEADER, value.as_bytes()));
    for (name, value) in message.headers.iter().map(|header| (&*header.name, &*header.value.0)).chain(content_type) {
        write_field(output, Some(name.as_bytes()));
        write_field(output, Some(value));
    }
    write_field(output, None);
}

/// Appends the results in `response` to `results`. Returns whether the child is still running.
fn decode_response(mut response: &[u8], results: &mut Vec<MatchResult>) -> bool {
    while let Ok(status_code) = response.try_get_u8() {
        let mut read_error = || String::from_utf8_lossy(read_field(&mut response).unwrap_or_default()).into_owned();
        results.push(match status_code {
            STATUS_NO_MATCH | STATUS_MATCH => Ok(status_code == STATUS_MATCH),
            STATUS_FAILED => Err(ScriptError::Exception(read_error())),
            _ => Err(ScriptError::Fatal(read_error())),
        });
        if status_code == STATUS_FATAL {
            return false;
        }
    }
    true
}

async fn spawn_host(source: &str) -> io::Result<Child> {
    // `/proc/self/exe` remains valid after an upgrade has replaced the executable.
    let mut command = mqwarden_process::build_command(&["/proc/self/exe", HOST_COMMAND], &Default::default());
    command.arg0("mqwarden").env_clear().stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut host = Child::spawn(command)?;
    let mut load_results = Vec::new();
    decode_response(&send_request(&mut host, source.as_bytes()).await?, &mut load_results);
    load_results.pop().and_then(Result::err).map_or(Ok(host), |error| Err(io::Error::other(error)))
}

async fn send_request(host: &mut Child, frame: &[u8]) -> io::Result<Vec<u8>> {
    let (Some(input), Some(output)) = (&mut host.process.stdin, &mut host.process.stdout) else {
        unreachable!("spawn_host pipes stdin and stdout")
    };
    let round_trip = async {
        input.write_all_buf(&mut Buf::chain(&(frame.len() as u32).to_le_bytes()[..], frame)).await?;
        let mut response = vec![0; output.read_u32_le().await? as usize];
        output.read_exact(&mut response).await.map(|_| response)
    };
    tokio::time::timeout(RESPONSE_TIMEOUT, round_trip).await?
}
