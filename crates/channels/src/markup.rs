//! Escaping for chat services. Subjects and bodies contain users' text, so all of their text is escaped.

/// Makes the URLs in `text` unrecognizable, because a service can reject a whole message for one link.
pub fn disable_urls(text: &str) -> String {
    text.replace("://", ":／／")
}

/// Replaces each `<` that could open a tag or a mention. A comparison such as `1 < 2` is unchanged.
pub fn disable_tags(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for (index, character) in text.char_indices() {
        let opens_tag = character == '<' && !is_comparison(&text[index + 1..]);
        escaped.push(if opens_tag { '＜' } else { character });
    }
    escaped
}

/// Whether a space and a digit follow a `<`.
fn is_comparison(following: &str) -> bool {
    following.strip_prefix(' ').is_some_and(|rest| rest.starts_with(|next: char| next.is_ascii_digit()))
}

/// Disables the links, images, tags, entities and headings in one line of Markdown. Neither DingTalk nor WeCom
/// documents an escape for them, so their delimiters are replaced with full-width forms.
fn disable_structure(line: &str) -> String {
    let line = disable_tags(&disable_urls(line.trim())).replace("](", "]（").replace("~~", "～～");
    let mut escaped = String::with_capacity(line.len());
    // Before the first letter there may be only the markers of lists and quotes, after which a block can start.
    let mut may_start_block = true;
    for (index, character) in line.char_indices() {
        let rest = &line[index + character.len_utf8()..];
        escaped.push(match character {
            '#' if may_start_block || rest.is_empty() => '＃',
            '[' if may_start_block && rest.contains("]:") => '［',
            '&' if is_entity_name(rest) => '＆',
            _ => character,
        });
        may_start_block &= !character.is_alphabetic();
    }
    escaped
}

/// Whether `following` completes an `&` to an HTML entity.
fn is_entity_name(following: &str) -> bool {
    following.trim_start_matches(|next: char| next == '#' || next.is_ascii_alphanumeric()).starts_with(';')
}

/// Escapes one line for DingTalk, which accepts a backslash before the delimiters of emphasis and code.
pub fn escape_dingtalk_line(line: &str) -> String {
    disable_structure(line).replace('\\', r"\\").replace('_', r"\_").replace('*', r"\*").replace('`', r"\`")
}

/// Escapes one line for WeCom, whose Markdown has no backslash escapes and no emphasis with `_`.
pub fn escape_wecom_line(line: &str) -> String {
    disable_structure(line).replace('*', "＊").replace('`', "｀")
}

/// Returns a Markdown link. Parentheses in `url` are percent-encoded, because they would terminate it.
pub fn format_link(label: &str, url: &str) -> String {
    format!("[{label}]({})", url.replace('(', "%28").replace(')', "%29"))
}

/// Returns `title`, preceded by `keyword` unless `title` contains it.
pub fn prepend_keyword(title: String, keyword: Option<&str>) -> String {
    match keyword {
        Some(keyword) if !title.contains(keyword) => format!("{keyword} {title}"),
        _ => title,
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use pulldown_cmark::{Event, Options, Parser, Tag};

    use super::*;

    #[test]
    fn names_and_comparisons_are_rendered_unchanged() {
        let line = r"GID_order_sync[3]: _a_ *b* `c` C:\d 1 < 2, 3 > 2, R&D #7";
        let escaped = escape_dingtalk_line(line);
        let texts = Parser::new(&escaped).filter_map(|event| match event {
            Event::Text(text) => Some(text.into_string()),
            _ => None,
        });
        assert_eq!(String::from_iter(texts), line);
        assert_eq!(escape_wecom_line("GID_order_sync[3] (1 < 2) <@all>"), "GID_order_sync[3] (1 < 2) ＜@all>");
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn escaped_text_has_no_markup(line in r"(\[a\]|\(b\)|[\[\]()<>!*_`~#:\\ -]|a|1\. |<b>|&lt;|http://c){0,12}") {
            let escaped = escape_dingtalk_line(&line);
            let mut parser = Parser::new_ext(&escaped, Options::ENABLE_STRIKETHROUGH);
            prop_assert!(parser.reference_definitions().iter().next().is_none(), "{}", escaped);
            let markup = parser.find(|event| {
                matches!(
                    event,
                    Event::Code(_)
                        | Event::Html(_)
                        | Event::InlineHtml(_)
                        | Event::Start(Tag::Link { .. } | Tag::Image { .. } | Tag::Heading { .. } | Tag::Emphasis | Tag::Strong)
                )
            });
            prop_assert!(markup.is_none(), "{:?} in {}", markup, escaped);
        }
    }
}
