//! A vision tower's steps, on one whole picture.

use std::collections::HashMap;
use std::f64::consts::{FRAC_2_PI, FRAC_2_SQRT_PI, SQRT_2};

use terrace_ids::Grid;
use terrace_program::tower::{
    Epilogue, FullAttention, LayerNorm, Linear, Patches, Positions, Tower, TowerStep, patch_place,
};
use terrace_program::{ValueId, WeightId};

use super::math::{Row, add_scaled, dot, narrow, softmax, widen};

struct Picture<'a> {
    tower: &'a Tower,
    weights: &'a [Vec<f32>],
    grid: Grid,
    pixels: &'a [u8],
    /// Each value's rows, end to end.
    values: HashMap<ValueId, Row>,
}

/// The tower's result, row after row. The weights go by `WeightId`.
pub fn encode(tower: &Tower, weights: &[Vec<f32>], grid: Grid, pixels: &[u8]) -> Vec<f32> {
    let mut picture = Picture { tower, weights, grid, pixels, values: HashMap::new() };
    for &step in &tower.steps {
        let (out, rows) = match step {
            TowerStep::Patches(step) => (step.out, picture.patches(step)),
            TowerStep::Positions(step) => (step.out, picture.positions(step)),
            TowerStep::LayerNorm(step) => (step.out, picture.layer_norm(step)),
            TowerStep::Linear(step) => (step.out, picture.linear(step)),
            TowerStep::FullAttention(step) => (step.out, picture.attention(step)),
        };
        picture.values.insert(out, rows);
    }
    narrow(&picture.values[&tower.result()])
}

/// By a series whose terms all have one sign.
fn erf(x: f64) -> f64 {
    let x = x.clamp(-6.0, 6.0);
    let terms = (1..200).scan(x, |term, n| {
        *term *= 2.0 * x * x / f64::from(2 * n + 1);
        Some(*term)
    });
    FRAC_2_SQRT_PI * (-x * x).exp() * (x + terms.sum::<f64>())
}

impl Picture<'_> {
    fn weight(&self, id: WeightId) -> Row {
        widen(&self.weights[id.0])
    }

    fn rows(&self, value: ValueId) -> impl Iterator<Item = &[f64]> {
        self.values[&value].chunks(self.tower.width(value))
    }

    fn places(&self) -> impl Iterator<Item = [usize; 2]> {
        (0..4 * self.grid.tokens()).map(|patch| patch_place(self.grid, patch))
    }

    fn patches(&self, Patches { mean, deviation, .. }: Patches) -> Row {
        let (side, mut all) = (self.tower.patch_pixels, Row::new());
        for [row, column] in self.places() {
            for channel in 0..3 {
                for y in row * side..(row + 1) * side {
                    all.extend((column * side..(column + 1) * side).map(|x| {
                        let pixel = self.pixels[3 * (y * 2 * self.grid.columns * side + x) + channel];
                        (f64::from(pixel) / 255.0 - f64::from(mean[channel])) / f64::from(deviation[channel])
                    }));
                }
            }
        }
        all
    }

    fn positions(&self, Positions { table, side, out }: Positions) -> Row {
        let table = self.weight(table.id);
        let share = |entry: usize, patch: usize, tokens: usize| {
            let place = (patch * (side - 1)) as f64 / (2 * tokens - 1) as f64;
            (1.0 - (place - entry as f64).abs()).max(0.0)
        };
        let embedding = |[row, column]: [usize; 2]| {
            let mut sum = vec![0.0; self.tower.width(out)];
            for (index, entry) in table.chunks(sum.len()).enumerate() {
                let factor =
                    share(index / side, row, self.grid.rows) * share(index % side, column, self.grid.columns);
                add_scaled(&mut sum, factor, entry);
            }
            sum
        };
        self.places().flat_map(embedding).collect()
    }

    fn layer_norm(&self, LayerNorm { input, weights, bias, epsilon, .. }: LayerNorm) -> Row {
        let (weights, bias) = (self.weight(weights.id), self.weight(bias.id));
        let normalized = |row: &[f64]| {
            let mean = row.iter().sum::<f64>() / row.len() as f64;
            let centred = Row::from_iter(row.iter().map(|x| x - mean));
            let deviation = (dot(&centred, &centred) / row.len() as f64 + f64::from(epsilon)).sqrt();
            Row::from_iter((0..row.len()).map(|at| centred[at] / deviation * weights[at] + bias[at]))
        };
        self.rows(input).flat_map(normalized).collect()
    }

    fn linear(&self, Linear { input, matrix, bias, epilogue, out }: Linear) -> Row {
        let (weights, bias) = (self.weight(matrix.id), self.weight(bias.id));
        let products = self
            .rows(input)
            .flat_map(|x| weights.chunks(matrix.cols).zip(&bias).map(move |(row, bias)| dot(row, x) + bias));
        let finish = |(at, x): (usize, f64)| match epilogue {
            Epilogue::None => x,
            Epilogue::Add => self.values[&out][at] + x,
            Epilogue::GeluTanh => x / 2.0 * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh()),
            Epilogue::GeluErf => x / 2.0 * (1.0 + erf(x / SQRT_2)),
        };
        products.enumerate().map(finish).collect()
    }

    fn attention(&self, step: FullAttention) -> Row {
        let (size, heads, frequencies) = (step.head_size(), step.heads, &self.weights[step.frequencies.id.0]);
        let mut rows: Vec<Row> = self.rows(step.qkv).map(Row::from).collect();
        for (row, place) in rows.iter_mut().zip(self.places()) {
            for head in row.chunks_mut(size).take(2 * heads) {
                for pair in 0..size / 2 {
                    let angle =
                        place[pair / frequencies.len()] as f32 * frequencies[pair % frequencies.len()];
                    let ((sin, cos), a, b) = (f64::from(angle).sin_cos(), head[pair], head[pair + size / 2]);
                    (head[pair], head[pair + size / 2]) = (a * cos - b * sin, b * cos + a * sin);
                }
            }
        }
        let mut all = Row::new();
        for queries in &rows {
            for (head, query) in queries.chunks(size).take(heads).enumerate() {
                let score = |row: &Row| dot(query, &row[(heads + head) * size..]) / (size as f64).sqrt();
                let mut sum = vec![0.0; size];
                for (share, row) in softmax(&Row::from_iter(rows.iter().map(score))).into_iter().zip(&rows) {
                    add_scaled(&mut sum, share, &row[(2 * heads + head) * size..]);
                }
                all.extend(sum);
            }
        }
        all
    }
}
