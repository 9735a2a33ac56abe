//! Splits an expression into words, numbers, strings and symbols.

use super::{Number, OffsetError};

#[derive(Clone, Debug)]
pub enum Token<'a> {
    Word(&'a str),
    /// A name in backticks.
    Name(String),
    Text(String),
    Number(Number),
    Symbol(&'static str),
    End,
}

const SYMBOLS: [&str; 15] = ["<>", "!=", "<=", ">=", "=", "<", ">", "(", ")", "[", "]", ",", ".", "+", "-"];

fn is_word_character(c: char) -> bool {
    c.is_alphanumeric() || c == '_' || c == '$'
}

/// Returns each token with its byte offset in `text`. The last token is `Token::End`.
pub fn tokenize(text: &str) -> Result<Vec<(usize, Token<'_>)>, OffsetError> {
    let mut tokens = Vec::new();
    let mut rest = text;
    loop {
        rest = rest.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        let position = text.len() - rest.len();
        let build_error = |message: &str| (position, message.to_owned());
        // A dot directly after a name starts a field access, not a decimal fraction.
        let in_path = matches!(tokens.last(), Some((_, Token::Word(_) | Token::Name(_) | Token::Symbol("]"))))
            && !text[..position].ends_with(char::is_whitespace);
        let (token, length) = match rest.chars().next() {
            None => {
                tokens.push((position, Token::End));
                return Ok(tokens);
            }
            _ if rest.starts_with("--") => (None, rest.find('\n').unwrap_or(rest.len())),
            _ if rest.starts_with("/*") => {
                (None, rest[2..].find("*/").ok_or_else(|| build_error("unterminated comment; add */"))? + 4)
            }
            _ if rest.starts_with("==") => return Err(build_error("== is not an operator; write one = to compare")),
            Some(quote @ ('\'' | '`')) => {
                let (inner, length) = scan_quoted(rest, quote)
                    .ok_or_else(|| build_error(&format!("unterminated quote; add a closing {quote}")))?;
                (Some(if quote == '`' { Token::Name(inner) } else { Token::Text(inner) }), length)
            }
            Some(first)
                if first.is_ascii_digit()
                    || (first == '.' && !in_path && rest[1..].starts_with(|c: char| c.is_ascii_digit())) =>
            {
                let (number, length) = scan_number(rest)
                    .ok_or_else(|| build_error("this token is not a number; write a string in 'single quotes'"))?;
                (Some(Token::Number(number)), length)
            }
            Some(first) if is_word_character(first) && !first.is_numeric() => {
                let length = rest.find(|c| !is_word_character(c)).unwrap_or(rest.len());
                (Some(Token::Word(&rest[..length])), length)
            }
            Some(other) => {
                let symbol = SYMBOLS
                    .into_iter()
                    .find(|symbol| rest.starts_with(symbol))
                    .ok_or_else(|| build_error(get_character_advice(other)))?;
                (Some(Token::Symbol(symbol)), symbol.len())
            }
        };
        tokens.extend(token.map(|token| (position, token)));
        rest = &rest[length..];
    }
}

fn get_character_advice(character: char) -> &'static str {
    match character {
        '"' => "unexpected \"; write a string in 'single quotes', and an unusual name in `backticks`",
        '&' => "unexpected &; write AND",
        '|' => "unexpected |; write OR",
        '!' => "unexpected !; write NOT (…)",
        '*' | '/' | '%' => "arithmetic is not supported",
        _ if character.is_ascii() => "unexpected character",
        _ => "unexpected non-ASCII character; write quotes, brackets, commas, digits and operators in ASCII",
    }
}

/// Returns the unescaped contents and the byte length of the literal at the start of `text`. A doubled `quote` is an
/// escaped one.
fn scan_quoted(text: &str, quote: char) -> Option<(String, usize)> {
    let mut inner = String::new();
    let mut start_index = 1;
    loop {
        let end = start_index + text[start_index..].find(quote)?;
        inner.push_str(&text[start_index..end]);
        if !text[end + 1..].starts_with(quote) {
            return Some((inner, end + 1));
        }
        inner.push(quote);
        start_index = end + 2;
    }
}

fn scan_number(text: &str) -> Option<(Number, usize)> {
    let mut previous_character = ' ';
    let length = text.find(|c: char| {
        let is_part_of_number =
            is_word_character(c) || c == '.' || (matches!(c, '+' | '-') && matches!(previous_character, 'e' | 'E'));
        previous_character = c;
        !is_part_of_number
    });
    let literal = &text[..length.unwrap_or(text.len())];
    let long_digits =
        literal.strip_suffix(['l', 'L']).filter(|digits| digits.bytes().all(|byte| byte.is_ascii_digit()));
    Some((Number::parse(long_digits.unwrap_or(literal).as_bytes())?, literal.len()))
}
