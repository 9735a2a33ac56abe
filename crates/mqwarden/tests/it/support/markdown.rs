//! Renders the Markdown of a chat message as its recipient sees it.

use pulldown_cmark::{Event, Parser, Tag, TagEnd};

/// Returns the text of `markdown`, one line for each block, with a link as `LABEL: URL`. Returns an error for markup
/// that mqwarden never writes, which can therefore only be a user's unescaped text.
pub fn render_markdown(markdown: &str) -> Result<String, String> {
    let mut text = String::new();
    let mut link_url = None;
    for event in Parser::new(markdown) {
        match event {
            Event::Text(part) => text.push_str(&part),
            Event::Start(Tag::Item) => text.push_str("- "),
            Event::Start(Tag::BlockQuote(_)) => text.push_str("> "),
            Event::Start(Tag::Link { dest_url, .. }) if link_url.is_none() => link_url = Some(dest_url),
            Event::End(TagEnd::Link) => text.push_str(&format!(": {}", link_url.as_deref().unwrap())),
            Event::Start(Tag::Heading { .. }) if text.is_empty() => {}
            Event::SoftBreak | Event::End(TagEnd::Heading(_) | TagEnd::Paragraph | TagEnd::Item) => {
                if !text.ends_with('\n') {
                    text.push('\n');
                }
            }
            Event::Start(Tag::Paragraph | Tag::List(_)) | Event::End(_) => {}
            unexpected => return Err(format!("unexpected markup {unexpected:?} in {markdown:?}")),
        }
    }
    Ok(text.trim_end().to_owned())
}
