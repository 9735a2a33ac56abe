//! Adds the channels of teams to a config, and decides who may use each channel.

use mqwarden_core::{access::Grant, glob::Glob, records::StoredChannel};

use super::Config;
use crate::channels::Channel;

impl Config {
    /// Returns this config of the file with `stored_channels` added. The file's channel wins if both have one name.
    #[must_use]
    pub fn with_team_channels(mut self, stored_channels: &[StoredChannel]) -> Self {
        let policy_hash = self.value_hashes.hash_section("team_channels");
        for stored in stored_channels {
            let name = &stored.name;
            if self.channels.contains_key(name) {
                self.shadowed_channels.insert(name.clone());
            } else {
                self.channels.insert(name.clone(), self.team_channel_policy.open_channel(stored));
                self.channel_owners.insert(name.clone(), stored.owners.clone());
                self.names.channels.push(name.clone());
                let hashed_values = (policy_hash, stored.version, stored.updated_at);
                self.value_hashes.record_value(&format!("channels.{name}"), String::new(), hashed_values);
            }
            self.team_channels.insert(name.clone(), stored.clone());
        }
        self
    }

    /// Returns the name and the reason of each team's channel that cannot send.
    pub fn iter_unusable_channels(&self) -> impl Iterator<Item = (&str, &str)> {
        const SHADOWED_MESSAGE: &str =
            "the config file has a channel of this name, which is used instead; delete or rename one of them";
        self.team_channels.keys().filter_map(|name| match self.channels.get(name) {
            _ if self.shadowed_channels.contains(name) => Some((name.as_str(), SHADOWED_MESSAGE)),
            Some(Channel::Unusable(reason)) => Some((name.as_str(), reason.as_str())),
            _ => None,
        })
    }

    /// Whether the channel `name` is defined in the config file.
    pub fn is_file_channel(&self, name: &str) -> bool {
        self.channels.contains_key(name)
            && (!self.team_channels.contains_key(name) || self.shadowed_channels.contains(name))
    }

    /// Returns `None` for a channel of the file that has no `owners`, and for a name that is not a channel.
    pub fn get_channel_owners(&self, name: &str) -> Option<&[Glob]> {
        self.channel_owners.get(name).map(Vec::as_slice)
    }

    /// Whether `grant` may test the channel `name` and name it in a rule.
    pub fn can_use_channel(&self, grant: &Grant, name: &str) -> bool {
        self.get_channel_owners(name).map_or(grant.can_edit(), |owners| grant.is_channel_owner(owners))
    }

    /// Whether the reports of the job or process `reporter_name` may select the channel `name` as a recipient.
    pub fn can_report_to_channel(&self, reporter_name: &str, name: &str) -> bool {
        self.get_channel_owners(name).is_none_or(|owners| owners.iter().any(|owner| owner.matches(reporter_name)))
    }
}
