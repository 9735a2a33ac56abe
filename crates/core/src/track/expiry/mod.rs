//! Forecasts when the broker may delete a group's unread messages. docs/expiry.md describes the rules.

mod arrival_log;
mod forecast;
mod risk;
#[cfg(test)]
mod tests;
mod trend;

use std::time::Duration;

use arrival_log::ArrivalLog;
use forecast::{Forecast, Risk};
use risk::{Margin, to_duration};
use trend::{PartitionTrend, Sample};

use super::{BacklogState, Observation, STATISTICS_DELAY, group::is_group_complete};
use crate::{
    expiry::{Capacity, ExpiryCause, ExpiryWarning, MissingInput, Retention, RetentionScope, RetentionTable},
    report::PartitionReport,
    rules::MatchedRules,
    snapshot::Condition,
};

/// The state of one group. It is not stored: after a restart the trends are measured again.
#[derive(Clone, Debug, Default)]
pub(super) struct ExpiryTracker {
    /// The observed time since the last interruption. `None` if the previous scan did not read the group.
    clock: Option<Duration>,
    /// Sorted by `partition_id`. A partition that is far from an age limit and has no size limit needs none.
    trends: Vec<PartitionTrend>,
    arrival_log: Option<Box<ArrivalLog>>,
    /// The `clock` of the previous scan, if no message was ready then.
    empty_clock: Option<Duration>,
}

/// The evaluation of one group at one scan.
struct GroupScan<'a> {
    observation: &'a Observation,
    matched_rules: &'a MatchedRules<'a>,
    is_first_scan: bool,
    forecast: Forecast,
}

/// One limit of one partition.
struct LimitReading {
    cause: ExpiryCause,
    margin: Margin,
    slope: Option<f64>,
}

impl ExpiryTracker {
    pub fn mark_unobserved(&mut self) {
        *self = Self::default();
    }

    pub fn forecast_expiry(
        &mut self,
        observation: &Observation,
        table: &RetentionTable,
        matched_rules: &MatchedRules,
        elapsed: Duration,
    ) -> Forecast {
        let is_first_scan = self.clock.is_none();
        let clock = self.clock.map_or(Duration::ZERO, |clock| clock + elapsed);
        self.clock = Some(clock);
        let mut scan = GroupScan { observation, matched_rules, is_first_scan, forecast: Forecast::default() };
        let group = &observation.group;
        // Expiry is how a delay queue delivers its messages.
        if group.conditions.contains(&Condition::DelayQueue) {
            self.mark_unobserved();
            return scan.forecast;
        }
        let mut is_backlog_unknown = !is_group_complete(group)
            || observation.partitions.is_empty()
            || group.conditions.contains(&Condition::Stream);
        let mut has_ready_messages = false;
        let mut previous_trends = std::mem::take(&mut self.trends).into_iter().peekable();
        for observed in observation.partitions.iter().filter(|observed| observed.report.role.counts_toward_lag()) {
            match observed.state {
                BacklogState::Waiting(_) | BacklogState::Unmeasured => {}
                BacklogState::Unreadable(_) | BacklogState::PastEnd | BacklogState::NoCommit { is_idle: false, .. } => {
                    is_backlog_unknown = true;
                    continue;
                }
                _ => continue,
            }
            let partition = &observed.report;
            let retention = scan.find_retention(table, partition);
            if retention.and_then(|retention| retention.queue).is_some_and(|queue| queue.ready_count == 0) {
                continue;
            }
            has_ready_messages = true;
            let Some(retention) = retention else { continue };
            while previous_trends.next_if(|trend| trend.partition_id < partition.partition_id).is_some() {}
            let trend = previous_trends.next_if(|trend| trend.partition_id == partition.partition_id);
            let sample = Sample {
                clock,
                age: self.measure_age(partition, retention, clock, &mut scan.forecast),
                backlog_count: retention.queue.map_or(partition.lag.unwrap_or(0), |queue| queue.ready_count),
                progress: partition.committed.or(partition.finished_count.map(u64::cast_signed)).unwrap_or(0),
                end: partition.end,
            };
            self.trends.extend(scan.evaluate_partition(partition, retention, sample, trend));
        }
        if is_backlog_unknown {
            scan.forecast.add_missing_input(MissingInput::Backlog);
        }
        if !has_ready_messages {
            self.arrival_log = None;
        }
        self.empty_clock = (!has_ready_messages && !is_backlog_unknown).then_some(clock);
        scan.forecast
    }

