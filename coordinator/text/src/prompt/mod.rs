//! A conversation becomes a prompt: its messages are escaped, fitted to what the model's template can show, and
//! rendered.

mod dialect;
mod effort;
mod fit;
mod format;
mod history;
pub(crate) mod picture;
mod renderer;

pub(crate) use dialect::Dialect;
pub use format::{ChatFormat, Encoded, Prompt};
