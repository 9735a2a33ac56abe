//! The `run` incident of a job.

use std::{sync::Arc, time::Duration};

use super::{Detail, Evaluation, Firing, Severity};
use crate::{
    job::{Anomaly, EvaluatedRun, JobPolicy, Run, RunOutcome},
    rules::Recipients,
};

impl Run {
    /// Returns the job's `recipients` with the severity and labels of the wrapper's flags.
    pub fn apply_to_recipients(&self, mut recipients: Recipients) -> Recipients {
        recipients.classification.apply_overrides(&self.classification);
        recipients.has_external_targets = self.is_notified;
        recipients
    }
}

impl JobPolicy {
    pub fn evaluate_incident(&self, evaluated_run: &EvaluatedRun, recipients: &Recipients) -> Evaluation {
        let detail = Arc::new(Detail::Run(Box::new(evaluated_run.clone())));
        let severity = match evaluated_run.anomalies.first() {
            None => return Evaluation::Clear { delay: Duration::ZERO, detail },
            Some(Anomaly::Failures(count)) if *count < self.consecutive_failure_threshold => {
                return Evaluation::Unknown;
            }
            Some(Anomaly::Failures(_)) if evaluated_run.run.outcome != RunOutcome::Refused => Severity::Critical,
            Some(_) => Severity::Warning,
        };
        let recipients = evaluated_run.run.apply_to_recipients(recipients.clone());
        let delay = Duration::ZERO;
        let reminder_interval = Duration::ZERO;
        Evaluation::Firing(Firing { delay, severity, detail, recipients, reminder_interval })
    }
}