    /// Returns the age that `retention.max_age` applies to. If that is unknown or a lower bound, adds a missing input.
    fn measure_age(
        &mut self,
        partition: &PartitionReport,
        retention: &Retention,
        clock: Duration,
        forecast: &mut Forecast,
    ) -> Option<Duration> {
        let Some(max_age) = retention.max_age else { return partition.age };
        let mut age = partition.age;
        let mut min_age = None;
        if let Some(queue) = retention.queue {
            // A message that is older than the TTL got its timestamp before it reached this queue.
            age = age.filter(|age| *age <= max_age.saturating_add(STATISTICS_DELAY));
            if let Some(published_count) = queue.published_count {
                let empty_clock = self.empty_clock;
                let log = self.arrival_log.get_or_insert_with(|| {
                    let earlier_count = published_count.saturating_sub(queue.ready_count);
                    let log = empty_clock.map(|clock| ArrivalLog::from_empty_queue(clock, earlier_count));
                    Box::new(log.unwrap_or_default())
                });
                min_age = Some(log.record_scan(clock, published_count, queue.ready_count, max_age));
                age = min_age.filter(|_| log.is_exact).or(age);
            }
        }
        if age.is_none() {
            forecast.add_missing_input(MissingInput::Age);
        }
        age.or(min_age)
    }
}

