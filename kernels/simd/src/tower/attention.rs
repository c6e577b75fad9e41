//! A tower's attention. A lane is a query, which takes the keys a block at a time, with a running softmax.

use std::ops::Range;

use terrace_format::exp;
use terrace_program::tower::FullAttention;

use super::tile::{add_to, store, tile};
use super::{Context, Job};
use crate::Kernels;
use crate::lanes::Lanes;

/// A multiple of every level's panel and tile. A panel's scores for a block stay in L1.
const BLOCK_KEYS: usize = 96;
/// The queries that share one reading of the keys and values.
const TASK_QUERIES: usize = 256;
const MOST_VALUES: usize = FullAttention::MOST_HEAD_VALUES;

/// One head's keys for a block, or its values, with room for whole tiles at every level.
fn block_floats(step: &FullAttention) -> usize {
    BLOCK_KEYS * step.head_size().next_multiple_of(12)
}

pub(super) fn workspace_floats(step: &FullAttention, patches: usize) -> usize {
    2 * step.heads * patches.div_ceil(BLOCK_KEYS) * block_floats(step)
}

/// The workspace has each head's blocks in turn. A block is its keys as `[tile of keys][head size][R]`, and then its
/// values as `[tile of the head][key][R]`.
#[derive(Clone, Copy)]
struct Blocks<'a> {
    step: &'a FullAttention,
    workspace: usize,
    patches: usize,
}

impl Blocks<'_> {
    fn count(self) -> usize {
        self.patches.div_ceil(BLOCK_KEYS)
    }

    fn offset(self, head: usize, block: usize) -> usize {
        self.workspace + (head * self.count() + block) * 2 * block_floats(self.step)
    }

    fn keys(self, block: usize) -> usize {
        BLOCK_KEYS.min(self.patches - block * BLOCK_KEYS)
    }

    /// A head's columns in Q (0), K (1) or V (2).
    fn columns(self, part: usize, head: usize) -> Range<usize> {
        let first = (part * self.step.heads + head) * self.step.head_size();
        first..first + self.step.head_size()
    }
}

/// Rotates one block of patches' queries into the result, which holds them until they have attended, and lays out
/// their rotated keys and their values.
struct Prepare<'a>(Blocks<'a>);

/// Some panels of one head's queries attend to all blocks.
struct Attend<'a>(Blocks<'a>);

impl Kernels {
    pub(super) fn full_attention(&mut self, step: &FullAttention, workspace: usize, context: &Context<'_>) {
        let blocks = Blocks { step, workspace, patches: context.rows(step.out) };
        self.run_job(&Prepare(blocks), context);
        self.run_job(&Attend(blocks), context);
    }
}

/// Rotates a head, and multiplies it by `gain`. `turns` has the sine and the cosine of each pair's angle.
#[inline(always)]
fn rotate<const P: usize>(head: &[[f32; P]], turns: &[[[f32; P]; 2]], gain: f32, out: &mut [[f32; P]]) {
    let pairs = head.len() / 2;
    for (pair, [sin, cos]) in turns[..pairs].iter().enumerate() {
        let (a, b) = (head[pair], head[pair + pairs]);
        for lane in 0..P {
            out[pair][lane] = (a[lane] * cos[lane] - b[lane] * sin[lane]) * gain;
            out[pair + pairs][lane] = (b[lane] * cos[lane] + a[lane] * sin[lane]) * gain;
        }
    }
}

impl Job for Prepare<'_> {
    fn tasks(&self, _: &Context<'_>) -> usize {
        self.0.count()
    }

    #[inline(always)]
    fn run<L: Lanes, const P: usize, const R: usize>(&self, context: &Context<'_>, block: usize) {
        let (blocks, step) = (self.0, self.0.step);
        let (size, frequencies) = (step.head_size(), context.vector(step.frequencies));
        let (mut turns, mut keys) = ([[[0.0; P]; 2]; MOST_VALUES / 2], [[0.0; P]; MOST_VALUES]);
        for first_key in (0..blocks.keys(block)).step_by(P) {
            let panel = (block * BLOCK_KEYS + first_key) / P;
            for lane in 0..P {
                let place = context.place(panel, lane);
                let angles =
                    place.into_iter().flat_map(|at| frequencies.iter().map(move |each| at as f32 * each));
                turns
                    .iter_mut()
                    .zip(angles)
                    .for_each(|([sin, cos], angle)| (sin[lane], cos[lane]) = angle.sin_cos());
            }
            for head in 0..step.heads {
                // SAFETY: this step does not write its input. The block and its panels are this task's.
                let ([q, k, v], queries, packed) = unsafe {
                    (
                        [0, 1, 2].map(|part| context.read::<P>(step.qkv, panel, blocks.columns(part, head))),
                        context.write::<P>(step.out, panel, blocks.columns(0, head)),
                        context.scratch.part_mut(blocks.offset(head, block), 2 * block_floats(step)),
                    )
                };
                rotate(q, &turns, (size as f32).sqrt().recip(), queries);
                rotate(k, &turns, 1.0, &mut keys);
                if first_key == 0 {
                    // Tiles reach past the last key and the head's end, where old bytes could be slow denormals.
                    packed.fill(0.0);
                }
                let (packed_keys, packed_values) = packed.split_at_mut(block_floats(step));
                for (lane, key) in (first_key..first_key + P).enumerate() {
                    for at in 0..size {
                        packed_keys[(key / R * size + at) * R + key % R] = keys[at][lane];
                        packed_values[(at / R * BLOCK_KEYS + key) * R + at % R] = v[at][lane];
                    }
                }
            }
        }
    }
}

