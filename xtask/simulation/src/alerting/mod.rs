//! Runs the product's tracker, verdicts, incidents, notifications and restart policy through seeded fault schedules.
//! The brokers and the consumers are simulated, and saved state goes through its real serialization.

mod checks;
mod group;
mod monitor;
mod restarts;
mod rules;
mod scan;
mod schedule;
mod world;

use anyhow::Result;
use fastrand::Rng;
use schedule::Schedule;
use world::World;

pub fn run_schedule(seed: u64, prints_events: bool) -> Result<()> {
    let mut rng = Rng::with_seed(seed);
    let schedule = Schedule::generate(&mut rng);
    if prints_events {
        println!("{:#?}", schedule.settings);
    }
    let mut world = World::new(schedule.settings, rng, prints_events);
    schedule.steps.iter().try_for_each(|step| world.run_step(step))?;
    world.check_recovery()
}
