//! A layer's experts, as one job of the pool.
//!
//! The first tasks each make 32 hidden values of one expert, for all its tokens. The later ones each take some
//! rows of a down matrix, and wait for their own expert alone, so no barrier holds the pool between the two.

use std::sync::atomic::{AtomicUsize, Ordering};

use terrace_scalar::{Block, ExpertLayout, GROUP_VALUES, TILE_ROWS, quantize, swiglu};

use crate::multiply::{BATCH_TOKENS, TileRows, batches, multiply};
use crate::pool::{Padded, Patience, Scratch};
use crate::prefetch::prefetch;
use crate::project::{multiply_into, nth_range, task_tiles};
use crate::shared::{Shared, room};
use crate::{Input, Kernels, Level, Weights};

const GROUP_TILES: usize = GROUP_VALUES / TILE_ROWS;

/// An expert, and the tokens that were routed to it.
#[derive(Clone, Copy)]
pub struct ExpertJob<'a> {
    pub blob: &'a [u8],
    /// Each is `token * experts_used + rank`, which is also the number of its row in the result.
    pub pairs: &'a [u32],
}

#[derive(Default)]
pub(crate) struct Buffers {
    /// The hidden values, a row for each pair in the jobs' order, in the form that the down matrix needs.
    blocks: Vec<Block>,
    floats: Vec<f32>,
    progress: Vec<Padded<Progress>>,
    row_is_taken: Vec<bool>,
}

#[derive(Default)]
struct Progress {
    first_hidden_row: usize,
    groups_left: AtomicUsize,
}

/// Counts a group as done, even if its task panics, so that the waiting tasks end too.
struct GroupDone<'a>(&'a Progress);

impl Drop for GroupDone<'_> {
    fn drop(&mut self) {
        // Pairs with the Acquire in `Layer::down`.
        self.0.groups_left.fetch_sub(1, Ordering::Release);
    }
}

struct Layer<'a> {
    level: Level,
    scarce: bool,
    layout: &'a ExpertLayout,
    input: Input<'a>,
    experts_used: usize,
    blocks: Shared<'a, Block>,
    floats: Shared<'a, f32>,
    rows: Shared<'a, f32>,
}

