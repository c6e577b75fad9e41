//! Decides what every window holds, turns its results into tokens, and carries requests across lost workers.
//!
//! There is no I/O here: events and time go in, actions come out. `docs/scheduling.md` describes the rules.

mod blame;
mod checks;
mod draft;
mod embeddings;
mod events;
mod loans;
mod meter;
mod pages;
mod parking;
mod pipeline;
mod plan;
mod request_id;
mod requests;
mod sampler;
mod sampling_job;
mod scheduler;
mod segments;
mod sequence;
mod settings;
mod snapshots;
mod states;
mod tails;
#[cfg(test)]
mod tests;

pub use events::{Action, Event, Prediction, WindowRecord};
pub use loans::PoolLayout;
pub use request_id::RequestId;
pub use sampling_job::{Sampled, SamplingJob};
pub use scheduler::Scheduler;
pub use settings::Settings;
