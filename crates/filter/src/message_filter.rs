//! Combines tags, expressions and a script into one filter.

use std::{io, sync::Arc};

use mqwarden_core::{fields::MessageFields, message::Message, records::FilterKind};

use crate::{Expression, Script, SyntaxError, Tags, script::MatchResult};

/// A message matches if it matches `tags`, all `expressions` and `script`.
#[derive(Clone, Debug, Default)]
pub struct MessageFilter {
    pub tags: Tags,
    pub expressions: Vec<Expression>,
    pub script: Option<Arc<str>>,
}

#[derive(Debug, thiserror::Error)]
pub enum FilterError {
    #[error(transparent)]
    Syntax(#[from] SyntaxError),
    /// The script is too large or does not load, or its process cannot be spawned.
    #[error("{0}")]
    ScriptLoad(io::Error),
}

impl MessageFilter {
    /// Adds `source` as an expression, or sets it as the script.
    pub fn with_source(mut self, kind: FilterKind, source: &str) -> Result<Self, FilterError> {
        match kind {
            FilterKind::Expression => self.expressions.push(source.parse()?),
            FilterKind::Script => self.script = Some(source.into()),
        }
        Ok(self)
    }

    /// Loads `script`, if it is set, in a temporary child process to verify that it loads.
    pub async fn validate_script(self) -> Result<Self, FilterError> {
        ScriptRunner::default().ensure_started(&self).await.map_err(FilterError::ScriptLoad)?;
        Ok(self)
    }

    /// Evaluates `tags` and `expressions`. `ScriptRunner` evaluates `script`.
    pub fn matches_without_script(&self, message: &dyn MessageFields) -> bool {
        self.tags.matches(message) && self.expressions.iter().all(|expression| expression.matches(message))
    }
}

/// Keeps a script's process running between batches, and replaces it when the source changes.
#[derive(Default)]
pub struct ScriptRunner(Option<(Arc<str>, Script)>);

impl ScriptRunner {
    async fn ensure_started(&mut self, filter: &MessageFilter) -> io::Result<()> {
        self.0.take_if(|(running_source, _)| Some(&*running_source) != filter.script.as_ref());
        if let Some(source) = filter.script.as_ref().filter(|_| self.0.is_none()) {
            self.0 = Some((source.clone(), Script::start(source.clone()).await?));
        }
        Ok(())
    }

    /// Returns the result of `filter.script` for each of `messages`. Without a script, every message matches.
    pub async fn evaluate_messages(
        &mut self,
        filter: &MessageFilter,
        messages: &[&Message],
    ) -> io::Result<Vec<MatchResult>> {
        self.ensure_started(filter)
            .await
            .map_err(|error| io::Error::other(format!("the script cannot be started: {error}")))?;
        match &mut self.0 {
            Some((_, script)) => script.evaluate_messages(messages).await,
            None => Ok(vec![Ok(true); messages.len()]),
        }
    }
}
