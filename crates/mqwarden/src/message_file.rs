//! Reads the JSON Lines message files of `send --file` and `filter test`.

use std::io::{BufRead, BufReader, Read};

use anyhow::Result;
use mqwarden_api::outboxes::MessageInput;
use mqwarden_config::{MAX_MESSAGE_BYTES, parse::UsageError};

/// Leaves room for the Base64 encoding of the largest message.
const MAX_LINE_BYTES: u64 = MAX_MESSAGE_BYTES as u64 * 3 / 2;

pub struct InputLine {
    pub line_number: usize,
    pub text: Vec<u8>,
    pub input: MessageInput,
}

/// Parses each non-blank line of `reader`.
pub fn read_lines(reader: impl Read) -> impl Iterator<Item = Result<InputLine>> {
    let mut reader = BufReader::with_capacity(64 << 10, reader);
    let lines = (1..).map_while(move |line_number| {
        let mut text = Vec::new();
        let parsed = match (&mut reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut text) {
            Ok(0) => return None,
            Ok(length) if length as u64 == MAX_LINE_BYTES => Err("the line is over the limit of 24 MiB".to_owned()),
            Ok(_) => MessageInput::parse_line(&text).map_err(|error| error.to_string()),
            Err(error) => Err(error.to_string()),
        };
        Some(match parsed {
            Ok(input) => Ok(input.map(|input| InputLine { line_number, text, input })),
            Err(reason) => Err(UsageError(format!("line {line_number}: {reason}")).into()),
        })
    });
    lines.filter_map(Result::transpose)
}
