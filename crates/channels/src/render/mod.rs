//! Renders a notification as a subject and a body, with the default text or the user's templates.

mod message;
mod record;
mod renderer;
mod template;
#[cfg(test)]
mod tests;

pub use message::{Category, Link, RenderedMessage};
pub(crate) use record::NotificationRecord;
pub use renderer::Renderer;
pub use template::Templates;
