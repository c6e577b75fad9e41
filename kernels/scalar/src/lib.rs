//! Weight and activation formats, and the plain reference for the arithmetic of `docs/numerics.md`.
//!
//! Every faster kernel must give the bits that [`product`] and [`expert`] give.

mod activation;
pub mod cases;
pub mod codebooks;
mod decode;
mod layout;
mod reference;
mod types;

pub use activation::{Block, Formats, exp, quantize, swiglu};
pub use decode::{dequantize, quantize_q8_0};
pub use layout::{ExpertLayout, Shape, TILE_ROWS, tile};
pub use reference::{expert, product};
pub use types::{TensorType, ggml_type_name};

/// Values that share an activation scale. A row's length is a multiple of it.
pub const GROUP_VALUES: usize = 32;

/// A row is summed in segments of this many values, each from zero.
pub const SEGMENT_VALUES: usize = 256;

/// Which two values of a head the rotary embedding turns together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// Pair `i` is values `2i` and `2i + 1`.
    Adjacent,
    /// Pair `i` is values `i` and `i + rotary / 2`.
    Halves,
}
