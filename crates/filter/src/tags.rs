//! RocketMQ's tag expressions, such as `TagA || TagB`.

use std::str::FromStr;

use mqwarden_core::fields::MessageFields;

/// The tags that match. An empty list matches every message, including those without a tag.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tags(Vec<String>);

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum TagsError {
    #[error("the tag list is blank or exceeds 64 KiB; write tags as \"TagA || TagB\", or \"*\" for all")]
    InvalidLength,
    #[error("{tag:?} would be one tag; write || between tags, or use the filter TAGS = '{tag}'")]
    InvalidSeparator { tag: String },
}

impl FromStr for Tags {
    type Err = TagsError;

    fn from_str(text: &str) -> Result<Self, TagsError> {
        let tags = Vec::from_iter(text.split("||").map(str::trim).filter(|tag| !tag.is_empty()).map(str::to_owned));
        match tags.iter().find(|tag| tag.contains(['|', '｜'])) {
            _ if text.is_empty() || tags.iter().any(|tag| tag == "*") => Ok(Self::default()),
            _ if tags.is_empty() || text.len() > crate::MAX_SOURCE_BYTES => Err(TagsError::InvalidLength),
            Some(tag) => Err(TagsError::InvalidSeparator { tag: tag.clone() }),
            None => Ok(Self(tags)),
        }
    }
}

impl Tags {
    pub fn matches(&self, message: &dyn MessageFields) -> bool {
        self.0.is_empty() || message.tag().is_some_and(|tag| self.0.iter().any(|expected| expected.as_bytes() == tag))
    }

    pub fn as_slice(&self) -> &[String] {
        &self.0
    }
}
