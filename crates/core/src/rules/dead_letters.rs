//! The rules that apply to a dead-letter topic or queue.

use std::cmp::Reverse;

use super::{MatchedRules, Rule, Rules};
use crate::{
    Name,
    dead_letter_source::DeadLetterSource,
    glob::{self, Glob},
    report::ClusterReport,
    snapshot::BrokerKind,
};

impl Rule {
    pub fn names_dead_letter_topic(&self, topic: &str) -> bool {
        self.dead_letter_topics.iter().any(|pattern| pattern.matches(topic))
    }
}

impl Rules {
    /// Returns the rules for `cluster` that set `dead_letter_topics`.
    pub fn iter_dead_letter_rules<'a>(&'a self, cluster: &str) -> impl Iterator<Item = &'a Rule> {
        let naming_rules = self.rules.iter().filter(|rule| !rule.dead_letter_topics.is_empty());
        naming_rules.filter(move |rule| glob::matches_any_or_empty(&rule.cluster, cluster))
    }

    pub fn list_dead_letter_patterns(&self, cluster: &str) -> Vec<Glob> {
        self.iter_dead_letter_rules(cluster).flat_map(|rule| &rule.dead_letter_topics).cloned().collect()
    }

    /// Returns the rules that name `source` in `dead_letter_topics`, followed by those that match its name or one of
    /// its groups, most specific first. An ignored group counts only if all of the groups are ignored.
    pub fn match_dead_letter_source(&self, report: &ClusterReport, source: &DeadLetterSource) -> MatchedRules<'_> {
        let match_name = |name: &Name| {
            let topics = report.find_group(name).map(|group| &group.summary.topics[..]);
            (name.clone(), self.match_group(&report.name, name, topics.unwrap_or(source.origin.as_slice())))
        };
        let mut owner_matches = Vec::from_iter(source.groups.iter().map(match_name));
        if !owner_matches.iter().all(|(_, matched_rules)| matched_rules.is_ignored()) {
            owner_matches.retain(|(_, matched_rules)| !matched_rules.is_ignored());
        }
        let mut ranked_rules = Vec::new();
        for (name, matched_rules) in [match_name(&source.name)].into_iter().chain(owner_matches) {
            for rule in matched_rules.rules {
                let patterns = rule.groups.iter().filter(|pattern| pattern.matches(&name));
                ranked_rules.push((patterns.map(Glob::get_specificity).max(), rule));
            }
        }
        ranked_rules.sort_by_key(|(specificity, _)| Reverse(*specificity));

        let is_naming = |rule: &&Rule| report.kind == BrokerKind::Kafka && rule.names_dead_letter_topic(&source.topic);
        let mut rules = Vec::from_iter(self.iter_dead_letter_rules(&report.name).filter(is_naming));
        rules.reverse();
        for (_, rule) in ranked_rules {
            if !rules.iter().any(|listed| std::ptr::eq(*listed, rule)) {
                rules.push(rule);
            }
        }
        MatchedRules { rules }
    }
}
