//! Cron expressions with Quartz's syntax and fire times. General cron libraries lack its wrap-around ranges, such as
//! `22-2`, and its offsets from the end of a month, such as `L-1`.

use std::collections::BTreeSet;

use jiff::civil::{Date, DateTime, Time, Weekday};

const MAX_LAST_DAY_OFFSET: i16 = 30;
const SATURDAY: i16 = 7;

struct Field {
    name: &'static str,
    min: i16,
    max: i16,
    /// The names of the values from `min` up.
    value_names: &'static [&'static str],
}

const SECOND: Field = Field { name: "second", min: 0, max: 59, value_names: &[] };
const MINUTE: Field = Field { name: "minute", min: 0, max: 59, value_names: &[] };
const HOUR: Field = Field { name: "hour", min: 0, max: 23, value_names: &[] };
const DAY_OF_MONTH: Field = Field { name: "day of month", min: 1, max: 31, value_names: &[] };
const MONTH: Field = Field {
    name: "month",
    min: 1,
    max: 12,
    value_names: &["JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC"],
};
const DAY_OF_WEEK: Field =
    Field { name: "day of week", min: 1, max: 7, value_names: &["SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT"] };
const YEAR: Field = Field { name: "year", min: 1970, max: 2199, value_names: &[] };

impl Field {
    fn parse_value(&self, text: &str) -> Result<i16, String> {
        let named_value = self.value_names.iter().position(|name| *name == text).map(|index| self.min + index as i16);
        let value = named_value.or_else(|| text.parse().ok()).filter(|value| (self.min..=self.max).contains(value));
        value.ok_or_else(|| format!("{} {text:?} is not a value from {} to {}", self.name, self.min, self.max))
    }

    /// Parses `*`, `A` or `A-B`, each with an optional `/STEP`. A range whose end is below its start wraps around.
    fn parse_item(&self, item: &str) -> Result<Vec<i16>, String> {
        let (range, step) = match item.split_once('/') {
            Some((range, step)) => {
                let step = step.parse::<u8>().map_err(|_| format!("{} step {step:?} is not a number", self.name))?;
                (range, Some(usize::from(step)))
            }
            None => (item, None),
        };
        // Quartz ignores a step after a name.
        let step = step.filter(|_| !range.starts_with(|first: char| first.is_ascii_alphabetic()));
        let (start, end) = match range.split_once('-') {
            _ if range == "*" || (range.is_empty() && step.is_some()) => (self.min, self.max),
            Some((start, end)) if step == Some(0) => self.parse_value(end).and(self.parse_single_value(start))?,
            Some((start, end)) => (self.parse_value(start)?, self.parse_value(end)?),
            None if step.is_some_and(|step| step > 0) => (self.parse_value(range)?, self.max),
            None => self.parse_single_value(range)?,
        };
        let period = self.max - self.min + 1;
        let offsets = (0..=(end - start).rem_euclid(period)).step_by(step.unwrap_or(1).max(1));
        Ok(offsets.map(|offset| self.min + (start - self.min + offset) % period).collect())
    }

    /// Returns the range that holds only the value `text`.
    fn parse_single_value(&self, text: &str) -> Result<(i16, i16), String> {
        self.parse_value(text).map(|value| (value, value))
    }

    fn parse_list(&self, text: &str) -> Result<BTreeSet<i16>, String> {
        let items = split_list(text)?.into_iter().map(|item| self.parse_item(item));
        Ok(items.collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect())
    }
}

fn split_list(text: &str) -> Result<Vec<&str>, String> {
    let items = Vec::from_iter(text.split(',').filter(|item| !item.is_empty()));
    if items.is_empty() { Err(format!("field {text:?} has no value")) } else { Ok(items) }
}

/// One item of the day-of-month or day-of-week field. Weekdays count from Sunday, which is 1.
#[derive(Clone, Debug)]
enum DayRule {
    DaysOfMonth(Vec<i16>),
    /// `L` or `L-3`
    BeforeLastDay {
        offset: i16,
    },
    /// `15W`
    NearestWeekday {
        day: i16,
    },
    /// `LW` or `L-3W`
    NearestWeekdayBeforeLastDay {
        offset: i16,
    },
    DaysOfWeek(Vec<i16>),
    /// `6L`
    LastInMonth {
        weekday: i16,
    },
    /// `6#3`
    NthInMonth {
        weekday: i16,
        ordinal: i16,
    },
}

