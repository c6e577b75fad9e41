//! A vision tower as a card runs it. The card holds its weights only as they are needed: the steps are cut into
//! *parts*, and one part's weights arrive while the part before runs.

use std::collections::HashSet;
use std::ops::Range;

use terrace_ids::Grid;
use terrace_program::passes::{ScratchPlan, WEIGHT_ALIGN_BYTES};
use terrace_program::tower::{Epilogue, FullAttention, Linear, TOKEN_PATCHES, Tower, TowerStep};
use terrace_program::{Operand, ValueId, WeightId};

use crate::shared::shared;
use crate::unit::{Source, device_files};
use crate::{Launch, Ptr, Unit};

shared! {
    constants {
        LINEAR_TILE = 128;
        TILE_QUERIES = 128;
        ADD = Epilogue::Add as usize;
        GELU_TANH = Epilogue::GeluTanh as usize;
        GELU_ERF = Epilogue::GeluErf as usize;
    }

    /// Values as f16. A second plane starts `plane` values after the first.
    struct Halves {
        values: Ptr<u16>,
        plane: u64,
    }

    struct PatchesArgs {
        pixels: Ptr<u8>,
        out: Halves,
        /// Of tokens, in the picture.
        columns: u32,
        side: u32,
        mean: [f32; 3],
        deviation: [f32; 3],
    }

    struct PositionsArgs {
        table: Ptr<f32>,
        out: Ptr<f32>,
        rows: u32,
        columns: u32,
        side: u32,
        width: u32,
    }

    struct LayerNormArgs {
        input: Ptr<f32>,
        weights: Ptr<f32>,
        bias: Ptr<f32>,
        out: Halves,
        width: u32,
        epsilon: f32,
    }

    struct LinearArgs {
        input: Halves,
        matrix: Halves,
        bias: Ptr<f32>,
        /// The result goes to the floats, or if they are null to the halves.
        floats: Ptr<f32>,
        halves: Halves,
        rows: u32,
        columns: u32,
        depth: u32,
        epilogue: u32,
    }

    struct FullAttentionArgs {
        qkv: Ptr<f32>,
        frequencies: Ptr<f32>,
        rotated: Halves,
        out: Halves,
        patches: u32,
        columns: u32,
        heads: u32,
    }
}

fn common_unit(tower: &Tower) -> Unit {
    static SOURCE: Source =
        Source { name: "tower", declarations, text: device_files!("mma.cuh", "tower.cuh", "tower.cu") };
    let kernels = &["tower_patches", "tower_positions", "tower_norm", "tower_linear"];
    Unit::new(&SOURCE, kernels, vec![("PLANES", tower.planes)])
}

fn attention_unit(tower: &Tower, step: &FullAttention) -> Unit {
    static SOURCE: Source = Source {
        name: "tower_attention",
        declarations,
        text: device_files!("mma.cuh", "tower.cuh", "tower_attention.cu"),
    };
    Unit::new(
        &SOURCE,
        &["tower_rotate", "tower_attend"],
        vec![("PLANES", tower.planes), ("HEAD", step.head_size())],
    )
}

/// The values in one plane of attention's rotated heads.
fn rotated_values(step: &FullAttention, tokens: usize) -> usize {
    3 * step.heads * TOKEN_PATCHES * tokens * step.head_size().next_multiple_of(16)
}

/// Consecutive steps, and the bytes of their weights.
struct Part {
    steps: Range<usize>,
    weights: Range<usize>,
}

