//! Stored incidents and their acknowledgements.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::incident::Incident;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Acknowledgement {
    #[serde(rename = "by")]
    pub actor: String,
    #[serde(rename = "at")]
    pub acknowledged_at: Timestamp,
}

#[derive(Clone, Debug)]
pub struct StoredIncident {
    pub incident: Incident,
    pub acknowledgement: Option<Acknowledgement>,
}

#[derive(Default)]
pub struct IncidentFilter<'a> {
    pub open_only: bool,
    /// The cluster name and the group name.
    pub group: Option<(&'a str, &'a str)>,
}
