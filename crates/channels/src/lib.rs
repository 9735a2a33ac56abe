//! Renders notifications and sends them by email, chat or webhook. A channel makes one attempt and classifies its
//! result; the delivery loop retries.

pub mod alertmanager;
mod channel;
mod digest;
pub mod dingtalk;
pub mod email;
pub mod feishu;
mod http;
mod markup;
mod outbound;
pub mod pagerduty;
mod queue_name;
mod rate_limit;
pub mod render;
mod response;
mod settings;
pub mod slack;
pub mod teams;
pub mod webhook;
pub mod wecom;

pub use channel::Channel;
pub use http::Endpoint;
pub use outbound::{OutboundNotification, SendResult};
pub use queue_name::QueueName;
pub use rate_limit::{Admission, SlidingWindowLimiter};
pub use settings::ChannelSettings;
