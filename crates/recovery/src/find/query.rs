//! Validates a search request.

use base64::{Engine, engine::general_purpose::STANDARD};
use jiff::{Timestamp, tz::TimeZone};
use mqwarden_api::{
    ServiceError,
    find::{DEFAULT_MATCH_LIMIT, FindRequest, MAX_MATCH_LIMIT},
};
use mqwarden_brokers::log::IndexKey;
use mqwarden_config::parse::parse_past_time;
use mqwarden_core::{fields::MessageFields, search::Coverage};
use mqwarden_filter::{Expression, Prefilter};

/// Kafka's limit is 249 bytes, and RabbitMQ's is 255.
const MAX_TOPIC_BYTES: usize = 255;

pub enum Criterion {
    Key(String),
    Id(String),
    Filter { expression: Expression, prefilter: Option<Prefilter> },
}

impl Criterion {
    fn from_request(request: &FindRequest) -> Result<Self, ServiceError> {
        let fields = [&request.key, &request.id, &request.filter];
        match fields.map(|field| field.as_deref().filter(|text| !text.is_empty())) {
            [Some(key), None, None] => Ok(Self::Key(key.to_owned())),
            [None, Some(id), None] => Ok(Self::Id(id.trim().to_owned())),
            [None, None, Some(filter)] => {
                let expression = filter.parse::<Expression>().map_err(ServiceError::for_field("filter"))?;
                Ok(Self::Filter { prefilter: Prefilter::new(&expression), expression })
            }
            _ => Err(ServiceError::invalid("key", "give exactly one of a key, an id and a filter")),
        }
    }

    pub fn matches(&self, message: &dyn MessageFields) -> bool {
        match self {
            Self::Key(key) => message.has_key(key.as_bytes()),
            Self::Id(id) => message.has_id(id),
            Self::Filter { expression, prefilter } => {
                prefilter.as_ref().is_none_or(|prefilter| prefilter.may_match(message.body()))
                    && expression.matches(message)
            }
        }
    }

    /// Returns `None` for a filter, to which no index applies.
    pub fn to_index_key(&self) -> Option<IndexKey<'_>> {
        match self {
            Self::Key(key) => Some(IndexKey::Key(key)),
            Self::Id(id) => Some(IndexKey::Id(id)),
            Self::Filter { .. } => None,
        }
    }
}

pub struct SearchQuery {
    pub topic: String,
    pub criterion: Criterion,
    /// The coverage in the request's cursor, or else one with only the time range and the limits.
    pub initial_coverage: Coverage,
    pub is_continuation: bool,
}

impl SearchQuery {
    /// A duration in `request` is relative to `now`, and a local time is in `time_zone`.
    pub fn parse(request: &FindRequest, now: Timestamp, time_zone: &TimeZone) -> Result<Self, ServiceError> {
        let topic = request.topic.trim();
        if !(1..=MAX_TOPIC_BYTES).contains(&topic.len()) || topic.contains(char::is_control) {
            let message = format!("give a name of 1 to {MAX_TOPIC_BYTES} bytes without control characters");
            return Err(ServiceError::invalid("topic", message));
        }
        let criterion = Criterion::from_request(request)?;
        let initial_coverage = match &request.cursor {
            Some(cursor) => decode_cursor(cursor)?,
            None => build_initial_coverage(request, now, time_zone)?,
        };
        if !(1..=MAX_MATCH_LIMIT).contains(&initial_coverage.limit) {
            let message = format!("{} is not between 1 and {MAX_MATCH_LIMIT}", initial_coverage.limit);
            return Err(ServiceError::invalid("limit", message));
        }
        Ok(Self { topic: topic.to_owned(), criterion, initial_coverage, is_continuation: request.cursor.is_some() })
    }
}

fn build_initial_coverage(
    request: &FindRequest,
    now: Timestamp,
    time_zone: &TimeZone,
) -> Result<Coverage, ServiceError> {
    let parse_time = |field: &str, text: &Option<String>| {
        let text = text.as_deref().filter(|text| !text.trim().is_empty());
        text.map(|text| parse_past_time(text, now, time_zone).map_err(ServiceError::for_field(field))).transpose()
    };
    let since = parse_time("since", &request.since)?;
    let until = parse_time("until", &request.until)?;
    if let Some((since, until)) = since.zip(until).filter(|(since, until)| since > until) {
        return Err(ServiceError::invalid("until", format!("{until:.0} is before the start of the range, {since:.0}")));
    }
    let limit = request.limit.unwrap_or(DEFAULT_MATCH_LIMIT);
    Ok(Coverage { since, until, limit, all_partitions: request.all_partitions, ..Coverage::default() })
}

pub fn encode_cursor(coverage: &Coverage) -> String {
    STANDARD.encode(serde_json::to_vec(coverage).expect("a coverage has no map, so it is valid JSON"))
}

fn decode_cursor(cursor: &str) -> Result<Coverage, ServiceError> {
    let coverage = STANDARD.decode(cursor).ok().and_then(|json| serde_json::from_slice::<Coverage>(&json).ok());
    coverage
        .filter(Coverage::is_valid)
        .ok_or_else(|| ServiceError::invalid("cursor", "the value is not the cursor of a search; start a new search"))
}
