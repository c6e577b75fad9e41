use terrace_scalar::Pairing;
use terrace_scalar::cases::{assert_same_bits, random_values};
use terrace_simd::{Attention, Heads, Kernels, Level, Norm, Rotary, Run};

use crate::kernels;

const TOKENS: usize = 270;
const PAGES: [[u32; 3]; 2] = [[4, 0, 2], [1, 5, 3]];

struct Case {
    heads: Heads,
    pairing: Pairing,
    frequencies: Vec<f32>,
    norm: Option<Vec<f32>>,
    /// [Q | K | V] of each token.
    projected: Vec<f32>,
}

impl Case {
    fn new(heads: Heads, pairing: Pairing, pairs: usize, is_normalized: bool) -> Self {
        Self {
            heads,
            pairing,
            frequencies: (0..pairs).map(|pair| 1e4f32.powf(-(pair as f32) / pairs as f32)).collect(),
            norm: is_normalized.then(|| random_values(heads.size, 1)),
            projected: random_values(TOKENS * heads.projected_width(), 2),
        }
    }

    fn scale(&self) -> f32 {
        2.0 / (self.heads.size as f32).sqrt()
    }

    /// Runs the tokens in windows of these sizes, over and over, as the last of `sequences` side by side.
    fn run(&self, kernels: &mut Kernels, windows: &[usize], sequences: usize) -> Vec<f32> {
        let (heads, width) = (self.heads, self.heads.projected_width());
        // Every cell starts as NaN, in both KV types.
        let mut cache = vec![u32::MAX; 6 * heads.page_bytes() / 4];
        let (mut position, mut results) = (0, Vec::new());
        for &window in windows.iter().cycle() {
            let tokens = window.min(TOKENS - position);
            if tokens == 0 {
                break;
            }
            let runs: Vec<_> =
                PAGES[..sequences].iter().map(|pages| Run { position, tokens, pages }).collect();
            let mut projected = random_values((sequences - 1) * tokens * width, position as u64);
            projected.extend(&self.projected[position * width..][..tokens * width]);
            let norm = self.norm.as_deref().map(|weights| Norm { weights, epsilon: 1e-6 });
            let rotary = &Rotary::new(self.pairing, &self.frequencies, &runs);
            let attention =
                Attention { heads, q_norm: norm, k_norm: norm, rotary, scale: self.scale(), runs: &runs };
            let mut output = vec![f32::NAN; sequences * tokens * heads.queries * heads.size];
            kernels.attend(&attention, &mut projected, bytemuck::cast_slice_mut(&mut cache), &mut output);
            results.extend(&output[output.len() / sequences * (sequences - 1)..]);
            position += tokens;
        }
        results
    }

    fn head(&self, token: usize, index: usize) -> Vec<f64> {
        let at = token * self.heads.projected_width() + index * self.heads.size;
        self.projected[at..][..self.heads.size].iter().map(|&value| f64::from(value)).collect()
    }

    fn turned_head(&self, token: usize, index: usize) -> Vec<f64> {
        let mut head = self.head(token, index);
        if let Some(weights) = &self.norm {
            let rms = (head.iter().map(|x| x * x).sum::<f64>() / head.len() as f64 + 1e-6).sqrt();
            head.iter_mut().zip(weights).for_each(|(x, &weight)| *x *= f64::from(weight) / rms);
        }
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

    /// The textbook formula, in f64.
    fn exact(&self, token: usize, head: usize) -> Vec<f64> {
        let Heads { queries, kv, size, .. } = self.heads;
        let (q, k_index) = (self.turned_head(token, head), queries + head / (queries / kv));
        let (mut sum, mut values) = (0.0, vec![0.0; size]);
        for earlier in 0..=token {
            let dot: f64 = self.turned_head(earlier, k_index).iter().zip(&q).map(|(k, q)| k * q).sum();
            let weight = (dot * f64::from(self.scale())).exp();
            sum += weight;
            values
                .iter_mut()
                .zip(self.head(earlier, k_index + kv))
                .for_each(|(value, v)| *value += weight * v);
        }
        values.into_iter().map(|value| value / sum).collect()
    }

    fn assert_close_to_exact(&self, results: &[f32]) {
        let Heads { queries, size, f16, .. } = self.heads;
        for token in [0, 1, 17, 127, 128, 129, 255, 256, TOKENS - 1] {
            for head in 0..queries {
                let actual = &results[(token * queries + head) * size..];
                for (&actual, exact) in actual.iter().zip(self.exact(token, head)) {
                    let error = (f64::from(actual) - exact).abs();
                    assert!(
                        error < if f16 { 1e-2 } else { 2e-5 },
                        "token {token} of {:?}: {error}",
                        self.heads
                    );
                }
            }
        }
    }
}

pub fn attention_is_right_and_depends_on_the_tokens_alone(level: Level) {
    let cases = [
        Case::new(Heads { queries: 4, kv: 2, size: 64, f16: true }, Pairing::Adjacent, 32, false),
        Case::new(Heads { queries: 7, kv: 1, size: 24, f16: false }, Pairing::Halves, 4, true),
        Case::new(Heads { queries: 1, kv: 1, size: 136, f16: true }, Pairing::Halves, 68, true),
        Case::new(Heads { queries: 18, kv: 1, size: 8, f16: false }, Pairing::Adjacent, 2, false),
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
    let mut case = Case::new(Heads { queries: 1, kv: 1, size: 32, f16: true }, Pairing::Halves, 16, false);
    case.projected[200 * 96 + 32] = f32::NAN;
    let results = case.run(&mut kernels(Level::best(), 2), &[TOKENS], 1);
    let (before, after) = results.split_at(200 * 32);
    assert!(before.iter().all(|value| value.is_finite()) && after.iter().all(|value| value.is_nan()));
}
