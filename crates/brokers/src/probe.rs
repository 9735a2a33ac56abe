//! The parts of message probing that Kafka and RocketMQ share.

/// The number of message bytes that probes may still read in this scan. The last probe may exceed it.
#[derive(Debug)]
pub struct ByteBudget(pub usize);

impl ByteBudget {
    pub fn is_exhausted(&self) -> bool {
        self.0 == 0
    }

    /// Subtracts `bytes`, saturating at zero. Returns `false` if the budget was already exhausted.
    pub(crate) fn try_consume(&mut self, bytes: usize) -> bool {
        let is_granted = !self.is_exhausted();
        self.0 = self.0.saturating_sub(bytes);
        is_granted
    }
}

/// Formats `key` for display: as text if it is printable UTF-8 and otherwise in hex, truncated to `MAX_KEY_BYTES`.
pub fn format_key(key: &[u8]) -> String {
    const MAX_KEY_BYTES: usize = 128;
    let (text, is_complete) = match std::str::from_utf8(key) {
        Ok(text) if !text.contains(char::is_control) => {
            (text[..text.floor_char_boundary(MAX_KEY_BYTES)].to_owned(), text.len() <= MAX_KEY_BYTES)
        }
        _ => (format!("0x{}", hex::encode(&key[..key.len().min(MAX_KEY_BYTES / 2)])), key.len() <= MAX_KEY_BYTES / 2),
    };
    if is_complete { text } else { text + "…" }
}
