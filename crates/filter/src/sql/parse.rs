//! A recursive-descent parser for filter expressions.

use std::cmp::Ordering::{Equal, Greater, Less};

use mqwarden_core::fields::Property;

use super::{
    Condition, Number, OffsetError, Operand, TextOperator,
    body::PathSegment,
    tokens::{Token, tokenize},
};

const MAX_DEPTH: usize = 64;
const KEYWORDS: [&str; 11] =
    ["AND", "OR", "NOT", "IS", "IN", "BETWEEN", "LIKE", "ESCAPE", "CONTAINS", "STARTSWITH", "ENDSWITH"];

struct Parser<'a> {
    tokens: Vec<(usize, Token<'a>)>,
    next_index: usize,
    depth: usize,
}

type ParseResult<T> = Result<T, OffsetError>;

pub fn parse_expression(text: &str) -> ParseResult<Condition> {
    let mut parser = Parser { tokens: tokenize(text)?, next_index: 0, depth: 0 };
    let condition = parser.parse_disjunction()?;
    match parser.peek() {
        Token::End => Ok(condition),
        Token::Symbol("+" | "-") => {
            parser.build_error("arithmetic is not supported; write a name that contains - in `backticks`")
        }
        Token::Symbol(")") => parser.build_error("unmatched )"),
        _ => parser.build_error("unexpected token after a complete condition; join conditions with AND or OR"),
    }
}

fn negate_if(condition: Condition, is_negated: bool) -> Condition {
    if is_negated { Condition::Not(condition.into()) } else { condition }
}

