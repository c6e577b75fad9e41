//! The steps of a vision tower. Each runs on all of one picture's patches.

use terrace_format::Formats;

use super::Dense;
use crate::Operand::{self, Multiply, Read, Weight, Write};
use crate::steps::steps;
use crate::{ValueId, Vector};

steps!(TowerStep: Patches, Positions, LayerNorm, Linear, FullAttention);

/// Each patch's pixels as `(pixel / 255 - mean) / deviation`: the red ones row by row, then the green and the blue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Patches {
    pub mean: [f32; 3],
    pub deviation: [f32; 3],
    pub out: ValueId,
}

/// Each patch's position embedding: a square table, stretched over the picture by bilinear interpolation so that their
/// corners meet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Positions {
    /// `side` rows of `side` embeddings.
    pub table: Vector,
    pub side: usize,
    pub out: ValueId,
}

/// `(x - mean(x)) / sqrt(variance(x) + epsilon) * weights + bias`, for each patch. If `out` has a row for each token,
/// that row is its patches' results, end to end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerNorm {
    pub input: ValueId,
    pub weights: Vector,
    pub bias: Vector,
    pub epsilon: f32,
    pub out: ValueId,
}

/// `matrix * input + bias`, and then the epilogue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Linear {
    pub input: ValueId,
    pub matrix: Dense,
    pub bias: Vector,
    pub epilogue: Epilogue,
    pub out: ValueId,
}

/// What becomes of a product's result x.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Epilogue {
    None,
    /// It is added to what `out` holds.
    Add,
    /// `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3)))`
    GeluTanh,
    /// `x / 2 * (1 + erf(x / sqrt(2)))`
    GeluErf,
}

/// Rotates each head of Q and K, and gives each query `softmax(q . keys / sqrt(head_size)) * values` over all patches.
///
/// RoPE pairs the values i and i + head_size / 2. The first half of the pairs turn by the patch's row, and the others
/// by its column, both times the `frequencies`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FullAttention {
    /// All heads of Q, then of K, then of V.
    pub qkv: ValueId,
    pub heads: usize,
    pub frequencies: Vector,
    pub out: ValueId,
}

impl Patches {
    fn operands(&self) -> Vec<Operand> {
        vec![Write(self.out)]
    }
}

impl Positions {
    fn operands(&self) -> Vec<Operand> {
        vec![Weight(self.table.id), Write(self.out)]
    }
}

impl LayerNorm {
    fn operands(&self) -> Vec<Operand> {
        vec![Read(self.input), Weight(self.weights.id), Weight(self.bias.id), Write(self.out)]
    }
}

impl Linear {
    fn operands(&self) -> Vec<Operand> {
        let (input, matrix) = (Multiply(self.input, Formats::FLOATS), Weight(self.matrix.id));
        let mut operands = vec![input, matrix, Weight(self.bias.id), Write(self.out)];
        operands.extend((self.epilogue == Epilogue::Add).then_some(Read(self.out)));
        operands
    }
}

impl FullAttention {
    /// A card holds a tile of keys and values in shared memory.
    pub const MOST_HEAD_VALUES: usize = 80;

    /// A multiple of 8.
    pub fn head_size(&self) -> usize {
        4 * self.frequencies.len
    }

    fn operands(&self) -> Vec<Operand> {
        vec![Read(self.qkv), Weight(self.frequencies.id), Write(self.out)]
    }
}
