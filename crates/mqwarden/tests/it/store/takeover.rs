//! A lease holder that is suspended with several writes in flight delays the takeover by only one lease TTL.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use futures::future::join_all;
use mqwarden_lab::databases::Database;
use mqwarden_store::{LEASE_TTL, Location, Store};
use tokio::time::{sleep, timeout};

use crate::support::*;

const WRITER_COUNT: usize = 3;

fn assert_takeover_takes_one_lease_time(database: Database) {
    let location = Location::parse(&database.create(&make_unique_name("takeover")).unwrap(), Path::new(".")).unwrap();
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let store = Store::open(&location).await.unwrap();
        let lease = store.acquire_lease("task").await.unwrap().unwrap();
        let write_forever = async || {
            loop {
                store.save_checkpoint(&lease, &"state", &"report").await.unwrap();
            }
        };
        // A future that is neither polled nor dropped keeps its transaction open, as a suspended process does.
        let mut writers = Box::pin(join_all((0..WRITER_COUNT).map(|_| write_forever())));
        timeout(Duration::from_secs(1), &mut writers).await.unwrap_err();
        let suspended_at = Instant::now();
        loop {
            if let Ok(Some(_)) = store.acquire_lease("task").await {
                break;
            }
            assert!(suspended_at.elapsed() < LEASE_TTL * 2, "the lease was not released");
            sleep(POLL_INTERVAL).await;
        }
        assert!(suspended_at.elapsed() < LEASE_TTL * 2 - Duration::from_secs(1), "{:?}", suspended_at.elapsed());
    });
}

#[test]
fn takeover_takes_one_lease_time_on_mysql() {
    assert_takeover_takes_one_lease_time(get_lab().mysql);
}

#[test]
fn takeover_takes_one_lease_time_on_postgres() {
    assert_takeover_takes_one_lease_time(get_lab().postgres);
}
