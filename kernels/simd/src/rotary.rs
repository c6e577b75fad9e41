//! The rotary embedding.

use terrace_scalar::Pairing;

use crate::Run;

/// The turns of a window's tokens. All heads and layers with the same frequencies share them.
pub struct Rotary {
    pairing: Pairing,
    frequencies: Vec<f32>,
    /// For each token, the pairs' cosines and then their sines.
    turns: Vec<f32>,
}

impl Rotary {
    /// Pair `i` of a token turns by `f32(position) * frequencies[i]`.
    pub fn new(pairing: Pairing, frequencies: &[f32], runs: &[Run<'_>]) -> Self {
        Self::of_positions(
            pairing,
            frequencies,
            runs.iter().flat_map(|run| run.position..run.position + run.tokens),
        )
    }

    /// The same turning, for a window of one token at `position`.
    pub(crate) fn at(&self, position: usize) -> Self {
        Self::of_positions(self.pairing, &self.frequencies, [position].into_iter())
    }

    fn of_positions(pairing: Pairing, frequencies: &[f32], positions: impl Iterator<Item = usize>) -> Self {
        let (pairs, mut turns) = (frequencies.len(), Vec::new());
        for position in positions {
            let at = turns.len();
            turns.resize(at + 2 * pairs, 0.0);
            for (pair, frequency) in frequencies.iter().enumerate() {
                let (sin, cos) = f64::from(position as f32 * frequency).sin_cos();
                (turns[at + pair], turns[at + pairs + pair]) = (cos as f32, sin as f32);
            }
        }
        Self { pairing, frequencies: frequencies.to_vec(), turns }
    }

    /// Turns the start of one head of the window's `token`.
    #[inline(always)]
    pub(crate) fn apply(&self, token: usize, head: &mut [f32]) {
        let pairs = self.frequencies.len();
        let (cos, sin) = self.turns[token * 2 * pairs..][..2 * pairs].split_at(pairs);
        let turned = &mut head[..2 * pairs];
        let turn = |a: &mut f32, b: &mut f32, (cos, sin): (&f32, &f32)| {
            (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
        };
        match self.pairing {
            Pairing::Adjacent => {
                for ([a, b], angle) in turned.as_chunks_mut().0.iter_mut().zip(cos.iter().zip(sin)) {
                    turn(a, b, angle);
                }
            }
            Pairing::Halves => {
                let (first, second) = turned.split_at_mut(pairs);
                for ((a, b), angle) in first.iter_mut().zip(second).zip(cos.iter().zip(sin)) {
                    turn(a, b, angle);
                }
            }
        }
    }
}
