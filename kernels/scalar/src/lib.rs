//! The plain reference for every step, and the cases that each device is checked against it on.
//!
//! [`product`] and [`expert`] fix their results to the bit. The other steps are textbook formulas in f64, over a whole
//! sequence at once: no windows, pages or caches.

pub mod cases;
mod compare;
mod product;
mod steps;
mod weights;

pub use compare::{assert_close, assert_same_bits};
pub use product::{expert, product};
pub use steps::{Prompt, Reference, encode};
pub use weights::{WeightData, Weights};

#[cfg(test)]
mod tests;
