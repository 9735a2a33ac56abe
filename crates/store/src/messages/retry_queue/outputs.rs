//! The output of a route's latest failed commands. It may quote a payload, so it is stored apart from the errors that
//! viewers, notifications and logs show.

use std::collections::{HashSet, VecDeque};

use serde::{Deserialize, Serialize};

use super::{RetryQueue, compute_digest};
use crate::{Result, repositories::values, store::with_timeout};

const MAX_OUTPUT_COUNT: usize = 1000;
/// The start of an error that has the output appended, as stores of format 1 hold it.
const INLINE_OUTPUT_PREFIX: &str = "the command ended with ";

/// The digest of each message's id and its command's output, newest first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CommandOutputs(VecDeque<(i64, String)>);

impl CommandOutputs {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn record_output(&mut self, message_id: &str, output: String) {
        self.0.push_front((compute_digest(message_id.as_bytes()), output));
        self.0.truncate(MAX_OUTPUT_COUNT);
    }

    /// Appends `older`, and retains only the newest output of each message.
    pub fn append_older(&mut self, older: Self) {
        let mut id_digests = HashSet::new();
        self.0.extend(older.0);
        self.0.retain(|(id_digest, _)| id_digests.insert(*id_digest));
        self.0.truncate(MAX_OUTPUT_COUNT);
    }

    pub fn find_output(&self, message_id: &str) -> Option<&str> {
        let expected_digest = compute_digest(message_id.as_bytes());
        let entry = self.0.iter().find(|(id_digest, _)| *id_digest == expected_digest);
        entry.map(|(_, output)| output.as_str()).filter(|output| !output.is_empty())
    }
}

/// Removes the command's output from a stored `error` such as `the command ended with exit status: 3: OUTPUT`, and
/// returns it.
pub(super) fn take_inline_output(error: &mut String) -> Option<String> {
    let prefix_index = error.find(INLINE_OUTPUT_PREFIX)?;
    let (separator_index, separator) = error[prefix_index..].match_indices(": ").nth(1)?;
    let end_index = prefix_index + separator_index;
    let output = error[end_index + separator.len()..].to_owned();
    error.truncate(end_index);
    Some(output)
}

impl RetryQueue {
    fn format_outputs_key(&self) -> String {
        format!("outputs:{}", self.pipeline_key)
    }

    pub async fn get_command_outputs(&self) -> Result<CommandOutputs> {
        Ok(self.store.get_value(&self.format_outputs_key()).await?.unwrap_or_default())
    }

    pub async fn save_command_outputs(&self, mut outputs: CommandOutputs) -> Result<()> {
        with_timeout(async {
            let transaction = self.store.begin_unfenced_transaction(&self.pipeline_key).await?;
            let key = self.format_outputs_key();
            outputs.append_older(values::load_value_if_readable(&transaction, &key).await?.unwrap_or_default());
            values::save_value(&transaction, &key, &outputs).await?;
            Ok(transaction.commit().await?)
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inline_output_is_separated_from_the_exit_status() {
        let cases = [
            ("the command ended with exit status: 3", Some("card: 4111")),
            ("the command ended with signal: 9 (SIGKILL)", Some("card 4111")),
            ("the command ended with exit status: 3", None),
            ("it answered 500: Internal: Error", None),
        ];
        for (expected_error, expected_output) in cases {
            let mut error =
                expected_output.map_or(expected_error.into(), |output| format!("{expected_error}: {output}"));
            assert_eq!(take_inline_output(&mut error).as_deref(), expected_output);
            assert_eq!(error, expected_error);
        }
    }
}
