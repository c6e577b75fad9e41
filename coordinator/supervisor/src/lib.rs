//! The back of the coordinator: it starts the workers, drives the scheduler, and replaces what fails.
//!
//! `plan` decides who gets which layers, cores and memory, and `policy` when a worker is replaced; neither
//! does I/O. `shell` is the one task that carries their decisions out, on the processes in `worker`.

mod handle;
mod machine;
pub mod notify;
mod plan;
mod policy;
mod settings;
mod shell;
mod values;
mod worker;

pub use handle::Supervisor;
pub use machine::Machine;
pub use settings::{Settings, TestSettings};
pub use terrace_scheduler::WindowRecord;
pub use values::{Adapt, AdaptSignal, BadValue, Bytes, CacheSize, Device, Kv, Mtp, PcieFrac, PleIo, Simd};
pub use worker::probe;
