//! Builds the profiles of `max_producer_idle = "auto"` from the stored history.

use std::time::{Duration, Instant};

use jiff::{Timestamp, tz::TimeZone};
use mqwarden_core::{
    history::TIERS,
    producer::ArrivalProfile,
    track::{ProfileRequest, Tracker},
};
use mqwarden_store::{Result, Store};

/// After this long, the remaining profiles wait for the next scan.
const MAX_LOAD_DURATION: Duration = Duration::from_millis(200);

/// Loads the profiles that `tracker` requests, one shard of the history at a time.
pub async fn load_profiles(store: &Store, cluster: &str, tracker: &mut Tracker, time_zone: &TimeZone) -> Result<()> {
    let now = Timestamp::now();
    let add_shard = |request: ProfileRequest| (Store::get_history_shard(cluster, &request.series), request);
    let mut requests = Vec::from_iter(tracker.list_profile_requests(now).into_iter().map(add_shard));
    requests.sort_by_key(|(shard, _)| *shard);
    let shards = Vec::from_iter(requests.chunk_by(|left, right| left.0 == right.0));
    let started_at = Instant::now();
    for shard in shards {
        let names = Vec::from_iter(shard.iter().map(|(_, request)| &*request.series));
        let read_tier = |tier_index: usize| {
            store.get_histories(cluster, &names, tier_index, TIERS[tier_index].get_retained_steps(now))
        };
        let histories = read_tier(ArrivalProfile::TIER).await?;
        let recent_histories = read_tier(ArrivalProfile::RECENT_TIER).await?;
        for (((_, request), points), recent_points) in shard.iter().zip(histories).zip(recent_histories) {
            tracker.record_profile(request, ArrivalProfile::from_history(&points, &recent_points, time_zone), now);
        }
        if started_at.elapsed() >= MAX_LOAD_DURATION {
            break;
        }
    }
    Ok(())
}
