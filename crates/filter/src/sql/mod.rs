//! RocketMQ's SQL92 selectors, extended with `LIKE`, `!=`, the message key and JSON body fields.

mod body;
mod evaluate;
mod parse;
mod prefilter;
#[cfg(test)]
mod tests;
mod tokens;

use std::{cmp::Ordering, fmt, str::FromStr};

use mqwarden_core::fields::{MessageFields, Property};
pub use prefilter::Prefilter;

#[derive(Clone, Debug)]
pub struct Expression(Condition);

/// An error in an expression, with its position.
#[derive(Clone, Debug, PartialEq)]
pub struct SyntaxError {
    /// `line` and `column` are 1-based. `column` counts characters.
    pub line: usize,
    pub column: usize,
    pub message: String,
}

impl fmt::Display for SyntaxError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.line > 1 {
            write!(f, "line {}, ", self.line)?;
        }
        write!(f, "column {}: {}", self.column, self.message)
    }
}

impl std::error::Error for SyntaxError {}

/// A byte offset in the expression, and an error message.
type OffsetError = (usize, String);

impl FromStr for Expression {
    type Err = SyntaxError;

    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        let parsed = if text.len() > crate::MAX_SOURCE_BYTES {
            Err((0, format!("the expression has {} bytes, over the limit of 64 KiB", text.len())))
        } else {
            parse::parse_expression(text)
        };
        parsed.map(Self).map_err(|(position, message)| {
            let mut lines = text[..position].split('\n');
            SyntaxError {
                line: lines.clone().count(),
                column: lines.next_back().unwrap_or_default().chars().count() + 1,
                message,
            }
        })
    }
}

impl Expression {
    pub fn matches(&self, message: &dyn MessageFields) -> bool {
        self.0.evaluate(message) == evaluate::Ternary::True
    }
}

#[derive(Clone, Debug)]
enum Condition {
    Constant(Option<bool>),
    Not(Box<Condition>),
    All(Vec<Condition>),
    Any(Vec<Condition>),
    Equal(Operand, Operand),
    /// True if the ordering of the left operand relative to the right is one of the two given.
    Ordered(Operand, [Ordering; 2], Operand),
    IsNull(Operand),
    In(Operand, Vec<Vec<u8>>),
    Like(Operand, regex::bytes::Regex),
    /// False for a missing operand, regardless of `is_negated`.
    Text {
        operand: Operand,
        operator: TextOperator,
        pattern: Vec<u8>,
        is_negated: bool,
    },
}

#[derive(Clone, Copy, Debug)]
enum TextOperator {
    Contains,
    StartsWith,
    EndsWith,
}

#[derive(Clone, Debug)]
enum Operand {
    Null,
    Boolean(bool),
    Number(Number),
    Text(Vec<u8>),
    Tag,
    Key,
    /// A property, and the operand to use if the message has no such property.
    Property(Box<Property>, Option<Box<Operand>>),
    /// An empty path selects the whole body as a string.
    Body(Vec<body::PathSegment>),
}

#[derive(Clone, Copy, Debug)]
enum Number {
    Integer(i128),
    Float(f64),
}
