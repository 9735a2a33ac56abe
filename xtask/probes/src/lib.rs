//! The parts of the probes that have tests.

pub mod idle_producers;