impl DayRule {
    fn parse_day_of_month(item: &str) -> Result<Self, String> {
        let (day, is_nearest_weekday) = item.strip_suffix('W').map_or((item, false), |day| (day, true));
        let offset = match day.strip_prefix("L-") {
            Some(offset) => {
                let parsed = offset.parse().ok().filter(|offset| (0..=MAX_LAST_DAY_OFFSET).contains(offset));
                Some(parsed.ok_or_else(|| format!("the offset in {item:?} is not from 0 to {MAX_LAST_DAY_OFFSET}"))?)
            }
            None => (day == "L").then_some(0),
        };
        Ok(match (offset, is_nearest_weekday) {
            (Some(offset), false) => Self::BeforeLastDay { offset },
            (Some(offset), true) => Self::NearestWeekdayBeforeLastDay { offset },
            (None, true) => Self::NearestWeekday { day: DAY_OF_MONTH.parse_value(day)? },
            (None, false) => Self::DaysOfMonth(DAY_OF_MONTH.parse_item(item)?),
        })
    }

    fn parse_day_of_week(item: &str) -> Result<Self, String> {
        if let Some((weekday, ordinal)) = item.split_once('#') {
            let ordinal = ordinal.parse().ok().filter(|ordinal| (1..=5).contains(ordinal));
            let ordinal = ordinal.ok_or_else(|| format!("the number after # in {item:?} is not from 1 to 5"))?;
            return Ok(Self::NthInMonth { weekday: DAY_OF_WEEK.parse_value(weekday)?, ordinal });
        }
        Ok(match item.strip_suffix('L') {
            Some("") => Self::DaysOfWeek(vec![SATURDAY]),
            Some(weekday) => Self::LastInMonth { weekday: DAY_OF_WEEK.parse_value(weekday)? },
            None => Self::DaysOfWeek(DAY_OF_WEEK.parse_item(item)?),
        })
    }

    fn matches(&self, date: Date) -> bool {
        let day = i16::from(date.day());
        let last_day = i16::from(date.days_in_month());
        let day_of_week = i16::from(date.weekday().to_sunday_one_offset());
        match self {
            Self::DaysOfMonth(days) => days.contains(&day),
            Self::BeforeLastDay { offset } => day == last_day - offset,
            Self::NearestWeekday { day: target_day } => find_nearest_weekday(date, *target_day) == Some(day),
            Self::NearestWeekdayBeforeLastDay { offset } => find_nearest_weekday(date, last_day - offset) == Some(day),
            Self::DaysOfWeek(weekdays) => weekdays.contains(&day_of_week),
            Self::LastInMonth { weekday } => day_of_week == *weekday && day + 7 > last_day,
            Self::NthInMonth { weekday, ordinal } => day_of_week == *weekday && (day + 6) / 7 == *ordinal,
        }
    }
}

/// Returns the day from Monday to Friday, in the month of `date`, that is nearest to its day `target_day`.
fn find_nearest_weekday(date: Date, target_day: i16) -> Option<i16> {
    let target = Date::new(date.year(), date.month(), target_day.try_into().ok()?).ok()?;
    let shift = match target.weekday() {
        Weekday::Saturday if target_day == 1 => 2,
        Weekday::Saturday => -1,
        Weekday::Sunday if target == target.last_of_month() => -2,
        Weekday::Sunday => 1,
        _ => 0,
    };
    Some(target_day + shift)
}

#[derive(Clone, Debug)]
pub struct QuartzExpression {
    /// In ascending order.
    times: Vec<Time>,
    day_rules: Vec<DayRule>,
    months: BTreeSet<i16>,
    years: BTreeSet<i16>,
}

impl QuartzExpression {
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.to_ascii_uppercase();
        let fields = Vec::from_iter(text.split_whitespace());
        let ([second, minute, hour, day_of_month, month, day_of_week]
        | [second, minute, hour, day_of_month, month, day_of_week, _]) = fields[..]
        else {
            return Err(format!("a Quartz expression has 6 or 7 fields, not {}", fields.len()));
        };
        let day_rules: Result<Vec<_>, _> = match (day_of_month == "?", day_of_week == "?") {
            (false, true) => split_list(day_of_month)?.into_iter().map(DayRule::parse_day_of_month).collect(),
            (true, false) => split_list(day_of_week)?.into_iter().map(DayRule::parse_day_of_week).collect(),
            _ => Err("exactly one of day of month and day of week must be ?".into()),
        };
        let seconds = SECOND.parse_list(second)?;
        let minutes = MINUTE.parse_list(minute)?;
        let mut times = Vec::new();
        for hour in HOUR.parse_list(hour)? {
            for minute in &minutes {
                times.extend(seconds.iter().map(|second| Time::constant(hour as i8, *minute as i8, *second as i8, 0)));
            }
        }
        let years = YEAR.parse_list(fields.get(6).copied().unwrap_or("*"))?;
        Ok(Self { times, day_rules: day_rules?, months: MONTH.parse_list(month)?, years })
    }

    fn iter_dates(&self, year: i16) -> impl DoubleEndedIterator<Item = Date> {
        let months = self.months.iter().map(|month| *month as i8);
        let dates = months.flat_map(move |month| (1..=31).filter_map(move |day| Date::new(year, month, day).ok()));
        dates.filter(move |date| self.day_rules.iter().any(|rule| rule.matches(*date)))
    }

    /// Returns the fire times after `start`, in ascending order.
    pub fn iter_after(&self, start: DateTime) -> impl Iterator<Item = DateTime> {
        let dates = self.years.range(start.year()..).flat_map(move |year| self.iter_dates(*year));
        dates.filter(move |date| *date >= start.date()).flat_map(move |date| {
            let first_index = self.times.partition_point(|time| date.to_datetime(*time) <= start);
            self.times[first_index..].iter().map(move |time| date.to_datetime(*time))
        })
    }

    /// Returns the fire times before `end`, in descending order.
    pub fn iter_before(&self, end: DateTime) -> impl Iterator<Item = DateTime> {
        let dates = self.years.range(..=end.year()).rev().flat_map(move |year| self.iter_dates(*year).rev());
        dates.filter(move |date| *date <= end.date()).flat_map(move |date| {
            let end_index = self.times.partition_point(|time| date.to_datetime(*time) < end);
            self.times[..end_index].iter().rev().map(move |time| date.to_datetime(*time))
        })
    }
}

