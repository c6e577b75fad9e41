//! A model's forward pass as data.
//!
//! An architecture's file fills a [`Builder`], which gives a [`Program`]: [`Tables`] of weights, expert banks,
//! caches and values, and plain lists of [`Step`]s that name them. What a stage uploads, how much memory it needs
//! and which steps it fuses are all worked out from those lists, in [`passes`]. A device only carries steps out.
//! A vision [`tower`] is a further program, with steps of its own.

mod batch;
mod builder;
mod operand;
pub mod passes;
mod program;
pub mod steps;
mod tables;
pub mod tower;

pub use batch::{Batch, OutputRow, RotaryPosition, Sequence, WindowLimits};
pub use builder::Builder;
pub use operand::{HasOperands, Operand};
pub use program::{PassKind, Program, StageProgram};
pub use steps::Step;
pub use tables::*;

#[cfg(test)]
mod tests;
