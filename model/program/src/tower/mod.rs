//! A vision tower as data: the program that turns a picture's pixels into the embeddings of its tokens.
//!
//! A picture is cut into square *patches*, and a token stands for two by two of them. Patches are numbered token by
//! token, and within a token row by row.

mod steps;

use std::ops::Range;

use terrace_format::GROUP_VALUES;
use terrace_ids::Grid;

pub use self::steps::{Epilogue, FullAttention, LayerNorm, Linear, Patches, Positions, TowerStep};
use crate::passes::{Group, ScratchPlan, WEIGHT_ALIGN_BYTES};
use crate::{Operand, ValueId, Vector, WeightId};

pub const TOKEN_PATCHES: usize = 4;

/// A patch's row and column in its picture.
#[inline]
pub fn patch_place(grid: Grid, patch: usize) -> [usize; 2] {
    let token = patch / TOKEN_PATCHES;
    [token / grid.columns * 2 + patch / 2 % 2, token % grid.columns * 2 + patch % 2]
}

/// A matrix of f16, row by row, in each of the tower's planes. Both its sizes are multiples of 32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dense {
    pub id: WeightId,
    pub rows: usize,
    pub cols: usize,
}

/// What one step leaves for later ones.
#[derive(Clone, Copy, Debug)]
pub struct TowerValue {
    /// A multiple of 32.
    pub width: usize,
    /// 1, or `TOKEN_PATCHES` if it has a row for each patch.
    pub rows_per_token: usize,
    /// A `Linear` step reads it, and then no other does.
    pub is_multiplied: bool,
}

#[derive(Clone, Debug)]
pub struct Tower {
    /// A patch's side.
    pub patch_pixels: usize,
    /// 1 if the operands of products may be rounded to f16. With 2, each is the sum of two f16 numbers.
    pub planes: usize,
    /// By `WeightId`: its place among the weights' bytes.
    pub weights: Vec<Range<usize>>,
    pub values: Vec<TowerValue>,
    /// The last one writes the result.
    pub steps: Vec<TowerStep>,
}

impl Tower {
    pub fn new(patch_pixels: usize, planes: usize) -> Self {
        Self { patch_pixels, planes, weights: Vec::new(), values: Vec::new(), steps: Vec::new() }
    }

    /// The side of the square that a token stands for.
    pub fn token_pixels(&self) -> usize {
        2 * self.patch_pixels
    }

    /// A picture comes as rows of RGB bytes.
    pub fn pixel_bytes(&self, tokens: usize) -> usize {
        3 * tokens * self.token_pixels().pow(2)
    }

    pub fn weight_bytes(&self) -> usize {
        self.weights.last().map_or(0, |last| last.end)
    }

    pub fn result(&self) -> ValueId {
        let operands = self.steps.last().expect("a tower has steps").operands();
        operands.into_iter().find_map(Operand::value_written).expect("every step writes")
    }

    pub fn width(&self, value: ValueId) -> usize {
        self.values[value.0].width
    }

    pub fn rows(&self, value: ValueId, tokens: usize) -> usize {
        tokens * self.values[value.0].rows_per_token
    }

    /// Lays out the values, and a workspace for each step.
    pub fn plan(
        &self,
        value_bytes: impl Fn(ValueId) -> usize,
        workspace_bytes: impl Fn(&TowerStep) -> usize,
    ) -> ScratchPlan {
        let group =
            |step| Group { steps: std::slice::from_ref(step), workspace_bytes: workspace_bytes(step) };
        ScratchPlan::new(&Vec::from_iter(self.steps.iter().map(group)), None, value_bytes)
    }
}

/// Building a tower. A step's weights are added just before it, so that a card can fetch them in one piece.
impl Tower {
    fn weight(&mut self, bytes: usize) -> WeightId {
        let start = self.weight_bytes().next_multiple_of(WEIGHT_ALIGN_BYTES);
        self.weights.push(start..start + bytes);
        WeightId(self.weights.len() - 1)
    }

    pub fn vector(&mut self, len: usize) -> Vector {
        Vector { id: self.weight(len * size_of::<f32>()), len }
    }

    pub fn matrix(&mut self, rows: usize, cols: usize) -> Dense {
        Dense { id: self.weight(self.planes * rows * cols * size_of::<u16>()), rows, cols }
    }

    fn value(&mut self, width: usize, rows_per_token: usize) -> ValueId {
        assert!(width.is_multiple_of(GROUP_VALUES), "a tower has a value of width {width}");
        self.values.push(TowerValue { width, rows_per_token, is_multiplied: false });
        ValueId(self.values.len() - 1)
    }

    pub fn patches(&mut self, mean: [f32; 3], deviation: [f32; 3]) -> ValueId {
        let out = self.value(3 * self.patch_pixels.pow(2), TOKEN_PATCHES);
        self.steps.push(Patches { mean, deviation, out }.into());
        out
    }

    pub fn positions(&mut self, table: Vector, side: usize) -> ValueId {
        let out = self.value(table.len / side.pow(2), TOKEN_PATCHES);
        self.steps.push(Positions { table, side, out }.into());
        out
    }

    /// With `joins`, the result has a row for each token.
    pub fn layer_norm(
        &mut self,
        input: ValueId,
        [weights, bias]: [Vector; 2],
        epsilon: f32,
        joins: bool,
    ) -> ValueId {
        let rows_per_token = if joins { 1 } else { TOKEN_PATCHES };
        let out = self.value(self.width(input) * TOKEN_PATCHES / rows_per_token, rows_per_token);
        self.steps.push(LayerNorm { input, weights, bias, epsilon, out }.into());
        out
    }

    pub fn linear(&mut self, input: ValueId, (matrix, bias): (Dense, Vector), epilogue: Epilogue) -> ValueId {
        let out = self.value(matrix.rows, self.values[input.0].rows_per_token);
        self.push_linear(Linear { input, matrix, bias, epilogue, out });
        out
    }

    pub fn add_linear(&mut self, residual: ValueId, input: ValueId, (matrix, bias): (Dense, Vector)) {
        self.push_linear(Linear { input, matrix, bias, epilogue: Epilogue::Add, out: residual });
    }

    fn push_linear(&mut self, step: Linear) {
        let Linear { input, matrix, bias, out, .. } = step;
        let sizes = [self.width(input), self.width(out), bias.len];
        assert_eq!(sizes, [matrix.cols, matrix.rows, matrix.rows], "the sizes of {step:?}");
        self.values[input.0].is_multiplied = true;
        self.steps.push(step.into());
    }

    pub fn attention(&mut self, qkv: ValueId, frequencies: Vector) -> ValueId {
        let out = self.value(self.width(qkv) / 3, TOKEN_PATCHES);
        let heads = self.width(out) / (4 * frequencies.len);
        self.steps.push(FullAttention { qkv, heads, frequencies, out }.into());
        out
    }
}
