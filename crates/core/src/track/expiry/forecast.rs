//! Combines the results of a group's partitions, and adds them to its summary.

use std::{cmp::Reverse, time::Duration};

use crate::{
    expiry::{Expiry, ExpiryWarning, MissingInput},
    report::GroupSummary,
    verdict::{Limit, ThresholdViolation, Verdict, VerdictReason},
};

/// Ordered by urgency.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Risk {
    /// The group reads the messages in time, or it raises no alert.
    None,
    /// The trend has not been measured yet.
    Unmeasured,
    /// As `Unmeasured`, for messages that were already past a limit at the first scan.
    Suspected,
    Confirmed,
}

#[derive(Debug, Default)]
pub struct Forecast {
    time_left: Option<Duration>,
    missing_input: Option<MissingInput>,
    warning: Option<(Risk, Box<ExpiryWarning>)>,
}

impl Forecast {
    pub(super) fn add_time_left(&mut self, time_left: Duration) {
        self.time_left = Some(self.time_left.map_or(time_left, |earliest| earliest.min(time_left)));
    }

    pub(super) fn add_missing_input(&mut self, missing_input: MissingInput) {
        self.missing_input = self.missing_input.take().max(Some(missing_input));
    }

    /// Retains the most urgent warning.
    pub(super) fn add_warning(&mut self, risk: Risk, warning: ExpiryWarning) {
        let rank = (risk, Reverse(warning.time_left));
        if self.warning.as_ref().is_none_or(|(risk, retained)| rank > (*risk, Reverse(retained.time_left))) {
            self.warning = Some((risk, Box::new(warning)));
        }
    }

    pub fn fill_summary(self, summary: &mut GroupSummary) {
        let expiry = match (self.time_left, &self.missing_input) {
            // A limit that is known to be near is reported even if another one cannot be evaluated.
            (Some(time_left), missing_input) if missing_input.is_none() || self.warning.is_some() => {
                Expiry::After(time_left.as_secs())
            }
            (_, Some(missing_input)) => Expiry::Unknown(missing_input.clone()),
            (_, None) => Expiry::Never,
        };
        if expiry != summary.get_expiry() {
            summary.expiry = Some(expiry);
        }
        let has_unchecked_input = self.missing_input >= Some(MissingInput::Age);
        if let Some((risk, warning)) = self.warning {
            if matches!(risk, Risk::Unmeasured | Risk::Suspected) || (risk == Risk::None && has_unchecked_input) {
                summary.unchecked_limits.push(Limit::MinTimeToExpiry);
            }
            match risk {
                Risk::Confirmed => summary.add_violation(ThresholdViolation::Expiry(warning)),
                Risk::Suspected => summary.add_main_reason(VerdictReason::Expiring(warning)),
                Risk::None | Risk::Unmeasured => summary.reasons.push(VerdictReason::Expiring(warning)),
            }
            if risk >= Risk::Suspected && summary.verdict == Verdict::Ok {
                summary.verdict = Verdict::Lagging;
            }
        }
        if let Some(input @ (MissingInput::UnreadableSettings(_) | MissingInput::MessageSize(_))) = self.missing_input {
            summary.reasons.push(VerdictReason::ExpiryUnknown(input));
        }
    }
}