impl<'a> Parser<'a> {
    fn peek(&self) -> &Token<'a> {
        &self.tokens[self.next_index].1
    }

    fn get_position(&self) -> usize {
        self.tokens[self.next_index].0
    }

    fn build_error<T>(&self, message: &str) -> ParseResult<T> {
        Err((self.get_position(), message.to_owned()))
    }

    /// Consumes the next token if it is the symbol or keyword `expected`, and returns whether it did.
    fn consume_token(&mut self, expected: &str) -> bool {
        let found =
            matches!(self.peek(), Token::Word(text) | Token::Symbol(text) if text.eq_ignore_ascii_case(expected));
        self.next_index += usize::from(found);
        found
    }

    fn expect_token(&mut self, expected: &str) -> ParseResult<()> {
        if self.consume_token(expected) { Ok(()) } else { self.build_error(&format!("{expected} is missing here")) }
    }

    fn parse_string(&mut self) -> ParseResult<String> {
        let Token::Text(text) = self.peek().clone() else {
            return self.build_error("expected a string in 'single quotes'");
        };
        self.next_index += 1;
        Ok(text)
    }

    fn parse_disjunction(&mut self) -> ParseResult<Condition> {
        self.parse_separated(
            "OR",
            |parser| parser.parse_separated("AND", Self::parse_primary, Condition::All),
            Condition::Any,
        )
    }

    fn parse_separated(
        &mut self,
        keyword: &str,
        parse_operand: fn(&mut Self) -> ParseResult<Condition>,
        combine: fn(Vec<Condition>) -> Condition,
    ) -> ParseResult<Condition> {
        let mut parts = vec![parse_operand(self)?];
        while self.consume_token(keyword) {
            parts.push(parse_operand(self)?);
        }
        Ok(if parts.len() == 1 { parts.remove(0) } else { combine(parts) })
    }

    fn parse_nested<T>(&mut self, parse_inner: impl FnOnce(&mut Self) -> ParseResult<T>) -> ParseResult<T> {
        if self.depth == MAX_DEPTH {
            return self.build_error("nesting exceeds the maximum of 64 levels");
        }
        self.depth += 1;
        let parsed = parse_inner(self);
        self.depth -= 1;
        parsed
    }

    fn parse_primary(&mut self) -> ParseResult<Condition> {
        let start = self.next_index;
        let position = self.get_position();
        if self.consume_token("NOT") {
            // `NOT` binds to the operand in RocketMQ, and to the whole comparison in standard SQL.
            let ambiguity_error =
                (position, "NOT is ambiguous here; write parentheses around its operand, as in NOT (a = 1)".to_owned());
            let starts_with_operand = self.look_ahead(|parser| parser.parse_operand().is_ok());
            let inner = self.parse_nested(Self::parse_primary)?;
            return if starts_with_operand && !matches!(inner, Condition::Constant(_)) {
                Err(ambiguity_error)
            } else {
                Ok(Condition::Not(inner.into()))
            };
        }
        match self.parse_operand() {
            Ok(left) => self.parse_comparison(left, position),
            Err(_) if matches!(self.tokens[start].1, Token::Symbol("(")) => {
                self.next_index = start + 1;
                let inner = self.parse_nested(Self::parse_disjunction)?;
                self.expect_token(")").map(|()| inner)
            }
            Err(error) => Err(error),
        }
    }

    fn look_ahead<T>(&mut self, parse_ahead: impl FnOnce(&mut Self) -> T) -> T {
        let start = self.next_index;
        let result = parse_ahead(self);
        self.next_index = start;
        result
    }

    fn parse_comparison(&mut self, left: Operand, position: usize) -> ParseResult<Condition> {
        if let Some(symbol) = ["=", "<>", "!="].into_iter().find(|symbol| self.consume_token(symbol)) {
            let right_position = self.get_position();
            let right = self.parse_operand()?;
            if let Some((position, _)) = [(position, &left), (right_position, &right)]
                .into_iter()
                .find(|(_, side)| matches!(side, Operand::Null))
            {
                return Err((position, "cannot compare with NULL; write IS NULL or IS NOT NULL".into()));
            }
            return Ok(negate_if(Condition::Equal(left, right), symbol != "="));
        }
        let order_operators =
            [("<", [Less, Less]), ("<=", [Less, Equal]), (">", [Greater, Greater]), (">=", [Greater, Equal])];
        if let Some((_, orderings)) = order_operators.into_iter().find(|(symbol, _)| self.consume_token(symbol)) {
            return Ok(Condition::Ordered(
                require_orderable(left, position)?,
                orderings,
                self.parse_numeric_operand()?,
            ));
        }
        if self.consume_token("IS") {
            let is_negated = self.consume_token("NOT");
            return self.expect_token("NULL").map(|()| negate_if(Condition::IsNull(left), is_negated));
        }
        let is_negated = self.consume_token("NOT");
        let text_operators = [
            ("CONTAINS", TextOperator::Contains),
            ("STARTSWITH", TextOperator::StartsWith),
            ("ENDSWITH", TextOperator::EndsWith),
        ];
        if let Some((_, operator)) = text_operators.into_iter().find(|(word, _)| self.consume_token(word)) {
            return Ok(Condition::Text { operand: left, operator, pattern: self.parse_string()?.into(), is_negated });
        }
        let condition = match left {
            _ if self.consume_token("BETWEEN") => self.parse_between(require_orderable(left, position)?)?,
            _ if self.consume_token("IN") => self.parse_in_list(left)?,
            _ if self.consume_token("LIKE") => Condition::Like(left, self.parse_like_pattern()?),
            _ if is_negated => {
                return self.build_error("expected IN, BETWEEN, LIKE, CONTAINS, STARTSWITH or ENDSWITH after NOT");
            }
            Operand::Boolean(boolean) => Condition::Constant(Some(boolean)),
            Operand::Null => Condition::Constant(None),
            _ if matches!(self.peek(), Token::Symbol("-" | ".")) => {
                return self.build_error("invalid property name; write a name that contains - or . in `backticks`");
            }
            _ => return self.build_error("expected a comparison, such as = 'text', > 10 or = TRUE"),
        };
        Ok(negate_if(condition, is_negated))
    }

    fn parse_numeric_operand(&mut self) -> ParseResult<Operand> {
        let position = self.get_position();
        require_orderable(self.parse_operand()?, position)
    }

    fn parse_between(&mut self, left: Operand) -> ParseResult<Condition> {
        let position = self.get_position();
        let low = self.parse_numeric_operand()?;
        let high = self.expect_token("AND").and_then(|()| self.parse_numeric_operand())?;
        if matches!((&low, &high), (Operand::Number(low), Operand::Number(high)) if low.compare(*high) == Greater) {
            return Err((position, "the lower bound of BETWEEN exceeds the upper bound; swap them".into()));
        }
        Ok(Condition::All(vec![
            Condition::Ordered(left.clone(), [Greater, Equal], low),
            Condition::Ordered(left, [Less, Equal], high),
        ]))
    }

    fn parse_in_list(&mut self, left: Operand) -> ParseResult<Condition> {
        let mut texts = Vec::new();
        let mut numbers = Vec::new();
        self.expect_token("(")?;
        loop {
            let position = self.get_position();
            match self.parse_operand()? {
                Operand::Text(text) if numbers.is_empty() => texts.push(text),
                number @ Operand::Number(_) if texts.is_empty() => numbers.push(Condition::Equal(left.clone(), number)),
                _ => return Err((position, "an IN list must hold only strings or only numbers".into())),
            }
            if !self.consume_token(",") {
                break;
            }
        }
        texts.sort_unstable();
        self.expect_token(")")
            .map(|()| if numbers.is_empty() { Condition::In(left, texts) } else { Condition::Any(numbers) })
    }

    fn parse_like_pattern(&mut self) -> ParseResult<regex::bytes::Regex> {
        let position = self.get_position();
        let pattern = self.parse_string()?;
        let escape = if self.consume_token("ESCAPE") { Some(self.parse_string()?) } else { None };
        let escape = escape
            .map(|text| text.parse::<char>().map_err(|_| (position, format!("ESCAPE {text:?} must be one character"))))
            .transpose()?;
        let mut regex = String::from("(?s)^");
        let mut characters = pattern.chars();
        while let Some(c) = characters.next() {
            regex += &match c {
                _ if Some(c) == escape => regex::escape(
                    &characters
                        .next()
                        .ok_or((position, "the LIKE pattern ends with its escape character".to_owned()))?
                        .to_string(),
                ),
                '%' => "(?-u:.)*".into(),
                '_' => ".".into(),
                _ => regex::escape(&c.to_string()),
            };
        }
        let result = regex::bytes::RegexBuilder::new(&(regex + "$")).size_limit(256 << 10).build();
        result.map_err(|_| (position, "the LIKE pattern is too long to compile".into()))
    }

    fn parse_operand(&mut self) -> ParseResult<Operand> {
        let (position, token) = self.tokens[self.next_index].clone();
        let build_missing_error = || Err((position, "a property name or a literal is missing here".to_owned()));
        self.next_index += usize::from(!matches!(token, Token::End));
        let build_property = |name: &str, fallback: Option<Operand>| {
            Operand::Property(Property::new(name).into(), fallback.map(Box::new))
        };
        Ok(match token {
            Token::Text(text) => Operand::Text(text.into()),
            Token::Number(number) => Operand::Number(number),
            Token::Name(name) => build_property(&name, None),
            Token::Symbol("(") => {
                let inner = self.parse_nested(Self::parse_operand)?;
                return self.expect_token(")").map(|()| inner);
            }
            Token::Symbol(symbol @ ("+" | "-")) => match (self.parse_nested(Self::parse_operand)?, symbol) {
                (Operand::Number(Number::Integer(number)), "-") => Operand::Number(Number::Integer(-number)),
                (Operand::Number(Number::Float(number)), "-") => Operand::Number(Number::Float(-number)),
                (number @ Operand::Number(_), _) => number,
                _ => return Err((position, "arithmetic is not supported; a sign must precede a number".into())),
            },
            Token::Word(word) => match (word, word.to_ascii_uppercase().as_str()) {
                (_, "TRUE") => Operand::Boolean(true),
                (_, "FALSE") => Operand::Boolean(false),
                (_, "NULL") => Operand::Null,
                (_, upper) if KEYWORDS.contains(&upper) => return build_missing_error(),
                ("TAGS", _) => Operand::Tag,
                ("KEYS", _) => Operand::Key,
                ("body", _) if matches!(self.peek(), Token::Symbol("." | "[")) => Operand::Body(self.parse_path()?),
                ("body", _) => build_property(word, Some(Operand::Body(Vec::new()))),
                ("key", _) => build_property(word, Some(Operand::Key)),
                ("tag", _) => build_property(word, Some(Operand::Tag)),
                _ => build_property(word, None),
            },
            _ => return build_missing_error(),
        })
    }

    fn parse_path(&mut self) -> ParseResult<Vec<PathSegment>> {
        let mut segments = Vec::new();
        while let Some(symbol) = [".", "["].into_iter().find(|symbol| self.consume_token(symbol)) {
            segments.push(match (symbol, self.peek()) {
                _ if segments.len() == MAX_DEPTH => {
                    return self.build_error("the body path exceeds the maximum of 64 levels");
                }
                (".", Token::Word(name)) => PathSegment::Member(name.to_string()),
                (".", Token::Name(name)) | ("[", Token::Text(name)) => PathSegment::Member(name.clone()),
                ("[", Token::Number(Number::Integer(index))) => {
                    PathSegment::Index(usize::try_from(*index).unwrap_or(usize::MAX))
                }
                _ => return self.build_error("invalid body path; write body.name, body['a name'] or body.list[0]"),
            });
            self.next_index += 1;
            if symbol == "[" {
                self.expect_token("]")?;
            }
        }
        Ok(segments)
    }
}

fn require_orderable(operand: Operand, position: usize) -> ParseResult<Operand> {
    match operand {
        Operand::Null | Operand::Boolean(_) | Operand::Text(_) => {
            Err((position, "<, >, <=, >= and BETWEEN require numbers; write a number with no quotes".into()))
        }
        operand => Ok(operand),
    }
}