impl GroupScan<'_> {
    /// Returns `None` if `partition` has no limit, or after adding a missing input.
    fn find_retention<'a>(&mut self, table: &'a RetentionTable, partition: &PartitionReport) -> Option<&'a Retention> {
        let key = match table.scope {
            RetentionScope::Topic => &partition.partition_id.topic,
            RetentionScope::Broker => partition.partition_id.broker.as_ref()?,
            RetentionScope::Queue => &self.observation.group.name,
        };
        match table.entries.get(key) {
            Some(Ok(retention)) => return Some(retention),
            Some(Err(reason)) => self.forecast.add_missing_input(MissingInput::UnreadableSettings(reason.clone())),
            None if table.scope == RetentionScope::Queue => {}
            None => self.forecast.add_missing_input(MissingInput::Settings),
        }
        None
    }

    /// Adds the limits of `partition` to the forecast, and returns the trend to retain for the next scan.
    fn evaluate_partition(
        &mut self,
        partition: &PartitionReport,
        retention: &Retention,
        sample: Sample,
        mut trend: Option<PartitionTrend>,
    ) -> Option<PartitionTrend> {
        let age_reading = retention.max_age.zip(sample.age).map(|(max_age, age)| LimitReading {
            cause: ExpiryCause::MaxAge(max_age),
            margin: Margin::from_age(age, max_age),
            slope: trend.as_ref().and_then(|trend| trend.measure_age_slope(sample)),
        });
        let size_reading = self.read_size_limit(&retention.capacity, sample, trend.as_mut());
        let has_capacity = matches!(retention.capacity, Capacity::Messages(_));
        if sample.age.is_none() && !has_capacity {
            return trend;
        }
        let topic = &partition.partition_id.topic;
        let setting = self.matched_rules.get_topic_setting(topic, |rule| rule.min_time_to_expiry);
        let setting = setting.map(|(_, horizon)| horizon);
        let configured_horizon = setting.filter(|horizon| !horizon.is_zero());
        let mut min_window = self.matched_rules.get_stall_after();
        let mut needs_trend = has_capacity;
        let mut is_at_risk = false;
        for reading in age_reading.into_iter().chain(size_reading) {
            let time_left = to_duration(reading.margin.seconds);
            self.forecast.add_time_left(time_left);
            let horizon = configured_horizon.unwrap_or(reading.margin.get_default_horizon());
            let window = self.matched_rules.get_stall_after().min(horizon / 2);
            min_window = min_window.min(window);
            // The measurement starts early, so that it is complete when the margin reaches the horizon.
            needs_trend |= time_left <= horizon.saturating_mul(2);
            let was_at_risk = trend.as_ref().is_some_and(|trend| trend.is_at_risk);
            if time_left > horizon && !was_at_risk {
                continue;
            }
            let measured = trend.as_ref().zip(reading.slope);
            let measured = measured.and_then(|(trend, slope)| trend.build_trend(sample, slope, reading.margin, window));
            let is_inherited = trend.as_ref().map_or(self.is_first_scan, |trend| trend.is_inherited);
            let risk = match measured {
                _ if !self.can_alert(setting) => Risk::None,
                Some(measured) if reading.margin.is_at_risk(measured, horizon, was_at_risk) => Risk::Confirmed,
                Some(_) => Risk::None,
                None if is_inherited && time_left.is_zero() => Risk::Suspected,
                None => Risk::Unmeasured,
            };
            is_at_risk |= risk == Risk::Confirmed;
            let warning = ExpiryWarning {
                partition_id: partition.partition_id.clone(),
                backlog_count: sample.backlog_count,
                time_left,
                cause: reading.cause,
                is_dead_lettered: self.observation.group.has_dead_letter_exchange,
                horizon,
                configured_horizon,
            };
            self.forecast.add_warning(risk, warning);
        }
        if !needs_trend {
            return None;
        }
        let mut trend =
            trend.unwrap_or_else(|| PartitionTrend::new(partition.partition_id.clone(), sample, self.is_first_scan));
        trend.is_at_risk = is_at_risk;
        trend.record_sample(sample, min_window);
        Some(trend)
    }

    /// Returns `None` if there is no size limit, no message arrives, or an input is missing.
    fn read_size_limit(
        &mut self,
        capacity: &Capacity,
        sample: Sample,
        mut trend: Option<&mut PartitionTrend>,
    ) -> Option<LimitReading> {
        let capacity = match capacity {
            Capacity::Unlimited => return None,
            Capacity::Unreadable(reason) => {
                self.forecast.add_missing_input(MissingInput::MessageSize(reason.clone()));
                return None;
            }
            Capacity::Messages(capacity) => *capacity,
        };
        let measured_rate = match sample.end {
            Some(_) => trend.as_ref().and_then(|trend| trend.measure_produce_rate(sample)),
            None => self.observation.produce_rate,
        };
        let mut produce_rate = measured_rate.filter(|rate| *rate > 0.0);
        if let Some(trend) = &mut trend {
            // A pause of the producer does not end a risk.
            produce_rate = produce_rate.or(trend.produce_rate.filter(|_| trend.is_at_risk));
            trend.produce_rate = produce_rate;
        }
        let is_over_capacity = sample.backlog_count > capacity;
        if produce_rate.is_none() && (measured_rate.is_none() || is_over_capacity) {
            // The backlog has arrived within the age of its oldest message.
            produce_rate = sample.age.map(|age| sample.backlog_count as f64 / age.as_secs_f64().max(1.0));
            if produce_rate.is_none() {
                self.forecast.add_missing_input(MissingInput::ProduceRate);
            }
        }
        let produce_rate = produce_rate?;
        Some(LimitReading {
            cause: ExpiryCause::Capacity(capacity),
            margin: Margin::from_backlog(sample.backlog_count, capacity, produce_rate),
            slope: trend.and_then(|trend| trend.measure_size_slope(sample, produce_rate)),
        })
    }

    /// `setting` is the rules' `min_time_to_expiry`.
    fn can_alert(&self, setting: Option<Duration>) -> bool {
        let observation = self.observation;
        let is_disposable =
            observation.is_holding_queue || observation.group.conditions.contains(&Condition::Temporary);
        match setting {
            Some(horizon) => !horizon.is_zero(),
            None => !is_disposable && (!observation.is_abandoned || self.matched_rules.is_monitored()),
        }
    }
}
