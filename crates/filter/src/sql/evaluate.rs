//! Evaluates a condition with RocketMQ's three-valued logic, from left to right. Every message field is a string, which
//! is converted to the type of the other operand.

use std::{borrow::Cow, cmp::Ordering};

use mqwarden_core::fields::MessageFields;

use super::{Condition, Number, Operand, TextOperator, body};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ternary {
    True,
    False,
    Null,
    /// A non-numeric string was compared with a number. Evaluation stops, and the message does not match.
    Error,
}

impl From<bool> for Ternary {
    fn from(boolean: bool) -> Self {
        if boolean { Self::True } else { Self::False }
    }
}

impl Number {
    /// Parses a decimal number. `text` may have surrounding whitespace and full-width digits.
    pub fn parse(text: &[u8]) -> Option<Self> {
        // Fast path for short unsigned integers, the most common case.
        if matches!(text.len(), 1..=18) && text.iter().all(u8::is_ascii_digit) {
            return Some(Self::Integer(text.iter().fold(0i64, |sum, digit| sum * 10 + i64::from(digit - b'0')).into()));
        }
        let text = std::str::from_utf8(text).ok()?.trim_ascii();
        if !text.is_ascii() {
            let ascii_bytes = text.chars().map(|c| {
                if let '０'..='９' = c {
                    Some((c as u32 - '０' as u32) as u8 + b'0')
                } else {
                    c.is_ascii().then_some(c as u8)
                }
            });
            return Self::parse(&ascii_bytes.collect::<Option<Vec<_>>>()?);
        }
        text.parse()
            .map(Self::Integer)
            .ok()
            .or_else(|| text.parse().ok().filter(|float: &f64| float.is_finite()).map(Self::Float))
    }

    pub fn compare(self, other: Self) -> Ordering {
        let to_float = |number| match number {
            Self::Integer(integer) => integer as f64,
            Self::Float(float) => float,
        };
        match (self, other) {
            (Self::Integer(left), Self::Integer(right)) => left.cmp(&right),
            _ => to_float(self).partial_cmp(&to_float(other)).expect("Number::parse rejects NaN"),
        }
    }
}

impl Operand {
    /// Returns `None` for a missing field and for a literal that is not a string.
    #[inline]
    fn get_text<'a>(&'a self, message: &'a dyn MessageFields) -> Option<Cow<'a, [u8]>> {
        match self {
            Self::Property(name, fallback) => {
                message.get_property(name).map(Cow::from).or_else(|| fallback.as_ref()?.get_text(message))
            }
            Self::Text(text) => Some(text.into()),
            Self::Tag => message.tag().map(Cow::from),
            Self::Key => message.key().map(Cow::from),
            Self::Body(path) => body::find_field(message.body(), path),
            Self::Null | Self::Boolean(_) | Self::Number(_) => None,
        }
    }

    #[inline]
    fn get_value<'a>(&'a self, message: &'a dyn MessageFields) -> Option<Value<'a>> {
        match self {
            Self::Boolean(boolean) => Some(Value::Boolean(*boolean)),
            Self::Number(number) => Some(Value::Number(*number)),
            _ => self.get_text(message).map(Value::Text),
        }
    }
}

enum Value<'a> {
    Boolean(bool),
    Number(Number),
    Text(Cow<'a, [u8]>),
}

impl Value<'_> {
    fn to_number(&self) -> Option<Number> {
        match self {
            Self::Number(number) => Some(*number),
            Self::Text(text) => Number::parse(text),
            Self::Boolean(_) => None,
        }
    }

    fn compare_numbers(&self, other: &Self, orderings: [Ordering; 2]) -> Ternary {
        self.to_number()
            .zip(other.to_number())
            .map_or(Ternary::Error, |(left, right)| orderings.contains(&left.compare(right)).into())
    }

    fn equals(&self, other: &Self) -> Ternary {
        match (self, other) {
            (Self::Text(left), Self::Text(right)) => (left == right).into(),
            (Self::Boolean(left), Self::Boolean(right)) => (left == right).into(),
            (Self::Text(text), Self::Boolean(boolean)) | (Self::Boolean(boolean), Self::Text(text)) => {
                (text.eq_ignore_ascii_case(b"true") == *boolean).into()
            }
            (Self::Boolean(_), _) | (_, Self::Boolean(_)) => Ternary::False,
            _ => self.compare_numbers(other, [Ordering::Equal; 2]),
        }
    }
}

/// Evaluates `AND` if `short_circuit_value` is false, and `OR` if it is true.
fn evaluate_junction(operands: &[Condition], short_circuit_value: bool, message: &dyn MessageFields) -> Ternary {
    let mut result = Ternary::from(!short_circuit_value);
    for operand in operands {
        match operand.evaluate(message) {
            Ternary::Null => result = Ternary::Null,
            value if value == Ternary::from(!short_circuit_value) => {}
            value => return value,
        }
    }
    result
}

impl Condition {
    pub fn evaluate(&self, message: &dyn MessageFields) -> Ternary {
        match self {
            Self::Constant(boolean) => boolean.map_or(Ternary::Null, Ternary::from),
            Self::Not(inner) => match inner.evaluate(message) {
                Ternary::True => Ternary::False,
                Ternary::False => Ternary::True,
                other => other,
            },
            Self::All(operands) => evaluate_junction(operands, false, message),
            Self::Any(operands) => evaluate_junction(operands, true, message),
            Self::Equal(left, right) => match (left.get_value(message), right.get_value(message)) {
                (Some(left), Some(right)) => left.equals(&right),
                (None, None) => Ternary::True,
                (None, Some(_)) => Ternary::Null,
                (Some(_), None) => Ternary::False,
            },
            Self::Ordered(left, orderings, right) => left
                .get_value(message)
                .zip(right.get_value(message))
                .map_or(Ternary::Null, |(left, right)| left.compare_numbers(&right, *orderings)),
            Self::IsNull(operand) => operand.get_value(message).is_none().into(),
            Self::In(operand, list) => operand
                .get_text(message)
                .map_or(Ternary::Null, |text| list.binary_search_by(|item| item[..].cmp(&text)).is_ok().into()),
            Self::Like(operand, pattern) => {
                operand.get_text(message).map_or(Ternary::Null, |text| pattern.is_match(&text).into())
            }
            Self::Text { operand, operator, pattern, is_negated } => {
                let found = operand.get_text(message).filter(|_| !pattern.is_empty()).map(|text| match operator {
                    TextOperator::Contains => memchr::memmem::find(&text, pattern).is_some(),
                    TextOperator::StartsWith => text.starts_with(pattern),
                    TextOperator::EndsWith => text.ends_with(pattern),
                });
                (found == Some(!is_negated)).into()
            }
        }
    }
}
