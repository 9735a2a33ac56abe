//! The scope that an incident belongs to: a cluster, or one of mqwarden's own components.

use std::{
    cmp::Ordering,
    fmt,
    hash::{Hash, Hasher},
};

use serde::{Deserialize, Serialize, Serializer};

use crate::Name;

/// Serialized, compared and hashed as `as_str`, because stored keys and incident ids derive from that name.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Name")]
pub enum Subject {
    /// A configured cluster. The config rejects the names of the other variants.
    Cluster(Name),
    Processes,
    Outboxes,
    Routes,
    Jobs,
    Channels,
}

impl Subject {
    /// Every subject that is not a cluster.
    pub const BUILT_IN: [Self; 5] = [Self::Processes, Self::Outboxes, Self::Routes, Self::Jobs, Self::Channels];

    /// Returns the name that the store, the API, silences and a rule's `cluster` use.
    pub fn as_str(&self) -> &str {
        match self {
            Self::Cluster(name) => name,
            Self::Processes => "processes",
            Self::Outboxes => "outboxes",
            Self::Routes => "routes",
            Self::Jobs => "jobs",
            // No cluster can have this name, so it takes none from existing configs.
            Self::Channels => "@channels",
        }
    }

    /// Returns the name of a built-in subject's console page, which is also the suffix of its label's message id.
    pub fn get_page_name(&self) -> &str {
        self.as_str().trim_start_matches('@')
    }

    pub fn is_cluster(&self) -> bool {
        matches!(self, Self::Cluster(_))
    }

    /// Returns whether `name` belongs to a built-in subject, so that no cluster may have it.
    pub fn is_reserved_name(name: &str) -> bool {
        Self::find_built_in(name).is_some()
    }

    fn find_built_in(name: &str) -> Option<Self> {
        Self::BUILT_IN.into_iter().find(|subject| subject.as_str() == name)
    }
}

impl From<Name> for Subject {
    fn from(name: Name) -> Self {
        Self::find_built_in(&name).unwrap_or(Self::Cluster(name))
    }
}

impl From<&str> for Subject {
    fn from(name: &str) -> Self {
        Self::find_built_in(name).unwrap_or_else(|| Self::Cluster(name.into()))
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.as_str())
    }
}

impl Serialize for Subject {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

impl PartialEq for Subject {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl Eq for Subject {}

impl PartialOrd for Subject {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Subject {
    fn cmp(&self, other: &Self) -> Ordering {
        self.as_str().cmp(other.as_str())
    }
}

impl Hash for Subject {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.as_str().hash(state);
    }
}

#[cfg(test)]
mod tests {
    use std::hash::BuildHasher;

    use foldhash::quality::FixedState;

    use super::*;

    #[test]
    fn subject_is_serialized_hashed_and_sorted_as_its_name() {
        let names = ["jobs", "kafka", "outboxes", "processes", "routes", "trade"];
        let subjects = names.map(Subject::from);
        assert!(subjects.is_sorted());
        assert_eq!(subjects.each_ref().map(Subject::is_cluster), [false, true, false, false, false, true]);
        for (name, subject) in names.into_iter().zip(subjects) {
            let json = serde_json::to_string(&subject).unwrap();
            assert_eq!(json, format!("{name:?}"));
            let restored: Subject = serde_json::from_str(&json).unwrap();
            assert_eq!((restored.as_str(), restored.is_cluster()), (name, subject.is_cluster()));
            assert_eq!(FixedState::default().hash_one(&subject), FixedState::default().hash_one(Name::from(name)));
        }
    }
}
