//! A transaction that is cancelled at any point, as when a lease is lost, leaves no open transaction in the pool.

use std::{future::poll_fn, path::Path, task::Poll};

use mqwarden_lab::databases::Database;
use mqwarden_store::{Location, Store};

use crate::support::*;

const MAX_POLL_COUNT: usize = 4;
/// The statement that a poll count interrupts varies with timing.
const ROUND_COUNT: usize = 40;
/// The pool size, so that the cancelled transaction's connection is reused.
const WRITE_COUNT: usize = 6;

/// Drops `future` when it has been polled `poll_count` times.
async fn cancel_after_polls(future: impl Future, poll_count: usize) {
    let mut future = Box::pin(future);
    let mut remaining_count = poll_count;
    let poll = poll_fn(|context| {
        remaining_count -= 1;
        if future.as_mut().poll(context).is_ready() || remaining_count == 0 { Poll::Ready(()) } else { Poll::Pending }
    });
    poll.await;
}

fn assert_later_writes_commit(database: Database) {
    let name = make_unique_name("cancel");
    let location = Location::parse(&database.create(&name).unwrap(), Path::new(".")).unwrap();
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let store = Store::open(&location).await.unwrap();
        for round in 1..=ROUND_COUNT {
            cancel_after_polls(store.update_rate_limit("budget", |_, _| ()), round % MAX_POLL_COUNT + 1).await;
            for index in 0..WRITE_COUNT {
                store.mark_first_occurrence(&format!("write {round} {index}")).await.unwrap();
            }
            let query = "SELECT COUNT(*) FROM mqwarden_values WHERE name LIKE 'write %'";
            assert_eq!(database.run_sql(Some(&name), query).unwrap(), (round * WRITE_COUNT).to_string());
        }
    });
}

#[test]
fn later_writes_commit_on_mysql() {
    assert_later_writes_commit(get_lab().mysql);
}

#[test]
fn later_writes_commit_on_postgres() {
    assert_later_writes_commit(get_lab().postgres);
}
