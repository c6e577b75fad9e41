//! Whole-system tests, on real processes. They are one executable, to save link time.
//!
//! Tests with `gpu` in their names need an NVIDIA card, so they are ignored unless asked for:
//! `cargo test --profile quick --test system -- --ignored gpu`.

mod agents_day;
mod api;
mod architectures;
mod bad_input;
mod chaos;
mod chat;
mod chat_template;
mod cli;
pub mod common;
mod crowd;
mod deploy;
mod faults;
mod hub;
mod idle;
mod lifecycle;
mod parking;
mod pictures;
mod pipeline;
mod pool;
mod profiles;
mod protocols;
mod recovery;
mod reference;
mod released;
mod residency;
mod same_bits;
mod soak;
mod speculation;
mod surroundings;
