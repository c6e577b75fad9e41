use terrace_scalar::Pairing;
use terrace_scalar::cases::{assert_same_bits, random_values};
use terrace_simd::{Attention, Cell, Choice, Heads, Indexer, Kernels, Level, Norm, Rotary, Run};

use crate::exact::{EPSILON, assert_close, dot, norm, sigmoid, wide};
use crate::kernels;

const TOKENS: usize = 270;
const PAGES: [[u32; 3]; 2] = [[4, 0, 2], [1, 5, 3]];

const INDEX_HEADS: usize = 2;
const INDEX_SIZE: usize = 32;

struct Case {
    heads: Heads,
    pairing: Pairing,
    frequencies: Vec<f32>,
    norm: Option<Vec<f32>>,
    /// An indexer's tokens in a block, and its number of blocks.
    sparse: Option<(usize, usize)>,
    index_norms: [Vec<f32>; 2],
    /// [Q | K | V] of each token, and then an indexer's [Q | K].
    width: usize,
    projected: Vec<f32>,
}

impl Case {
    fn new(heads: Heads, pairing: Pairing, pairs: usize, is_normalized: bool) -> Self {
        let width = heads.projected_width() + (INDEX_HEADS + 1) * INDEX_SIZE;
        Self {
            heads,
            pairing,
            frequencies: (0..pairs).map(|pair| 1e4f32.powf(-(pair as f32) / pairs as f32)).collect(),
            norm: is_normalized.then(|| random_values(heads.size, 1)),
            sparse: None,
            index_norms: [3, 4].map(|seed| random_values(INDEX_SIZE, seed)),
            width,
            projected: random_values(TOKENS * width, 2),
        }
    }

    fn sparse(self, block_tokens: usize, blocks: usize) -> Self {
        Self { sparse: Some((block_tokens, blocks)), ..self }
    }

    fn scale(&self) -> f32 {
        2.0 / (self.heads.size as f32).sqrt()
    }

    /// Runs the tokens in windows of these sizes, over and over, as the last of `sequences` side by side.
    fn run(&self, kernels: &mut Kernels, windows: &[usize], sequences: usize) -> Vec<f32> {
        let (heads, width) = (self.heads, self.width);
        // Every cell starts as NaN, in every KV type.
        let mut cache = vec![u32::MAX; 6 * heads.page_bytes() / 4];
        let (mut index_cache, mut choice) = (vec![f32::NAN; 6 * 256 * INDEX_SIZE], Choice::default());
        let (mut position, mut results) = (0, Vec::new());
        for &window in windows.iter().cycle() {
            let tokens = window.min(TOKENS - position);
            if tokens == 0 {
                break;
            }
            let runs: Vec<_> = PAGES[..sequences]
                .iter()
                .map(|pages| Run { position, tokens, pages, ..Run::default() })
                .collect();
            let mut projected = random_values((sequences - 1) * tokens * width, position as u64);
            projected.extend(&self.projected[position * width..][..tokens * width]);
            let norm = self.norm.as_deref().map(|weights| Norm { weights, epsilon: EPSILON });
            let rotary = &Rotary::new(self.pairing, &self.frequencies, &runs);
            let choice = self.sparse.map(|(block_tokens, blocks)| {
                let [q_norm, k_norm] =
                    self.index_norms.each_ref().map(|weights| Norm { weights, epsilon: EPSILON });
                let indexer =
                    Indexer { heads: INDEX_HEADS, block_tokens, blocks, q_norm, k_norm, rotary, runs: &runs };
                kernels.index(&indexer, (&mut projected, width), &mut index_cache, &mut choice);
                &choice
            });
            let (scale, runs) = (self.scale(), &runs);
            let attention =
                Attention { heads, q_norm: norm, k_norm: norm, rotary, scale, runs, width, choice };
            let mut output = vec![f32::NAN; sequences * tokens * heads.queries * heads.size];
            kernels.attend(&attention, &mut projected, bytemuck::cast_slice_mut(&mut cache), &mut output);
            results.extend(&output[output.len() / sequences * (sequences - 1)..]);
            position += tokens;
        }
        results
    }

    fn head(&self, token: usize, index: usize) -> Vec<f64> {
        wide(&self.projected[token * self.width + index * self.heads.size..][..self.heads.size])
    }

    fn index_head(&self, token: usize, index: usize) -> Vec<f64> {
        wide(
            &self.projected[token * self.width + self.heads.projected_width() + index * INDEX_SIZE..]
                [..INDEX_SIZE],
        )
    }

    fn turned(&self, token: usize, head: Vec<f64>, weights: Option<&Vec<f32>>) -> Vec<f64> {
        let mut head = weights.map(|weights| norm(&head, weights)).unwrap_or(head);
        for (pair, frequency) in self.frequencies.iter().enumerate() {
            let (a, b) = match self.pairing {
                Pairing::Adjacent => (2 * pair, 2 * pair + 1),
                Pairing::Halves => (pair, pair + self.frequencies.len()),
            };
            let (sin, cos) = f64::from(token as f32 * frequency).sin_cos();
            (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos);
        }
        head
    }

