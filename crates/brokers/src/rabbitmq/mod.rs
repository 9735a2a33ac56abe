//! The RabbitMQ adapter.

pub mod admin;
mod amqp;
mod api;
mod congestion;
pub mod content;
mod dead_letters;
mod deliveries;
mod durability;
pub mod endpoint;
mod frames;
pub mod holding_channel;
mod limits;
mod nodes;
mod prefetch;
pub mod produce;
mod properties;
mod queue;
pub mod queue_reader;
mod retention;
pub mod scan;
pub mod session;
mod standby;
pub mod subscribe;
mod table;
pub mod takeover;
mod topology;
pub mod vhost_queues;
