//! Cases for a vision tower's steps. Each is a small tower with made-up weights, and pictures of several shapes.

use terrace_format::random::random_values;
use terrace_format::to_halves;
use terrace_ids::Grid;
use terrace_program::tower::{Dense, Epilogue, Tower};
use terrace_program::{ValueId, Vector};

use super::maker::ROUNDING;

/// For results whose products' operands are rounded to f16.
const HALVES: f32 = 1e-2;

pub struct TowerCase {
    pub name: String,
    pub tower: Tower,
    /// By `WeightId`.
    pub weights: Vec<Vec<f32>>,
    /// All weights, as a device takes them.
    pub bytes: Vec<u8>,
}

impl TowerCase {
    /// From one token to more than the kernels' tiles have, and no multiple of any.
    pub const GRIDS: [Grid; 3] =
        [Grid { rows: 1, columns: 1 }, Grid { rows: 7, columns: 3 }, Grid { rows: 4, columns: 33 }];

    /// For [`assert_close`](crate::assert_close).
    pub fn tolerance(&self) -> f32 {
        if self.tower.planes == 2 { 5.0 * ROUNDING } else { HALVES }
    }

    pub fn pixels(&self, grid: Grid) -> Vec<u8> {
        let values = random_values(self.tower.pixel_bytes(grid.tokens()), grid.tokens() as u64);
        values.into_iter().map(|value| (128.0 + 80.0 * value) as u8).collect()
    }

    fn new(name: &str, patch_pixels: usize, planes: usize) -> Self {
        let (name, tower) = (format!("{name}, in {planes} planes"), Tower::new(patch_pixels, planes));
        Self { name, tower, weights: Vec::new(), bytes: Vec::new() }
    }

    fn random(&self, count: usize, deviation: f32) -> Vec<f32> {
        random_values(count, self.weights.len() as u64).into_iter().map(|value| value * deviation).collect()
    }

    /// Keeps the values of the weight that was added last, and lets `write` put them in its bytes.
    fn keep(&mut self, values: Vec<f32>, write: impl FnOnce(&[f32], &mut [u8])) {
        self.bytes.resize(self.tower.weight_bytes(), 0);
        write(&values, &mut self.bytes[self.tower.weights[self.weights.len()].clone()]);
        self.weights.push(values);
    }

    fn vector(&mut self, len: usize) -> Vector {
        let vector = self.tower.vector(len);
        self.keep(self.random(len, 1.0), |values, bytes| bytes.copy_from_slice(bytemuck::cast_slice(values)));
        vector
    }

    /// A matrix and a bias for this input.
    fn affine(&mut self, input: ValueId, rows: usize) -> (Dense, Vector) {
        let matrix = self.tower.matrix(rows, self.tower.width(input));
        self.keep(self.random(rows * matrix.cols, (matrix.cols as f32).sqrt().recip()), to_halves);
        (matrix, self.vector(rows))
    }

    fn linear(&mut self, input: ValueId, rows: usize, epilogue: Epilogue) -> ValueId {
        let affine = self.affine(input, rows);
        self.tower.linear(input, affine, epilogue)
    }

    fn patches(&mut self) -> ValueId {
        self.tower.patches([0.4, 0.5, 0.6], [0.25, 0.3, 0.35])
    }

    /// The patches' embeddings, added to their positions'.
    fn residual(&mut self, width: usize) -> ValueId {
        let (patches, table) = (self.patches(), self.vector(5 * 5 * width));
        let (residual, affine) = (self.tower.positions(table, 5), self.affine(patches, width));
        self.tower.add_linear(residual, patches, affine);
        residual
    }

    /// Its epsilon is large enough to matter.
    fn layer_norm(&mut self, input: ValueId, joins: bool) -> ValueId {
        let vectors = [(); 2].map(|()| self.vector(self.tower.width(input)));
        self.tower.layer_norm(input, vectors, 0.3, joins)
    }

    fn attention(&mut self, input: ValueId, heads: usize, head_size: usize) -> ValueId {
        let qkv = self.linear(input, 3 * heads * head_size, Epilogue::None);
        let frequencies = self.vector(head_size / 4);
        let mixed = self.tower.attention(qkv, frequencies);
        self.linear(mixed, 32, Epilogue::None)
    }
}

pub fn cases() -> Vec<TowerCase> {
    let mut cases = Vec::new();
    for planes in [2, 1] {
        let mut case = |name: &str, patch_pixels, build: &dyn Fn(&mut TowerCase) -> ValueId| {
            let mut case = TowerCase::new(name, patch_pixels, planes);
            assert_eq!(build(&mut case), case.tower.result());
            cases.push(case);
        };
        case("patches and positions", 16, &|case| case.residual(32));
        case("a feed-forward network", 8, &|case| {
            let residual = case.residual(96);
            let normalized = case.layer_norm(residual, false);
            let hidden = case.linear(normalized, 288, Epilogue::GeluTanh);
            case.linear(hidden, 32, Epilogue::None)
        });
        case("a merger", 8, &|case| {
            let residual = case.residual(32);
            let joined = case.layer_norm(residual, true);
            let hidden = case.linear(joined, 128, Epilogue::GeluErf);
            case.linear(hidden, 160, Epilogue::None)
        });
        for (heads, head_size) in [(4, 72), (2, 16)] {
            case(&format!("attention with heads of {head_size}"), 8, &|case| {
                let patches = case.patches();
                case.attention(patches, heads, head_size)
            });
        }
    }
    cases
}