/// No part has more weights than the largest step.
fn parts(tower: &Tower) -> Vec<Part> {
    let mut end = 0;
    let alone = |(at, step): (usize, &TowerStep)| {
        let start = end;
        for operand in step.operands() {
            if let Operand::Weight(id) = operand {
                assert!(tower.weights[id.0].start >= start, "weights lie in the order of their steps");
                end = end.max(tower.weights[id.0].end.next_multiple_of(WEIGHT_ALIGN_BYTES));
            }
        }
        Part { steps: at..at + 1, weights: start..end }
    };
    let mut parts: Vec<_> = tower.steps.iter().enumerate().map(alone).collect();
    let most_bytes = parts.iter().map(|part| part.weights.len()).fold(0, usize::max);
    parts.dedup_by(|next, part| {
        let fits = next.weights.end - part.weights.start <= most_bytes;
        if fits {
            (part.steps.end, part.weights.end) = (next.steps.end, next.weights.end);
        }
        fits
    });
    parts
}

/// Its scratch memory has the values, then two buffers for parts' weights, then the pixels.
pub struct LoweredTower<'a> {
    tower: &'a Tower,
    tokens: usize,
    plan: ScratchPlan,
    parts: Vec<Part>,
}

impl<'a> LoweredTower<'a> {
    /// For pictures of up to this many tokens. It needs no card.
    pub fn new(tower: &'a Tower, tokens: usize) -> Self {
        let value_bytes = |value: ValueId| {
            let bytes = if tower.values[value.0].is_multiplied { 2 * tower.planes } else { 4 };
            bytes * tower.rows(value, tokens) * tower.width(value)
        };
        let workspace_bytes = |step: &TowerStep| match step {
            TowerStep::FullAttention(step) => 2 * tower.planes * rotated_values(step, tokens),
            _ => 0,
        };
        Self { tower, tokens, plan: tower.plan(value_bytes, workspace_bytes), parts: parts(tower) }
    }

    /// What the launches need compiled.
    pub fn units(tower: &Tower) -> HashSet<Unit> {
        let unit = |step: &TowerStep| match step {
            TowerStep::FullAttention(step) => attention_unit(tower, step),
            _ => common_unit(tower),
        };
        tower.steps.iter().map(unit).collect()
    }

    fn buffer_offset(&self, buffer: usize) -> usize {
        let buffer_bytes = self.parts.iter().map(|part| part.weights.len()).fold(0, usize::max);
        self.plan.bytes.next_multiple_of(WEIGHT_ALIGN_BYTES) + buffer * buffer_bytes
    }

    pub fn pixels_offset(&self) -> usize {
        self.buffer_offset(2)
    }

    pub fn scratch_bytes(&self) -> usize {
        self.pixels_offset() + self.tower.pixel_bytes(self.tokens)
    }

    pub fn offset(&self, value: ValueId) -> usize {
        self.plan.range(value).expect("the value has memory").start
    }

    pub fn parts(&self) -> usize {
        self.parts.len()
    }

    /// A part's bytes among the tower's weights, and their offset in the scratch memory.
    pub fn weights(&self, part: usize) -> (Range<usize>, usize) {
        let Range { start, end } = self.parts[part].weights;
        (start..end.min(self.tower.weight_bytes()), self.buffer_offset(part % 2))
    }

    /// Panics if the picture is too large.
    pub fn launches(&self, part: usize, grid: Grid, scratch: Ptr<u8>) -> Vec<Launch> {
        assert!(grid.tokens() <= self.tokens, "the scratch memory is for a smaller picture");
        let lowering = Lowering { lowered: self, part, grid, scratch };
        self.parts[part].steps.clone().flat_map(|step| lowering.step(step)).collect()
    }
}

/// What a part's steps have at hand.
struct Lowering<'a> {
    lowered: &'a LoweredTower<'a>,
    part: usize,
    grid: Grid,
    scratch: Ptr<u8>,
}

