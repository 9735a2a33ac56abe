//! Writes 30 days of synthetic history for `group-0` to `group-N`, for `cargo xtask bench console`.
//! The values are random, so they do not compress.

use anyhow::Context;
use jiff::Timestamp;
use mqwarden_core::{
    Name,
    history::{Point, TIERS},
    verdict::Verdict,
};
use mqwarden_server::HistoryRecorder;
use mqwarden_store::{Location, Store};

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let [_, file, cluster, count] = &Vec::from_iter(std::env::args())[..] else {
        anyhow::bail!("usage: fill_history FILE CLUSTER GROUP_COUNT")
    };
    let groups = Vec::from_iter((0..count.parse()?).map(|n: u32| Name::from(format!("group-{n}"))));
    let store = Store::open(&Location::Sqlite(file.into())).await?;
    let lease = store.acquire_lease("fill").await?.context("another process holds the lease `fill`")?;
    let mut recorder = HistoryRecorder::default();
    let now = Timestamp::now().as_second();
    let mut random_state = 1u64;
    for (tier, settings) in TIERS.iter().enumerate() {
        for step in (now - settings.retention_seconds) / settings.step_seconds..now / settings.step_seconds {
            for group in &groups {
                random_state = random_state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
                let lag = random_state >> 36;
                let rate = (random_state >> 44) as f32 / 100.0;
                let age_seconds = Some((random_state >> 44) as u32);
                let scans = (settings.step_seconds / 10) as u16;
                let point = Point {
                    verdict: Verdict::Ok,
                    lag: Some(lag),
                    age_seconds,
                    consume_rate: Some(rate),
                    produce_rate: Some(rate),
                    scan_count: scans,
                };
                recorder.add_point(tier, group, Timestamp::from_second(step * settings.step_seconds)?, point);
            }
            if step % 120 == 119 {
                recorder.flush_tier(&store, &lease, cluster, tier).await?;
            }
        }
        recorder.flush_tier(&store, &lease, cluster, tier).await?;
    }
    store.close().await;
    Ok(())
}
