//! Decides what every window holds, judges what comes back, and carries requests across lost workers.
//!
//! There is no I/O here: events and time go in, actions come out. `docs/scheduling.md` describes the rules.

mod blame;
mod draft;
mod events;
mod meter;
mod pages;
mod parking;
mod pipeline;
mod plan;
mod requests;
mod sampler;
mod scheduler;
mod sequence;
mod settings;
mod states;
#[cfg(test)]
mod tests;

pub use events::{Action, Event, Prediction, RequestId, WindowRecord};
pub use scheduler::Scheduler;
pub use settings::Settings;
