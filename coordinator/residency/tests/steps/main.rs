//! Residency, step by step. `terrace-simulator` tries the interleavings.

mod adapt;
mod loss;
mod plan;
mod profile;
mod rig;
