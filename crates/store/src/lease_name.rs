//! The names of leases.

/// The string form is the lease's key in `mqwarden_leases`, and the key of its checkpoint. Instances of different
/// releases exclude each other only while the strings stay the same.
#[derive(Clone, Copy, Debug, strum::Display)]
pub enum LeaseName<'a> {
    #[strum(to_string = "watch:{cluster}")]
    ClusterScan { cluster: &'a str },
    #[strum(to_string = "history:{cluster}")]
    History { cluster: &'a str },
    #[strum(to_string = "on-stall:{cluster}")]
    OnStall { cluster: &'a str },
    #[strum(to_string = "notices:{queue}")]
    Notifications { queue: &'a str },
    /// Held while a run of `job` is evaluated.
    #[strum(to_string = "job:{job}")]
    Job { job: &'a str },
    /// Held by a supervisor in the store of its state directory.
    #[strum(to_string = "process:{id}")]
    Process { id: &'a str },
    #[strum(to_string = "jobs")]
    JobSchedules,
    #[strum(to_string = "processes")]
    ProcessIncidents,
    #[strum(to_string = "flows")]
    PipelineIncidents,
    #[strum(to_string = "channels")]
    ChannelIncidents,
    #[strum(to_string = "housekeeping")]
    Retention,
    /// Held in the in-memory store that tracks the incident about an unavailable store.
    #[strum(to_string = "outage")]
    StoreOutage,
    #[strum(to_string = "route:{route}")]
    Route { route: &'a str },
    /// Held while a source of dead letters is read or changed. `source_hash` covers its cluster, kind and name.
    #[strum(to_string = "redrive:{source_hash}")]
    Redrive { source_hash: u64 },
    /// An outbox whose messages are in the store.
    #[strum(to_string = "outbox:{outbox}")]
    StoreOutbox { outbox: &'a str },
    /// An outbox whose messages are in an application's database.
    #[strum(to_string = "table:{table}")]
    OutboxTable { table: &'a str },
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_match_the_released_spellings() {
        let cases = [
            (LeaseName::ClusterScan { cluster: "a" }, "watch:a"),
            (LeaseName::History { cluster: "a" }, "history:a"),
            (LeaseName::OnStall { cluster: "a" }, "on-stall:a"),
            (LeaseName::Notifications { queue: "a" }, "notices:a"),
            (LeaseName::Job { job: "a" }, "job:a"),
            (LeaseName::Process { id: "a" }, "process:a"),
            (LeaseName::JobSchedules, "jobs"),
            (LeaseName::ProcessIncidents, "processes"),
            (LeaseName::PipelineIncidents, "flows"),
            (LeaseName::Retention, "housekeeping"),
            (LeaseName::StoreOutage, "outage"),
            (LeaseName::Route { route: "a" }, "route:a"),
            (LeaseName::StoreOutbox { outbox: "a" }, "outbox:a"),
            (LeaseName::OutboxTable { table: "a" }, "table:a"),
        ];
        for (name, expected) in cases {
            assert_eq!(name.to_string(), expected);
        }
    }
}
