//! Rejects most JSON bodies that cannot match an expression, with substring searches instead of a JSON parser.
//!
//! If a comparison on the field `body.a.b` is true, the body contains `"b"`, a colon and a value for which that
//! comparison is true, unless the name or the value is written with an escape sequence.

use memchr::{memchr2, memmem::Finder};
use mqwarden_core::fields::{MessageFields, Property};

use super::{Condition, Expression, Operand, body::PathSegment, evaluate::Ternary};

/// A necessary condition of an expression. It never rejects a message that the expression matches.
#[derive(Clone, Debug)]
pub struct Prefilter(Requirement);

#[derive(Clone, Debug)]
enum Requirement {
    All(Vec<Requirement>),
    Any(Vec<Requirement>),
    Member(Box<MemberRequirement>),
}

#[derive(Clone, Debug)]
struct MemberRequirement {
    quoted_name: Finder<'static>,
    /// The prefix of every escape sequence that could stand for a character of the name.
    escape_prefix: Finder<'static>,
    /// The comparison, with the whole body in place of the field.
    comparison: Condition,
}

/// A member's value, which is presented to a comparison as the whole body.
struct MemberValue<'a>(&'a [u8]);

impl MessageFields for MemberValue<'_> {
    fn get_property(&self, _: &Property) -> Option<&[u8]> {
        None
    }

    fn tag(&self) -> Option<&[u8]> {
        None
    }

    fn key(&self) -> Option<&[u8]> {
        None
    }

    fn body(&self) -> &[u8] {
        self.0
    }
}

impl Prefilter {
    /// Returns `None` if `expression` can be true without a comparison of a body field with a literal.
    pub fn new(expression: &Expression) -> Option<Self> {
        Requirement::from_condition(&expression.0).map(Self)
    }

    pub fn may_match(&self, body: &[u8]) -> bool {
        self.0.may_match(body)
    }
}

impl Requirement {
    fn from_condition(condition: &Condition) -> Option<Self> {
        match condition {
            Condition::All(operands) => {
                let requirements = Vec::from_iter(operands.iter().filter_map(Self::from_condition));
                (!requirements.is_empty()).then_some(Self::All(requirements))
            }
            Condition::Any(operands) => operands.iter().map(Self::from_condition).collect::<Option<_>>().map(Self::Any),
            _ => MemberRequirement::from_comparison(condition.clone()).map(|member| Self::Member(member.into())),
        }
    }

    fn may_match(&self, body: &[u8]) -> bool {
        match self {
            Self::All(requirements) => requirements.iter().all(|requirement| requirement.may_match(body)),
            Self::Any(requirements) => requirements.iter().any(|requirement| requirement.may_match(body)),
            Self::Member(member) => member.may_match(body),
        }
    }
}

fn is_literal(operand: &Operand) -> bool {
    matches!(operand, Operand::Boolean(_) | Operand::Number(_) | Operand::Text(_))
}

impl MemberRequirement {
    /// Accepts only the comparisons that are never true for a missing field.
    fn from_comparison(mut comparison: Condition) -> Option<Self> {
        let field = match &mut comparison {
            Condition::Equal(left, right) | Condition::Ordered(left, _, right) => {
                match (is_literal(left), is_literal(right)) {
                    (false, true) => left,
                    (true, false) => right,
                    _ => return None,
                }
            }
            Condition::In(operand, _) | Condition::Like(operand, _) | Condition::Text { operand, .. } => operand,
            _ => return None,
        };
        let Operand::Body(path) = field else { return None };
        let PathSegment::Member(name) = std::mem::take(path).pop()? else { return None };
        let has_short_escape = name.contains(|character: char| character.is_control() || "\"\\/".contains(character));
        let escape_prefix = match (has_short_escape, name.is_ascii()) {
            (true, _) => "\\",
            (false, false) => "\\u",
            (false, true) => "\\u00",
        };
        Some(Self {
            quoted_name: Finder::new(&format!("\"{name}\"")).into_owned(),
            escape_prefix: Finder::new(escape_prefix),
            comparison,
        })
    }

