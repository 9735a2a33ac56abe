//! Tests of the extensions that RocketMQ's evaluator lacks. The integration tests compare the rest with that evaluator.

use mqwarden_core::{
    fields::{MessageFields, Property},
    message::Message,
};
use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

fn build_message(body: &str) -> Message {
    let headers =
        [("price", "100.5"), ("产地", "大陆"), ("trace-id", "a%b"), ("big", "9007199254740993"), ("wide", "１２")];
    let headers = headers.map(|(name, value)| mqwarden_core::message::Header::new(name, value.to_owned())).into();
    Message {
        key: Some("k1".to_owned().into()),
        tag: Some("A".into()),
        headers,
        payload: body.to_owned().into(),
        ..Message::default()
    }
}

fn is_match(expression: &str, body: &str) -> bool {
    expression.parse::<Expression>().unwrap().matches(&build_message(body))
}

#[test]
fn syntax_extensions_evaluate_as_documented() {
    let body = "\u{feff}{\"items\": [{\"price\": 9}, {\"price\": 1.1e1, \"名\": \"荔\\u679d\"}], \"a b\": true, \"no\": null, \"in\": \"7\"}";
    for expression in [
        "price > 100 AND price < 101 AND price != 100",
        "产地 = '大陆' AND 产地 LIKE '_陆' AND 产地 NOT LIKE '__陆'",
        "`trace-id` LIKE 'a!%_' ESCAPE '!' AND `trace-id` NOT LIKE 'a.b'",
        "big > 9007199254740992 AND wide = 12",
        "key = 'k1' AND KEYS = 'k1' AND tag = 'A' AND TAGS IN ('B', 'A') AND tags IS NULL",
        "body.items[1].price > 10 AND body.items[0].price IN (8, 9) AND body.items[1].名 = '荔枝'",
        "body['a b'] = TRUE AND body.no IS NULL AND body.items[2] IS NULL AND body.items.x IS NULL AND body.in = 7",
        "body CONTAINS 'items' -- a comment",
        "NOT (NOT ((price) > .5)) /* another */",
    ] {
        assert!(is_match(expression, body), "{expression}");
        assert!(!is_match(&format!("NOT ({expression}\n)"), body), "{expression}");
    }
    for invalid_json in ["", "{\"a\": 1", "{\"a\": 1} x", "[1]"] {
        assert!(is_match("body.a IS NULL", invalid_json), "{invalid_json}");
    }
}

#[test]
fn syntax_error_has_column_and_advice() {
    for (expression, column, advice) in [
        ("a = 1 b = 2", 7, "AND or OR"),
        ("NOT a = 1", 1, "parentheses"),
        ("NOT (a) = 1", 1, "parentheses"),
        ("产地 = ‘大陆’", 6, "ASCII"),
        ("a == 1", 3, "one ="),
        ("a = \"x\"", 5, "single quotes"),
        ("a = 1 + 1", 7, "arithmetic"),
        ("trace-id = 'x'", 6, "backticks"),
        ("a = 0x10", 5, "not a number"),
        ("(a = 1", 7, ") is missing"),
        ("a > '5'", 5, "no quotes"),
        ("a", 2, "= TRUE"),
        ("a = NULL", 5, "IS NULL"),
        ("", 1, "missing"),
        (&"(".repeat(60_000), 66, "64 levels"),
        (&"NOT ".repeat(10_000), 261, "64 levels"),
    ] {
        let error = expression.parse::<Expression>().unwrap_err();
        assert!(error.column == column && error.message.contains(advice), "{expression:.30}: {error}");
    }
}

#[test]
fn short_circuit_skips_reading_the_body() {
    struct UnreadableBody;
    impl MessageFields for UnreadableBody {
        fn get_property(&self, name: &Property) -> Option<&[u8]> {
            name.find_value(b"xa\x012\x02a\x011")
        }
        fn tag(&self) -> Option<&[u8]> {
            None
        }
        fn key(&self) -> Option<&[u8]> {
            None
        }
        fn body(&self) -> &[u8] {
            panic!("the body was read")
        }
    }
    assert!("key IS NULL AND (a = 1 OR body.x = 1)".parse::<Expression>().unwrap().matches(&UnreadableBody));
}

fn arbitrary_json() -> impl Strategy<Value = serde_json::Value> {
    let leaf = prop_oneof![
        Just(serde_json::Value::Null),
        any::<i32>().prop_map(Into::into),
        "[a\"\\\\中]{0,3}".prop_map(Into::into)
    ];
    leaf.prop_recursive(3, 20, 3, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Into::into),
            prop::collection::btree_map("[ab]", inner, 0..3).prop_map(serde_json::Value::from_iter),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn arbitrary_text_parses_or_returns_syntax_error(text in "(a|body|1|1e|NOT|AND|IN|LIKE|IS|NULL|BETWEEN|中|[-'`()\\[\\].,=<%/* ]){0,12}") {
        match text.parse::<Expression>() {
            Ok(expression) => _ = expression.matches(&build_message("{}")),
            Err(error) => prop_assert!(error.column <= text.chars().count() + 1),
        }
    }

    #[test]
    fn find_field_agrees_with_full_json_parse(document in arbitrary_json(), path in prop::collection::vec("[ab01]", 1..4)) {
        let segments = Vec::from_iter(path.iter().map(|segment| segment.parse().map_or(body::PathSegment::Member(segment.clone()), body::PathSegment::Index)));
        let expected = document.pointer(&format!("/{}", path.join("/"))).filter(|value| !value.is_null());
        let expected = expected.map(|value| value.as_str().map_or(value.to_string(), str::to_owned).into_bytes());
        prop_assert_eq!(body::find_field(document.to_string().as_bytes(), &segments).map(Vec::from), expected);
    }
}
