//! Language-independent formatting of numbers and untrusted text.

/// Formats an integer with thousands separators.
pub fn format_number(value: impl ToString) -> String {
    let mut text = value.to_string();
    let first_digit = usize::from(text.starts_with('-'));
    for index in (first_digit + 1..text.len().saturating_sub(2)).rev().step_by(3) {
        text.insert(index, ',');
    }
    text
}

/// Formats a per-second rate with no decimal place from 100, one from 1, and two below 1.
pub fn format_rate(value: f64) -> String {
    match value {
        100.0.. | 0.0 => format_number(value.round()),
        1.0.. => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}

fn is_display_control(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes the C1 control and bidirectional-override characters in `json`, which serde_json writes unescaped and a
/// terminal may interpret. The result parses to the same value.
pub fn escape_json_controls(json: String) -> String {
    let needs_escape = |character: char| !character.is_ascii() && is_display_control(character);
    if json.is_ascii() || !json.contains(needs_escape) {
        return json;
    }
    let mut escaped = String::with_capacity(json.len());
    for character in json.chars() {
        if needs_escape(character) {
            escaped.push_str(&format!("\\u{:04x}", u32::from(character)));
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Replaces control and bidirectional-override characters in untrusted `text` with spaces, and truncates it to
/// 1,000 bytes.
pub fn sanitize_text(text: &str) -> String {
    const MAX_TEXT_BYTES: usize = 1000;
    let sanitized = text[..text.floor_char_boundary(MAX_TEXT_BYTES)].replace(is_display_control, " ");
    if text.len() > MAX_TEXT_BYTES { sanitized + "…" } else { sanitized }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_controls_are_escaped_and_other_characters_are_unchanged() {
        assert_eq!(escape_json_controls("[\n\"订\u{9b}2J\u{202e}\"]".to_owned()), "[\n\"订\\u009b2J\\u202e\"]");
    }
}
