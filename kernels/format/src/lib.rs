//! The storage formats of weights, activations and the KV cache, as `docs/numerics.md` defines them.

mod activation;
pub mod codebooks;
mod decode;
mod halves;
mod layout;
pub mod random;
mod types;

pub use activation::{Activation, Block, Formats, exp, quantize, swiglu};
pub use decode::{Group, dequantize, dequantize_rows, groups, quantize_q8_0};
pub use halves::to_halves;
pub use layout::{ExpertLayout, Shape, TILE_ROWS, tile};
pub use types::{TensorType, ggml_type_name};

/// Values that share an activation scale. A row's length is a multiple of it.
pub const GROUP_VALUES: usize = 32;

/// A row is summed in segments of this many values, each from zero.
pub const SEGMENT_VALUES: usize = 256;

/// Which two values of a head RoPE rotates together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// Pair `i` is values `2i` and `2i + 1`.
    Adjacent,
    /// Pair `i` is values `i` and `i + pairs`.
    Halves,
}

/// How the KV cache stores a key or a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum KvType {
    F32,
    F16,
    /// Integers within ±127, and one scale for each position and head.
    Int8,
}

impl KvType {
    pub const ALL: [Self; 3] = [Self::F32, Self::F16, Self::Int8];

    /// The bytes of one head's key, or value, at one position.
    pub fn head_bytes(self, head_size: usize) -> usize {
        match self {
            Self::F32 => 4 * head_size,
            Self::F16 => 2 * head_size,
            Self::Int8 => head_size + 4,
        }
    }
}
