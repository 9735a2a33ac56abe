//! The reason why a message became a dead letter, in a form by which messages can be grouped.

const MAX_DETAIL_CHARACTERS: usize = 300;
const PLACEHOLDER: char = '#';
/// A word of this many hexadecimal letters is taken to be part of an id, as in a UUID.
const MIN_HEX_WORD_LENGTH: usize = 8;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cause {
    /// The exception's class, or the broker's reason. It quotes no payload.
    pub class: String,
    /// The first line of the exception's message. It may quote the payload.
    pub detail: String,
}

impl Cause {
    pub fn new(class: &str, exception_message: &str) -> Self {
        let first_line = exception_message.trim().lines().next().unwrap_or_default();
        Self {
            class: class.trim().chars().take(MAX_DETAIL_CHARACTERS).collect(),
            detail: first_line.chars().take(MAX_DETAIL_CHARACTERS).collect(),
        }
    }

    pub fn format_text(&self) -> String {
        self.join_detail(&self.detail)
    }

    /// Returns the text with `#` in place of ids, numbers and quoted values, so that similar failures are equal.
    pub fn format_pattern(&self) -> String {
        self.join_detail(&replace_identifiers(&replace_quoted_values(&self.detail)))
    }

    /// Returns a short identifier of `pattern`, which `format_pattern` returned.
    pub fn compute_id(pattern: &str) -> String {
        format!("{:08x}", xxhash_rust::xxh3::xxh3_64(pattern.as_bytes()) as u32)
    }

    fn join_detail(&self, detail: &str) -> String {
        match (self.class.as_str(), detail) {
            ("", "") => "unknown".into(),
            (text, "") | ("", text) => text.into(),
            (class, detail) => format!("{class}: {detail}"),
        }
    }
}

/// Replaces the text between double quotes, and JSON objects, which are usually values from the payload.
fn replace_quoted_values(text: &str) -> String {
    let mut output = String::with_capacity(text.len());
    let mut remaining = text;
    while let Some(index) = remaining.find(['"', '{']) {
        output.push_str(&remaining[..index]);
        output.push(PLACEHOLDER);
        let value = &remaining[index + 1..];
        let end_index = if remaining[index..].starts_with('"') { value.find('"') } else { value.rfind('}') };
        remaining = end_index.map_or("", |end_index| &value[end_index + 1..]);
    }
    output + remaining
}

/// Replaces each word that has a digit. A word includes inner `-`, `_`, `.` and `:`, as ids, addresses and times do.
fn replace_identifiers(text: &str) -> String {
    let is_word_character = |character: char| character.is_ascii_alphanumeric() || "-_.:".contains(character);
    let mut output = String::with_capacity(text.len());
    for piece in text.split_inclusive(|character| !is_word_character(character)) {
        let word = piece.trim_end_matches(|character: char| !character.is_ascii_alphanumeric());
        let is_hex = word.len() >= MIN_HEX_WORD_LENGTH && word.bytes().all(|byte| byte.is_ascii_hexdigit());
        if is_hex || word.bytes().any(|byte| byte.is_ascii_digit()) {
            output.push(PLACEHOLDER);
            output.push_str(&piece[word.len()..]);
        } else {
            output.push_str(piece);
        }
    }
    output
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn ids_numbers_and_values_are_replaced() {
        for (exception_message, expected) in [
            ("order 1042 not found: sku A-17.", "Error: order # not found: sku #."),
            ("For input string: \"abc\"", "Error: For input string: #"),
            ("cannot parse {\"a\":{\"b\":1}} at 10.0.0.5:3306\n\tat Foo", "Error: cannot parse # at #"),
            ("订单1042不存在", "Error: 订单#不存在"),
            ("", "Error"),
        ] {
            assert_eq!(Cause::new("Error", exception_message).format_pattern(), expected);
        }
    }

    proptest! {
        #![proptest_config(crate::testing::build_proptest_config())]

        #[test]
        fn pattern_does_not_depend_on_an_id(
            prefix in "[a-z订 ]{0,20}",
            id in "-?[0-9]{1,12}|[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}|\"[^\"\r\n]{0,9}\"",
        ) {
            let format_pattern = |id: &str| Cause::new("Error", &format!("{prefix} id={id}, retry")).format_pattern();
            prop_assert_eq!(format_pattern(&id), format_pattern("7"));
        }

        #[test]
        fn pattern_of_any_text_has_no_digit(text in "\\PC{0,400}") {
            prop_assert!(!Cause::new("", &text).format_pattern().bytes().any(|byte| byte.is_ascii_digit()));
        }
    }
}
