//! The unnormalised softmax of a row, and top-p (nucleus) sampling from it without a sort.
//!
//! This is rejection sampling. Most blocks weigh next to nothing, so each of those gets only an upper bound, from its
//! largest score, and its weights are computed only if a sample falls in it. A sample that falls between the true
//! weight and the bound is repeated, so the distribution stays exact.

use std::borrow::Cow;

use crate::math::{exp, sum, vectorized};
use crate::row::{LOGIT_BLOCK, Row};

/// A block whose weights are all below this gets an upper bound in place of its sum. The best token's weight is 1.
const LIGHT: f32 = 1e-6;
/// Widens the bounds, since rounding can make our `exp` fall by an ulp where it should rise.
const MARGIN: f32 = 1.0001;

/// A cut-off: it excludes the weights below `weight`, and those equal to it from `index` on.
#[derive(Clone, Copy)]
struct Floor {
    weight: f32,
    index: usize,
}

const NO_FLOOR: Floor = Floor { weight: 0.0, index: usize::MAX };

pub(crate) struct Weights<'a> {
    row: &'a Row<'a>,
    max: f32,
    scale: f32,
    /// For each block, an upper bound on any one of its weights.
    bounds: Vec<f32>,
}

impl<'a> Weights<'a> {
    /// The softmax's numerators for `row`, whose largest score is `max`.
    pub fn new(row: &'a Row<'a>, max: f32, temperature: f32) -> Self {
        let (mut bounds, scale) = (row.maxima.to_vec(), temperature.recip().min(f32::MAX));
        vectorized(
            #[inline(always)]
            || bounds.iter_mut().for_each(|bound| *bound = weight(*bound, max, scale) * MARGIN),
        );
        Self { row, max, scale, bounds }
    }

    pub fn total(&self) -> f64 {
        total(&self.masses(NO_FLOOR, 0.0))
    }

    /// Samples among the tokens whose weight reaches `min_p` and that are in the nucleus: the fewest best tokens that
    /// make up `top_p` of the total.
    ///
    /// A token is in the nucleus if all better ones together weigh less than that. A sampled token that is outside
    /// rules out every worse one too, so each further attempt samples from about half the weight of the last.
    pub fn sample(&self, min_p: f32, top_p: f32, mut uniform: impl FnMut() -> f64) -> usize {
        let mut floor = Floor { weight: min_p, ..NO_FLOOR };
        let mut masses = self.masses(floor, LIGHT);
        let mut nucleus = (top_p < 1.0).then(|| Nucleus::new(self, top_p, (min_p == 0.0).then_some(&masses)));
        loop {
            let (block, offset) = locate(&masses, uniform() * total(&masses));
            let weights = self.block(block, floor);
            if offset >= f64::from(sum(&weights)) {
                masses[block] = sum(&weights);
                continue;
            }
            let place = locate(&weights, offset).0;
            floor = Floor { weight: weights[place], index: block * LOGIT_BLOCK + place };
            let Some(nucleus) = &mut nucleus else { return floor.index };
            masses = self.masses(floor, 0.0);
            if nucleus.has_room_after(total(&masses)) {
                return floor.index;
            }
        }
    }

    /// Each block's weight above `floor`, or a bound on it if all its weights are below `light`.
    fn masses(&self, floor: Floor, light: f32) -> Vec<f32> {
        let mass = |(block, &bound): (usize, &f32)| match bound {
            bound if bound < floor.weight || bound == 0.0 => 0.0,
            bound if bound < light => bound * LOGIT_BLOCK as f32,
            _ => sum(&self.block(block, floor)),
        };
        self.bounds.iter().enumerate().map(mass).collect()
    }

    /// One block's weights, with zeros for those that `floor` excludes and past the row's end.
    fn block(&self, block: usize, floor: Floor) -> [f32; LOGIT_BLOCK] {
        let (mut weights, ties) =
            ([0.0; LOGIT_BLOCK], floor.index.saturating_sub(block * LOGIT_BLOCK).min(LOGIT_BLOCK) as u32);
        let scores = self.row.block(block);
        vectorized(
            #[inline(always)]
            || {
                for (place, (kept, &score)) in weights.iter_mut().zip(scores.iter()).enumerate() {
                    let value = weight(score, self.max, self.scale);
                    let is_kept = (value > floor.weight) | (value == floor.weight) & ((place as u32) < ties);
                    *kept = if is_kept { value } else { 0.0 };
                }
            },
        );
        weights
    }
}

#[inline(always)]
fn weight(score: f32, max: f32, scale: f32) -> f32 {
    exp((score - max) * scale)
}

/// Tests whether a token is in the top-p nucleus. It keeps a lower and an upper bound on the total weight, and computes
/// the exact total only if they cannot decide.
struct Nucleus<'a> {
    weights: &'a Weights<'a>,
    share: f64,
    least: f64,
    most: f64,
}

impl<'a> Nucleus<'a> {
    /// `masses` are the blocks' masses with no floor, if the caller already has them.
    fn new(weights: &'a Weights<'a>, top_p: f32, masses: Option<&[f32]>) -> Self {
        let masses = masses.map_or_else(|| Cow::Owned(weights.masses(NO_FLOOR, LIGHT)), Cow::Borrowed);
        let heavy = masses.iter().zip(&weights.bounds).filter(|&(_, &bound)| bound >= LIGHT);
        let least = heavy.map(|(&mass, _)| f64::from(mass)).sum();
        Self { weights, share: top_p.into(), least, most: total(&masses) }
    }

    fn has_room_after(&mut self, better: f64) -> bool {
        if (self.share * self.least..self.share * self.most).contains(&better) {
            self.least = self.weights.total();
            self.most = self.least;
        }
        better < self.share * self.least || better == 0.0
    }
}

fn total(masses: &[f32]) -> f64 {
    masses.iter().map(|&mass| f64::from(mass)).sum()
}

/// The index of the weight in which `offset` falls when all are laid end to end, and the offset within it. If rounding
/// carries `offset` past the end, it is the last weight that is not zero.
fn locate(weights: &[f32], mut offset: f64) -> (usize, f64) {
    let mut found = (0, offset);
    for (index, &weight) in weights.iter().enumerate().filter(|&(_, &weight)| weight > 0.0) {
        found = (index, offset);
        offset -= f64::from(weight);
        if offset < 0.0 {
            break;
        }
    }
    found
}