    /// The positions that a token sees.
    fn seen(&self, token: usize) -> Vec<usize> {
        let Some((block_tokens, blocks)) = self.sparse else { return (0..=token).collect() };
        let [q_norm, k_norm] = self.index_norms.each_ref().map(Some);
        let queries = Vec::from_iter(
            (0..INDEX_HEADS).map(|head| self.turned(token, self.index_head(token, head), q_norm)),
        );
        let score = |first: usize| {
            let keys = Vec::from_iter(
                (first..first + block_tokens).map(|token| self.index_head(token, INDEX_HEADS)),
            );
            let mean =
                (0..INDEX_SIZE).map(|at| keys.iter().map(|key| key[at]).sum::<f64>() / block_tokens as f64);
            let key = self.turned(first, mean.collect(), k_norm);
            queries.iter().map(|query| dot(query, &key).max(0.0)).sum::<f64>()
        };
        let unfinished = (token + 1) / block_tokens * block_tokens;
        let mut scored =
            Vec::from_iter((0..unfinished).step_by(block_tokens).map(|first| (score(first), first)));
        scored.sort_by(|a, b| b.0.total_cmp(&a.0));
        let best = scored.iter().take(blocks).flat_map(|&(_, first)| first..first + block_tokens);
        best.chain(unfinished..=token).collect()
    }

    fn exact(&self, token: usize, head: usize) -> Vec<f64> {
        let Heads { queries, kv, size, gated, .. } = self.heads;
        let turned = |token, index| self.turned(token, self.head(token, index), self.norm.as_ref());
        let stride = 1 + usize::from(gated);
        let (q, k_index) = (turned(token, stride * head), stride * queries + head / (queries / kv));
        let (mut sum, mut values) = (0.0, vec![0.0; size]);
        for earlier in self.seen(token) {
            let weight = (dot(&turned(earlier, k_index), &q) * f64::from(self.scale())).exp();
            sum += weight;
            values
                .iter_mut()
                .zip(self.head(earlier, k_index + kv))
                .for_each(|(value, v)| *value += weight * v);
        }
        let gates = self
            .head(token, stride * head + 1)
            .into_iter()
            .map(|gate| if gated { sigmoid(gate) } else { 1.0 });
        values.into_iter().zip(gates).map(|(value, gate)| value / sum * gate).collect()
    }

    fn assert_close_to_exact(&self, results: &[f32]) {
        let Heads { queries, size, cell, .. } = self.heads;
        let bound = match cell {
            Cell::F32 => 2e-5,
            Cell::F16 => 1e-2,
            Cell::Int8 => 5e-2,
        };
        for token in [0, 1, 17, 127, 128, 129, 255, 256, TOKENS - 3, TOKENS - 1] {
            for head in 0..queries {
                assert_close(
                    &results[(token * queries + head) * size..][..size],
                    &self.exact(token, head),
                    bound,
                );
            }
        }
    }
}

fn heads(queries: usize, kv: usize, size: usize, cell: Cell) -> Heads {
    Heads { queries, kv, size, cell, gated: false }
}

pub fn attention_is_right_and_depends_on_the_tokens_alone(level: Level) {
    let gated = |heads| Heads { gated: true, ..heads };
    let cases = [
        Case::new(heads(4, 2, 64, Cell::F16), Pairing::Adjacent, 32, false),
        Case::new(heads(7, 1, 24, Cell::F32), Pairing::Halves, 4, true),
        Case::new(heads(1, 1, 136, Cell::F16), Pairing::Halves, 68, true),
        Case::new(heads(18, 1, 8, Cell::F32), Pairing::Adjacent, 2, false),
        Case::new(gated(heads(2, 2, 40, Cell::Int8)), Pairing::Halves, 8, false),
        // So few blocks that whole pieces go unseen, the first and the last among them.
        Case::new(gated(heads(6, 2, 16, Cell::F32)), Pairing::Halves, 4, true).sparse(4, 2),
        // So many that some of those which tie at 0 are taken.
        Case::new(heads(2, 1, 16, Cell::F32), Pairing::Halves, 4, false).sparse(1, 240),
        Case::new(heads(2, 1, 16, Cell::Int8), Pairing::Halves, 4, false).sparse(128, 1),
    ];
    for case in cases {
        let expected = case.run(&mut kernels(Level::Scalar, 1), &[TOKENS], 1);
        case.assert_close_to_exact(&expected);
        let ways: [(usize, &[usize], usize); 4] =
            [(1, &[1], 1), (3, &[120, 5, 6, 120, 1, 3, 4], 2), (4, &[250, 1, 1, 2, 1], 1), (2, &[TOKENS], 1)];
        for (threads, windows, sequences) in ways {
            let actual = case.run(&mut kernels(level, threads), windows, sequences);
            assert_same_bits(&actual, &expected, format!("{:?} in windows of {windows:?}", case.heads));
        }
    }
}

#[test]
fn a_nan_in_a_key_reaches_the_later_tokens_only() {
    for cell in [Cell::F16, Cell::Int8] {
        let mut case = Case::new(heads(1, 1, 32, cell), Pairing::Halves, 16, false);
        case.projected[200 * case.width + 32] = f32::NAN;
        let results = case.run(&mut kernels(Level::best(), 2), &[TOKENS], 1);
        let (before, after) = results.split_at(200 * 32);
        assert!(before.iter().all(|value| value.is_finite()) && after.iter().all(|value| value.is_nan()));
    }
}