impl Kernels {
    /// Writes each pair's unweighted row, and leaves the other `rows` as they are. No pair may come twice.
    pub fn experts(
        &mut self,
        layout: &ExpertLayout,
        jobs: &[ExpertJob<'_>],
        (input, experts_used): (Input<'_>, usize),
        rows: &mut [f32],
    ) {
        let Buffers { blocks, floats, progress, row_is_taken } = &mut self.experts;
        let (down, groups) = (layout.down, layout.down.cols / GROUP_VALUES);
        let row_is_taken = room(row_is_taken, rows.len() / down.rows);
        row_is_taken.fill(false);
        let mut pairs = 0;
        for (job, progress) in jobs.iter().zip(room(progress, jobs.len())) {
            progress.0 = Progress { first_hidden_row: pairs, groups_left: AtomicUsize::new(groups) };
            pairs += job.pairs.len();
            for &pair in job.pairs {
                assert!(
                    !std::mem::replace(&mut row_is_taken[pair as usize], true),
                    "pair {pair} comes twice"
                );
            }
        }
        let layer = Layer {
            level: self.level,
            scarce: self.pool.is_scarce(),
            layout,
            input,
            experts_used,
            blocks: Shared::new(room(blocks, if down.ty.is_float() { 0 } else { pairs * groups })),
            floats: Shared::new(room(floats, if down.ty.is_float() { pairs * down.cols } else { 0 })),
            rows: Shared::new(rows),
        };
        let tiles = task_tiles(down, jobs.len() * down.tiled_bytes(), self.pool.threads());
        let strips = down.tiles().div_ceil(tiles);
        let (progress, first_down_task) = (&*progress, jobs.len() * groups);
        self.pool.run(first_down_task + jobs.len() * strips, &|task, scratch| match task
            .checked_sub(first_down_task)
        {
            None => layer.hidden(jobs[task / groups], &progress[task / groups].0, task % groups, scratch),
            Some(task) => {
                let tiles = nth_range(task % strips, tiles, down.tiles());
                layer.down(jobs[task / strips], &progress[task / strips].0, tiles, scratch);
            }
        });
    }
}

impl Layer<'_> {
    fn matrix<'b>(&self, job: ExpertJob<'b>, index: usize) -> Weights<'b> {
        Weights { shape: self.layout.shapes()[index], tiled: &job.blob[self.layout.offsets[index]..] }
    }

    fn hidden(&self, job: ExpertJob<'_>, progress: &Progress, group: usize, scratch: &mut Scratch) {
        let _done = GroupDone(progress);
        let results = scratch.view::<[[TileRows; GROUP_TILES * BATCH_TOKENS]; 2]>();
        let tiles = group * GROUP_TILES..(group + 1) * GROUP_TILES;
        for batch in batches(job.pairs.len()) {
            for (matrix, results) in results.iter_mut().enumerate() {
                let tokens = job.pairs[batch.clone()].iter().map(|&pair| pair as usize / self.experts_used);
                multiply(
                    self.level,
                    (self.matrix(job, matrix), tiles.clone()),
                    (self.input, tokens),
                    results,
                );
            }
            self.level.vectorized(
                #[inline(always)]
                || self.activate(results, batch.len(), progress.first_hidden_row + batch.start, group),
            );
        }
    }

    #[inline(always)]
    fn activate(
        &self,
        [gates, ups]: &[[TileRows; GROUP_TILES * BATCH_TOKENS]; 2],
        tokens: usize,
        first_hidden_row: usize,
        group: usize,
    ) {
        let down = self.layout.down;
        for token in 0..tokens {
            let mut values = [[0.0; TILE_ROWS]; GROUP_TILES];
            for (tile, values) in values.iter_mut().enumerate() {
                let (gates, ups) = (&gates[tile * tokens + token].0, &ups[tile * tokens + token].0);
                for row in 0..TILE_ROWS {
                    values[row] = swiglu(gates[row], ups[row]);
                }
            }
            let at = (first_hidden_row + token) * (down.cols / GROUP_VALUES) + group;
            // SAFETY: this group of this row is this task's alone until it is counted as done.
            unsafe {
                if down.ty.is_float() {
                    self.floats
                        .part_mut(at * GROUP_VALUES, GROUP_VALUES)
                        .copy_from_slice(values.as_flattened());
                } else {
                    quantize(values.as_flattened(), self.blocks.part_mut(at, 1));
                }
            }
        }
    }

    fn down(
        &self,
        job: ExpertJob<'_>,
        progress: &Progress,
        tiles: std::ops::Range<usize>,
        scratch: &mut Scratch,
    ) {
        let weights = self.matrix(job, 2);
        let is_ready = || progress.groups_left.load(Ordering::Acquire) == 0;
        if !is_ready() {
            let bytes = weights.tiles(tiles.clone());
            prefetch(bytes, 0, bytes.len());
            let mut patience = Patience::new(self.scarce);
            while !is_ready() {
                patience.pause();
            }
        }
        let (shape, first, count) = (weights.shape, progress.first_hidden_row, job.pairs.len());
        let groups = shape.cols / GROUP_VALUES;
        // SAFETY: the tasks that write this expert's hidden rows have all ended.
        let hidden = unsafe {
            if shape.ty.is_float() {
                Input { blocks: &[], floats: self.floats.part(first * shape.cols, count * shape.cols) }
            } else {
                Input { blocks: self.blocks.part(first * groups, count * groups), floats: &[] }
            }
        };
        multiply_into(self.level, (weights, tiles), (hidden, 0..count), scratch, |index, row, results| {
            let at = job.pairs[index] as usize * shape.rows + row;
            // SAFETY: no pair comes twice, and these values of its row are this task's alone.
            unsafe { self.rows.part_mut(at, results.len()) }.copy_from_slice(results);
        });
    }
}