impl Lowering<'_> {
    fn weight<T>(&self, id: WeightId) -> Ptr<T> {
        let (bytes, offset) = self.lowered.weights(self.part);
        self.scratch.skip(offset + self.lowered.tower.weights[id.0].start - bytes.start).cast()
    }

    fn floats(&self, value: ValueId) -> Ptr<f32> {
        assert!(!self.lowered.tower.values[value.0].is_multiplied, "{value:?} is held as f16");
        self.scratch.skip(self.lowered.offset(value)).cast()
    }

    fn halves(&self, value: ValueId) -> Halves {
        let tower = self.lowered.tower;
        assert!(tower.values[value.0].is_multiplied, "{value:?} is held as f32");
        let plane = (tower.rows(value, self.grid.tokens()) * tower.width(value)) as u64;
        Halves { values: self.scratch.skip(self.lowered.offset(value)).cast(), plane }
    }

    fn step(&self, index: usize) -> Vec<Launch> {
        let (tower, tokens) = (self.lowered.tower, self.grid.tokens());
        let (unit, patches) = (common_unit(tower), [TOKEN_PATCHES * tokens, 1, 1]);
        let (rows, columns) = (self.grid.rows as u32, self.grid.columns as u32);
        match tower.steps[index] {
            TowerStep::Patches(step) => {
                let args = PatchesArgs {
                    pixels: self.scratch.skip(self.lowered.pixels_offset()),
                    out: self.halves(step.out),
                    columns,
                    side: tower.patch_pixels as u32,
                    mean: step.mean,
                    deviation: step.deviation,
                };
                vec![unit.launch("tower_patches", patches, 128, args)]
            }
            TowerStep::Positions(step) => {
                let (table, out) = (self.weight(step.table.id), self.floats(step.out));
                let (side, width) = (step.side as u32, tower.width(step.out) as u32);
                let args = PositionsArgs { table, out, rows, columns, side, width };
                vec![unit.launch("tower_positions", patches, 128, args)]
            }
            TowerStep::LayerNorm(step) => {
                let args = LayerNormArgs {
                    input: self.floats(step.input),
                    weights: self.weight(step.weights.id),
                    bias: self.weight(step.bias.id),
                    out: self.halves(step.out),
                    width: step.weights.len as u32,
                    epsilon: step.epsilon,
                };
                vec![unit.launch("tower_norm", [tokens, 1, 1], 128, args)]
            }
            TowerStep::Linear(step) => vec![self.linear(step)],
            TowerStep::FullAttention(step) => self.attention(step, self.lowered.plan.workspaces[index].start),
        }
    }

    fn linear(&self, Linear { input, matrix, bias, epilogue, out }: Linear) -> Launch {
        let (tower, rows) = (self.lowered.tower, self.lowered.tower.rows(out, self.grid.tokens()));
        let (floats, halves) = match tower.values[out.0].is_multiplied {
            true => (Ptr::NULL, self.halves(out)),
            false => (self.floats(out), Halves::default()),
        };
        let args = LinearArgs {
            input: self.halves(input),
            matrix: Halves { values: self.weight(matrix.id), plane: (matrix.rows * matrix.cols) as u64 },
            bias: self.weight(bias.id),
            floats,
            halves,
            rows: rows as u32,
            columns: matrix.rows as u32,
            depth: matrix.cols as u32,
            epilogue: epilogue as u32,
        };
        let grid = [matrix.rows.div_ceil(LINEAR_TILE), rows.div_ceil(LINEAR_TILE), 1];
        common_unit(tower).launch("tower_linear", grid, 256, args)
    }

    fn attention(&self, step: FullAttention, workspace: usize) -> Vec<Launch> {
        let (unit, patches) = (attention_unit(self.lowered.tower, &step), TOKEN_PATCHES * self.grid.tokens());
        let plane = rotated_values(&step, self.grid.tokens()) as u64;
        let args = FullAttentionArgs {
            qkv: self.floats(step.qkv),
            frequencies: self.weight(step.frequencies.id),
            rotated: Halves { values: self.scratch.skip(workspace).cast(), plane },
            out: self.halves(step.out),
            patches: patches as u32,
            columns: self.grid.columns as u32,
            heads: step.heads as u32,
        };
        vec![
            unit.launch("tower_rotate", [patches, 1, 1], 256, args),
            unit.launch("tower_attend", [patches.div_ceil(TILE_QUERIES), step.heads, 1], 256, args),
        ]
    }
}