    fn may_match(&self, body: &[u8]) -> bool {
        let mut unsearched = body;
        while let Some(index) = self.quoted_name.find(unsearched) {
            let after_name = unsearched[index + self.quoted_name.needle().len()..].trim_ascii_start();
            if after_name.strip_prefix(b":").is_some_and(|value| self.may_match_value(value.trim_ascii_start())) {
                return true;
            }
            // Occurrences can overlap at a quote.
            unsearched = &unsearched[index + 1..];
        }
        self.escape_prefix.find(body).is_some()
    }

    /// `json` starts with a member's value. Only a scalar without an escape sequence is evaluated.
    fn may_match_value(&self, json: &[u8]) -> bool {
        let value = match json {
            [b'{' | b'[', ..] => return true,
            [b'"', text @ ..] => match memchr2(b'"', b'\\', text) {
                Some(length) if text[length] == b'"' => &text[..length],
                _ => return true,
            },
            _ => {
                let is_delimiter = |byte: &u8| matches!(byte, b',' | b'}') || byte.is_ascii_whitespace();
                &json[..json.iter().position(is_delimiter).unwrap_or(json.len())]
            }
        };
        self.comparison.evaluate(&MemberValue(value)) == Ternary::True
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select, test_runner::RngSeed};

    use super::*;

    fn build_prefilter(expression: &str) -> Option<Prefilter> {
        Prefilter::new(&expression.parse().unwrap())
    }

    #[test]
    fn body_with_another_value_is_rejected() {
        let body = r#"{"id": 1043, "note": "say \"id\": 1042 \u4e2d", "customer": {"name": "li"}}"#.as_bytes();
        for expression in ["body.id = 1042", "body.id > 2000 OR body.customer.name = 'wang'", "a = 1 AND body.x = 1"] {
            assert!(!build_prefilter(expression).unwrap().may_match(body), "{expression}");
        }
        for expression in ["body.id != 1", "body.id IS NULL", "body.id = 1 OR a = 1", "body.id = body.x", "body[0] = 1"]
        {
            assert!(build_prefilter(expression).is_none(), "{expression}");
        }
    }

    fn arbitrary_object() -> impl Strategy<Value = String> {
        let scalars = r#"7 7.0 70e-1 8 "7" "\u0037" "７" "x" "\u0078" "x\"" "a/b" "a\/b" "中" "\u4e2d" true null [7]"#;
        let names = r#""a" "a" "\u0061" "b" "中" "\u4e2d" "/" "\/" ",""#;
        let build_object = move |value: BoxedStrategy<String>| {
            let member = (select(Vec::from_iter(names.split(' '))), "[ \n]?", value);
            let member = member.prop_map(|(name, space, value)| format!("{name}{space}:{space}{value}{space}"));
            prop::collection::vec(member, 0..4).prop_map(|members| format!("{{{}}}", members.join(","))).boxed()
        };
        let scalar = select(Vec::from_iter(scalars.split(' '))).prop_map(str::to_owned).boxed();
        build_object(prop_oneof![3 => scalar.clone(), 1 => build_object(scalar)].boxed())
    }

    fn arbitrary_comparison() -> impl Strategy<Value = String> {
        let fields = vec!["body.a", "body.a", "body.b.a", "body.中", "body['/']", "body[',']"];
        let tests = "= 7;> 7;= '7';= 'x';= 'a/b';= TRUE;IN ('中', 'x');LIKE 'x%';CONTAINS '7';NOT CONTAINS 'x';!= 7";
        (select(fields), select(Vec::from_iter(tests.split(';')))).prop_map(|(field, test)| format!("{field} {test}"))
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn matching_body_is_never_rejected(
            bodies in prop::collection::vec(arbitrary_object(), 8),
            comparisons in prop::collection::vec(arbitrary_comparison(), 1..3),
            operator in select(vec![" AND ", " OR "]),
        ) {
            let expression: Expression = comparisons.join(operator).parse().unwrap();
            let prefilter = Prefilter::new(&expression);
            for body in bodies.iter().filter(|body| expression.matches(&MemberValue(body.as_bytes()))) {
                prop_assert!(prefilter.as_ref().is_none_or(|prefilter| prefilter.may_match(body.as_bytes())), "{}", body);
            }
        }
    }
}
