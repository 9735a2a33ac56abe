//! The output of rendering, which each channel converts to its own format.

use std::collections::BTreeSet;

use mqwarden_core::incident::Event;

/// A channel-independent plain-text message.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RenderedMessage {
    pub subject: String,
    pub body: String,
    /// Separate from `body`, in which a channel may have to disable links.
    pub link: Option<Link>,
    pub category: Category,
    pub at_mobiles: BTreeSet<String>,
}

/// A link to the console.
#[derive(Clone, Debug, PartialEq)]
pub struct Link {
    pub label: String,
    pub url: String,
}

impl std::fmt::Display for Link {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}: {}", self.label, self.url)
    }
}

/// Selects the colour of a chat message. A digest takes the minimum of its notifications.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Category {
    Problem,
    #[default]
    Information,
    Recovery,
}

impl From<Event> for Category {
    fn from(event: Event) -> Self {
        match event {
            Event::Resolved => Self::Recovery,
            Event::Assigned => Self::Information,
            _ if event.is_closing() => Self::Information,
            _ => Self::Problem,
        }
    }
}