/// A panel's softmax so far.
#[derive(Clone)]
struct Running<const P: usize> {
    largest: [f32; P],
    total: [f32; P],
    sums: [[f32; P]; MOST_VALUES],
}

impl<const P: usize> Running<P> {
    /// Turns a block's scores into the weights of its values, and scales what came before to match.
    #[inline(always)]
    fn weigh(&mut self, scores: &mut [[f32; P]], size: usize) {
        let (mut largest, mut total, mut shrink) = (self.largest, [0.0; P], [0.0; P]);
        for scores in &*scores {
            for lane in 0..P {
                largest[lane] = if scores[lane] > largest[lane] { scores[lane] } else { largest[lane] };
            }
        }
        for scores in scores {
            for lane in 0..P {
                scores[lane] = weight(scores[lane] - largest[lane]);
                total[lane] += scores[lane];
            }
        }
        for lane in 0..P {
            shrink[lane] = weight(self.largest[lane] - largest[lane]);
            self.total[lane] = self.total[lane].mul_add(shrink[lane], total[lane]);
        }
        self.largest = largest;
        for sums in &mut self.sums[..size] {
            for lane in 0..P {
                sums[lane] *= shrink[lane];
            }
        }
    }
}

/// `exp`, with a floor that keeps its products clear of denormal numbers.
#[inline(always)]
fn weight(x: f32) -> f32 {
    exp(if x > -40.0 { x } else { -40.0 })
}

impl Job for Attend<'_> {
    fn tasks(&self, _: &Context<'_>) -> usize {
        self.0.step.heads * self.0.patches.div_ceil(TASK_QUERIES)
    }

    #[inline(always)]
    fn run<L: Lanes, const P: usize, const R: usize>(&self, context: &Context<'_>, task: usize) {
        let (blocks, step, groups) = (self.0, self.0.step, self.0.patches.div_ceil(TASK_QUERIES));
        let (size, head, first) = (step.head_size(), task / groups, task % groups * TASK_QUERIES / P);
        let panels = first..context.panels(step.out).min(first + TASK_QUERIES / P);
        // SAFETY: this head of these panels is this task's, and it holds one slice of them at a time.
        let own = |panel| unsafe { context.write::<P>(step.out, panel, blocks.columns(0, head)) };
        let start = Running { largest: [f32::MIN; P], total: [0.0; P], sums: [[0.0; P]; MOST_VALUES] };
        let (mut running, mut scores) = (vec![start; panels.len()], [[0.0; P]; BLOCK_KEYS]);
        for block in 0..blocks.count() {
            // SAFETY: no task of this job writes the workspace.
            let packed = unsafe { context.scratch.part(blocks.offset(head, block), 2 * block_floats(step)) };
            let ((keys, values), count) = (packed.split_at(block_floats(step)), blocks.keys(block));
            for (panel, running) in panels.clone().zip(&mut running) {
                let (queries, tiles) = (own(panel), scores.as_chunks_mut::<R>().0);
                for (keys, scores) in keys.chunks_exact(size * R).zip(tiles).take(count.div_ceil(R)) {
                    for (sums, scores) in tile::<L, P, R, 1, R>(keys, queries).into_iter().zip(scores) {
                        store::<L, P>(sums, scores);
                    }
                }
                running.weigh(&mut scores[..count], size);
                for (values, sums) in
                    values.chunks_exact(BLOCK_KEYS * R).zip(running.sums[..size].chunks_mut(R))
                {
                    add_to::<L, P, R>(tile::<L, P, R, 1, R>(values, &scores[..count]), sums);
                }
            }
        }
        for (panel, Running { total, sums, .. }) in panels.zip(&running) {
            for (out, sums) in own(panel).iter_mut().zip(sums) {
                *out = std::array::from_fn(|lane| sums[lane] / total[lane]);
            }
        }
    }
}
