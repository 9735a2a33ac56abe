//! Finds the oldest unconsumed message through the consume-queue index, which needs no group and has no side effects.

use std::sync::Arc;

use foldhash::HashMap;
use futures::future::join_all;
use jiff::Timestamp;
use mqwarden_core::{
    Name,
    track::{MessageRef, Probe, ProbeRead, ProbeResult},
};
use mqwarden_rocketmq::{
    Connection, Error, StoredMessage,
    admin::{IndexEntry, IndexRange},
};

use crate::probe::{ByteBudget, format_key};

/// The number of index entries that one probe reads for a group with a tag filter.
const MAX_INDEX_ENTRIES: i64 = 1000;
/// The approximate size of one index entry in JSON.
const INDEX_ENTRY_BYTES: usize = 120;

struct IndexMatch {
    result: ProbeRead,
    first_match: Option<(i64, IndexEntry)>,
}

/// The first deliverable message of a probe, which remains to be read from the commit log.
struct MessageLookup {
    probe_index: usize,
    result: ProbeRead,
    queue_offset: i64,
    log_offset: i64,
}
pub async fn run_probes(
    masters: &HashMap<Name, Arc<Connection>>,
    probes: &[Probe],
    budget: &mut ByteBudget,
) -> Vec<ProbeResult> {
    let mut results = vec![ProbeResult::Deferred; probes.len()];
    let get_entry_count =
        |probe: &Probe| if probe.tags.is_some() { (probe.until - probe.from).min(MAX_INDEX_ENTRIES) } else { 1 };
    // Half of the budget is reserved for the messages.
    let mut index_budget = ByteBudget(budget.0.div_ceil(2));
    let granted_count = probes
        .iter()
        .take_while(|probe| index_budget.try_consume(get_entry_count(probe) as usize * INDEX_ENTRY_BYTES))
        .count();
    budget.try_consume(budget.0.div_ceil(2) - index_budget.0);
    let is_on_master =
        |master: &Name, probe_index: usize| probes[probe_index].partition_id.broker.as_ref() == Some(master);

    let searches = masters.iter().map(|(name, master)| async move {
        let probe_indexes = Vec::from_iter((0..granted_count).filter(|probe_index| is_on_master(name, *probe_index)));
        let local_probes = probe_indexes.iter().map(|probe_index| &probes[*probe_index]);
        let ranges = Vec::from_iter(local_probes.map(|probe| IndexRange {
            topic: &probe.partition_id.topic,
            queue_id: probe.partition_id.index.unwrap_or_default(),
            start_offset: probe.from,
            entry_count: get_entry_count(probe),
        }));
        probe_indexes.into_iter().zip(master.get_index_entries(&ranges).await.unwrap_or_default())
    });
    let mut searched = Vec::from_iter(join_all(Vec::from_iter(searches)).await.into_iter().flatten());
    searched.sort_unstable_by_key(|(probe_index, _)| *probe_index);
    let mut lookups = Vec::new();
    for (probe_index, entries) in searched {
        match entries.map(|entries| search_index(&probes[probe_index], &entries)) {
            Ok(IndexMatch { result, first_match: Some((offset, entry)) })
                if budget.try_consume(entry.physic_size as usize) =>
            {
                lookups.push(MessageLookup {
                    probe_index,
                    result,
                    queue_offset: offset,
                    log_offset: entry.physic_offset,
                });
            }
            Ok(IndexMatch { result, first_match: None }) if result.reached_offset > probes[probe_index].from => {
                results[probe_index] = ProbeResult::Read(result)
            }
            Ok(_) => {}
            Err(error) => results[probe_index] = classify_error(&probes[probe_index], error),
        }
    }

    let lookups = &lookups;
    let views = masters.iter().map(|(name, master)| async move {
        let local_lookups = Vec::from_iter(lookups.iter().filter(|lookup| is_on_master(name, lookup.probe_index)));
        let locations = Vec::from_iter(
            local_lookups.iter().map(|lookup| (&*probes[lookup.probe_index].partition_id.topic, lookup.log_offset)),
        );
        local_lookups.into_iter().zip(master.view_messages(&locations).await.unwrap_or_default())
    });
    for (lookup, stored) in join_all(Vec::from_iter(views)).await.into_iter().flatten() {
        results[lookup.probe_index] = match stored {
            Ok(stored) => {
                let first_message = Some(build_message(lookup.queue_offset, &stored));
                ProbeResult::Read(ProbeRead { first_message, ..lookup.result.clone() })
            }
            Err(error) => classify_error(&probes[lookup.probe_index], error),
        };
    }
    results
}

fn search_index(probe: &Probe, entries: &[IndexEntry]) -> IndexMatch {
    // A `tags_code` outside the `i32` range points into the extended index, so the tag is unknown and counts as a
    // match.
    let is_match = |entry: &IndexEntry| {
        probe
            .tags
            .as_ref()
            .is_none_or(|tags| tags.contains(&entry.tags_code) || i32::try_from(entry.tags_code).is_err())
    };
    let iter_entries = || (probe.from..probe.until).zip(entries.iter().copied());
    let iter_matches = || iter_entries().filter(|(_, entry)| is_match(entry));
    let next_offset = probe.from + iter_entries().count() as i64;
    IndexMatch {
        result: ProbeRead {
            reached_offset: next_offset,
            deliverable_count: iter_matches().count() as u64,
            first_message: None,
        },
        first_match: iter_matches().next(),
    }
}

fn build_message(offset: i64, stored: &StoredMessage) -> MessageRef {
    MessageRef {
        offset,
        time: Timestamp::from_millisecond(stored.stored_at).ok(),
        key: stored.get_property("KEYS").map(format_key),
        id: Some(format_key(stored.get_property("UNIQ_KEY").unwrap_or(stored.format_offset_id().as_bytes()))),
    }
}

fn classify_error(probe: &Probe, error: Error) -> ProbeResult {
    match error {
        Error::Denied(_) => {
            ProbeResult::Denied(format!("this account needs Get on topic {}", probe.partition_id.topic).into())
        }
        _ => ProbeResult::Deferred,
    }
}
