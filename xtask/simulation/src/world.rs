//! One run of a schedule: produces its messages, injects its faults, and waits for the route to finish.

use std::{fmt::Arguments, sync::Arc, time::Duration};

use fastrand::Rng;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use crate::{
    broker::Broker,
    instance::InstanceControl,
    schedule::{Behavior, Fault, FaultKind, MessageSpec, Schedule},
    store::Tables,
    verifier::Verifier,
};

/// After the schedule, one message is produced per interval, because failure attribution requires traffic.
const TRAFFIC_INTERVAL: Duration = Duration::from_secs(5);
/// `FailsOnce` messages need a retry, which interleaves with the retries of the schedule's poison messages.
const TRAFFIC_BEHAVIORS: [Behavior; 4] = [Behavior::Healthy, Behavior::Healthy, Behavior::Healthy, Behavior::FailsOnce];
const LIVENESS_TIMEOUT: Duration = Duration::from_secs(1800);

pub struct World {
    pub schedule: Schedule,
    pub broker: Broker,
    pub tables: Mutex<Tables>,
    pub verifier: Mutex<Verifier>,
    pub rng: Mutex<Rng>,
    started_at: Instant,
    prints_events: bool,
}

impl World {
    pub fn get_time(&self) -> Duration {
        self.started_at.elapsed()
    }

    pub fn log(&self, event: Arguments) {
        if self.prints_events {
            println!("{:9.3} {event}", self.get_time().as_secs_f64());
        }
    }

    pub fn get_active_faults(&self) -> impl Iterator<Item = &Fault> {
        let now = self.get_time();
        self.schedule
            .faults
            .iter()
            .filter(move |fault| (fault.starts_at..fault.starts_at + fault.duration).contains(&now))
    }

    /// Sleeps for the latency of one network call.
    pub async fn sleep_briefly(&self) {
        let milliseconds = self.rng.lock().u64(1..=8);
        sleep(Duration::from_millis(milliseconds)).await;
    }

    fn produce(&self, message: MessageSpec) {
        let message_index = self.verifier.lock().add_message(message);
        self.broker.append(message_index, message.key);
    }

    async fn produce_messages(&self) {
        for message in &self.schedule.messages {
            if message.produced_at > self.get_time() {
                sleep_until(self.started_at + message.produced_at).await;
            }
            self.produce(*message);
        }
    }

    /// Outages need no action here, since the simulated servers read `get_active_faults`.
    async fn inject_fault(self: &Arc<Self>, fault: &Fault, instance: &InstanceControl) {
        sleep_until(self.started_at + fault.starts_at).await;
        self.log(format_args!("{fault:?}"));
        match fault.kind {
            FaultKind::Reload => instance.reload(),
            FaultKind::Crash => instance.crash(self, fault.duration).await,
            FaultKind::Freeze => instance.freeze(self, fault.duration).await,
            FaultKind::Rebalance | FaultKind::BrokerOutage => self.broker.rebalance(),
            FaultKind::Redrive => crate::store::redrive_dead_letters(self),
            _ => {}
        }
    }
}

/// Returns the first violation of an invariant.
pub async fn run(schedule: Schedule, prints_events: bool) -> Result<(), String> {
    let world = &Arc::new(World {
        broker: Broker::default(),
        tables: Mutex::default(),
        verifier: Mutex::default(),
        rng: Mutex::new(Rng::with_seed(schedule.seed)),
        started_at: Instant::now(),
        prints_events,
        schedule,
    });
    let instances =
        Vec::from_iter((0..world.schedule.instance_count).map(|index| InstanceControl::start(world, index)));
    let faults = world.schedule.faults.iter().map(|fault| world.inject_fault(fault, &instances[fault.instance_index]));
    tokio::join!(biased; world.produce_messages(), join_all(faults));
    sleep_until(world.started_at + world.schedule.get_end_time()).await;
    let deadline = world.get_time() + LIVENESS_TIMEOUT;
    let mut behaviors = TRAFFIC_BEHAVIORS.into_iter().cycle();
    loop {
        sleep(TRAFFIC_INTERVAL).await;
        if instances.iter().any(InstanceControl::has_panicked) {
            return Err("an instance panicked".into());
        }
        let verifier = world.verifier.lock();
        verifier.check_safety()?;
        match verifier.check_completion(world) {
            Ok(()) => return verifier.check_totals(&world.schedule),
            Err(violation) if world.get_time() >= deadline => return Err(violation),
            Err(_) => drop(verifier),
        }
        let behavior = behaviors.next().expect("a cycle has no end");
        world.produce(MessageSpec { key: None, size: 1, behavior, produced_at: world.get_time() });
    }
}