#[cfg(test)]
mod tests {
    use jiff::civil::date;
    use proptest::prelude::*;

    use super::*;

    const START: DateTime = date(2027, 1, 8).at(1, 30, 0, 0);

    #[test]
    fn fire_times_follow_quartz() {
        for (text, expected) in [
            ("0 0 22-2 * * ?", "01-08 02:00, 01-08 22:00, 01-08 23:00, 01-09 00:00"),
            ("0 0 21-4/3 * * ?", "01-08 03:00, 01-08 21:00, 01-09 00:00, 01-09 03:00"),
            ("0 0 3 L-1 * ?", "01-30 03:00, 02-27 03:00, 03-30 03:00, 04-29 03:00"),
            ("0 0 3 LW * ?", "01-29 03:00, 02-26 03:00, 03-31 03:00, 04-30 03:00"),
            ("0 0 3 L-1W * ?", "01-29 03:00, 02-26 03:00, 03-30 03:00, 04-29 03:00"),
            ("0 0 3 1W 5-8 ?", "05-03 03:00, 06-01 03:00, 07-01 03:00, 08-02 03:00"),
            ("0 0 3 1 nov-feb ?", "02-01 03:00, 11-01 03:00, 12-01 03:00, 01-01 03:00"),
            ("0 0 3 ? * FRI-MON", "01-08 03:00, 01-09 03:00, 01-10 03:00, 01-11 03:00"),
            ("0 0 3 ? * L", "01-09 03:00, 01-16 03:00, 01-23 03:00, 01-30 03:00"),
            ("0 0 3 ? * 6L", "01-29 03:00, 02-26 03:00, 03-26 03:00, 04-30 03:00"),
            ("0 0 3 ? 1-2 MON#2 2027", "01-11 03:00, 02-08 03:00"),
        ] {
            let expression = QuartzExpression::parse(text).unwrap();
            let times = expression.iter_after(START).take(4).map(|time| time.strftime("%m-%d %H:%M").to_string());
            assert_eq!(Vec::from_iter(times).join(", "), expected, "{text}");
        }
    }

    #[test]
    fn error_names_the_field_and_the_value() {
        let error = QuartzExpression::parse("0 0 22-24 * * ?").unwrap_err();
        assert_eq!(error, "hour \"24\" is not a value from 0 to 23");
    }

    proptest! {
        #![proptest_config(crate::testing::build_proptest_config())]

        #[test]
        fn both_directions_give_the_same_times(
            text in r"0 (0|[1-5]0-[1-5]5/7) (1?[0-9]-1?[0-9]) ((L-[12]?[0-9]W?|2[0-9]-[1-9]|[12][0-9]W) \* \?|\? [1-9]-[1-9] [1-7](L|#[1-4]|-[1-7]))",
        ) {
            let expression = QuartzExpression::parse(&text).unwrap();
            let mut times = Vec::from_iter(expression.iter_after(START).take(9));
            let end = times.pop().unwrap();
            times.reverse();
            prop_assert_eq!(Vec::from_iter(expression.iter_before(end).take(8)), times);
        }

        #[test]
        fn no_text_causes_a_panic(text in r"(([-*/?,#LW]|[0-9]{1,5}|MON|é){1,4} ){5,8}") {
            if let Ok(expression) = QuartzExpression::parse(&text) {
                prop_assert!(expression.iter_after(START).next().is_none_or(|time| time > START));
            }
        }
    }
}
