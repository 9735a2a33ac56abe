//! The config file's rule, and the console rules that a schedule changes.

use mqwarden_core::{
    glob::Glob,
    rules::{MatchedRules, Rule, Rules},
};

use super::{
    monitor::CLUSTER_NAME,
    scan::get_group_name,
    schedule::{RestartMode, RuleChange, Settings},
};

pub struct RuleSet {
    /// The config file's one rule, for the first group.
    pub file: Rules,
    pub combined: Rules,
    /// At most one rule for each group.
    console_rules: Vec<Option<Rule>>,
    /// For each group, the console rule that `RuleChange::Reset` stores.
    initial_rules: Vec<Rule>,
}

pub fn match_rules(rules: &Rules, group_index: usize) -> MatchedRules<'_> {
    let name = get_group_name(group_index);
    rules.match_group(CLUSTER_NAME, name, &[name])
}

impl RuleSet {
    pub fn new(settings: &Settings) -> Self {
        let build_rule = |group_index| Rule {
            groups: vec![Glob::new(get_group_name(group_index))],
            stall_after: settings.timing.stall_after,
            ..Rule::default()
        };
        let on_stall = Vec::from_iter((settings.restart_mode == RestartMode::OnStall).then(|| "restart".to_owned()));
        let build_console_rule = |index| Rule { id: Some(index as i64), ..build_rule(index) };
        let initial_rules = Vec::from_iter((0..settings.groups.len()).map(build_console_rule));
        let mut rule_set = Self {
            file: Rules::new(vec![Rule { on_stall, ..build_rule(0) }]),
            combined: Rules::default(),
            console_rules: initial_rules.iter().cloned().map(Some).collect(),
            initial_rules,
        };
        rule_set.combine_rules();
        rule_set
    }

    pub fn apply_change(&mut self, group_index: usize, change: RuleChange) {
        let initial = self.initial_rules[group_index].clone();
        self.console_rules[group_index] = match change {
            RuleChange::Remove => None,
            RuleChange::Reset => Some(initial),
            RuleChange::Ignore => Some(Rule { ignore: Some(true), ..initial }),
            RuleChange::StallAfter(stall_after) => Some(Rule { stall_after: Some(stall_after), ..initial }),
            RuleChange::MaxLag { max_lag, fire_after } => {
                Some(Rule { max_lag: Some(max_lag), fire_after: Some(fire_after), ..initial })
            }
            RuleChange::AddRecipient => Some(Rule { notify: vec!["ops".into(), "team".into()], ..initial }),
        };
        self.combine_rules();
    }

    fn combine_rules(&mut self) {
        let rules = self.file.as_slice().iter().chain(self.console_rules.iter().flatten());
        self.combined = Rules::new(rules.cloned().collect());
    }
}
