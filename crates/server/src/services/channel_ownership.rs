//! Checks that whoever makes a channel receive something is one of its owners.

use mqwarden_api::ServiceError;
use mqwarden_config::Config;
use mqwarden_core::rules::Rule;

use crate::auth::Principal;

/// Accepts any `target` that has no owners, such as an email address.
pub fn authorize_channel(config: &Config, principal: &Principal, target: &str) -> Result<(), ServiceError> {
    if config.can_use_channel(&principal.grant, target) {
        Ok(())
    } else {
        Err(ServiceError::NotChannelOwner(target.to_owned()))
    }
}

/// Checks the channels that `rule` names. Another team's channel may stay where `replaced_rule` has it, provided that
/// the rule's patterns are unchanged, so that the channel is notified of no other group.
pub fn authorize_rule_channels(
    config: &Config,
    principal: &Principal,
    rule: &Rule,
    replaced_rule: Option<&Rule>,
) -> Result<(), ServiceError> {
    let empty_rule = Rule::default();
    let has_same_patterns =
        |other: &&Rule| other.groups == rule.groups && other.cluster == rule.cluster && other.topic == rule.topic;
    let previous = replaced_rule.filter(has_same_patterns).unwrap_or(&empty_rule);
    for (names, previous_names) in [(&rule.notify, &previous.notify), (&rule.escalate_to, &previous.escalate_to)] {
        for name in names.iter().filter(|name| !previous_names.contains(name)) {
            authorize_channel(config, principal, name)?;
        }
    }
    Ok(())
}
