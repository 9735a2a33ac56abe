//! The size limit on the reports of jobs and supervised processes.

use mqwarden_api::ServiceError;
use serde::Serialize;

const MAX_REPORT_BYTES: usize = 64 << 10;

/// Returns a validation error for `field` if the JSON of `report` exceeds `MAX_REPORT_BYTES`.
pub fn validate_report_size(field: &str, report: &impl Serialize) -> Result<(), ServiceError> {
    let message = match serde_json::to_string(report) {
        Ok(json) if json.len() <= MAX_REPORT_BYTES => return Ok(()),
        Ok(json) => format!("the report has {} bytes, which exceeds the maximum of 64 KiB", json.len()),
        Err(error) => format!("serializing the report failed: {error}"),
    };
    Err(ServiceError::invalid(field, message))
}
