//! Who gets which layers, cores and memory. A plan is made once, so a restarted worker is like the first.

mod cores;
mod layout;
mod memory;

pub use layout::{Layout, Opened};
pub use memory::{MemoryPlan, Room};

#[cfg(test)]
mod tests;
