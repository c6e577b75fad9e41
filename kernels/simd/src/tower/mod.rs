//! A vision tower on the CPU, in f32.
//!
//! A lane is a patch, so nothing crosses lanes, and no product has to pack its activations. A value lies in *panels* of
//! two vectors' worth of rows, each `[width][panel rows]`. Lanes past the last row repeat it.

mod attention;
mod linear;
mod rows;
mod tile;

use std::ops::Range;

use terrace_ids::Grid;
use terrace_program::passes::ScratchPlan;
use terrace_program::tower::{TOKEN_PATCHES, Tower, TowerStep, patch_place};
use terrace_program::{ValueId, Vector};

use crate::lanes::Lanes;
use crate::level::Kernel;
use crate::shared::Shared;
use crate::{Kernels, Level};

/// The rows in a panel at the widest level.
const MOST_PANEL_ROWS: usize = 32;

/// For pictures of up to this many tokens, at any level.
pub fn tower_plan(tower: &Tower, tokens: usize) -> ScratchPlan {
    let rows = |value| tower.rows(value, tokens).next_multiple_of(MOST_PANEL_ROWS);
    let workspace_floats = |step: &TowerStep| match step {
        TowerStep::FullAttention(step) => attention::workspace_floats(step, TOKEN_PATCHES * tokens),
        _ => 0,
    };
    tower.plan(|value| 4 * rows(value) * tower.width(value), |step| 4 * workspace_floats(step))
}

/// One picture, and what it takes to encode it.
pub struct TowerRun<'a> {
    pub tower: &'a Tower,
    pub plan: &'a ScratchPlan,
    pub weights: &'a [u8],
    pub grid: Grid,
    pub pixels: &'a [u8],
    /// Called before each task. Once it says no, it must keep saying so, and the remaining tasks are left out.
    pub goes_on: &'a (dyn Fn() -> bool + Sync),
}

/// What a step's tasks share.
struct Context<'a> {
    run: &'a TowerRun<'a>,
    scratch: Shared<'a, f32>,
    panel_rows: usize,
}

impl Context<'_> {
    fn rows(&self, value: ValueId) -> usize {
        self.run.tower.rows(value, self.run.grid.tokens())
    }

    fn panels(&self, value: ValueId) -> usize {
        self.rows(value).div_ceil(self.panel_rows)
    }

    /// The place in the picture of a lane's patch.
    fn place(&self, panel: usize, lane: usize) -> [usize; 2] {
        let last = TOKEN_PATCHES * self.run.grid.tokens() - 1;
        patch_place(self.run.grid, last.min(panel * self.panel_rows + lane))
    }

    fn vector(&self, vector: Vector) -> &[f32] {
        bytemuck::cast_slice(&self.run.weights[self.run.tower.weights[vector.id.0].clone()])
    }

    /// Where a panel's column starts in the scratch memory.
    fn offset(&self, value: ValueId, panel: usize, column: usize) -> usize {
        let start = self.run.plan.range(value).expect("the value has memory").start / 4;
        start + (panel * self.run.tower.width(value) + column) * self.panel_rows
    }

    /// Some columns of a panel.
    ///
    /// # Safety
    /// No task writes them meanwhile.
    unsafe fn read<const P: usize>(
        &self,
        value: ValueId,
        panel: usize,
        columns: Range<usize>,
    ) -> &[[f32; P]] {
        // SAFETY: by the caller's promise.
        unsafe { self.scratch.part(self.offset(value, panel, columns.start), columns.len() * P) }
            .as_chunks()
            .0
    }

    /// # Safety
    /// No other task uses them meanwhile.
    #[allow(clippy::mut_from_ref)]
    unsafe fn write<const P: usize>(
        &self,
        value: ValueId,
        panel: usize,
        columns: Range<usize>,
    ) -> &mut [[f32; P]] {
        let at = self.offset(value, panel, columns.start);
        // SAFETY: by the caller's promise.
        unsafe { self.scratch.part_mut(at, columns.len() * P) }.as_chunks_mut().0
    }
}

/// A step's work, in tasks that write apart from each other, and only what none of them reads.
trait Job: Sync {
    fn tasks(&self, context: &Context<'_>) -> usize;

    /// A panel has `P` rows, and a tile of a product has `R` columns of one. It must be `#[inline(always)]`.
    fn run<L: Lanes, const P: usize, const R: usize>(&self, context: &Context<'_>, task: usize);
}

struct Task<'a, J>(&'a J, &'a Context<'a>, usize);

impl<J: Job> Kernel for Task<'_, J> {
    #[inline(always)]
    fn run<L: Lanes>(self) {
        let Self(job, context, task) = self;
        match const { L::COUNT } {
            16 => job.run::<L, 32, 12>(context, task),
            8 => job.run::<L, 16, 6>(context, task),
            _ => job.run::<L, 2, 6>(context, task),
        }
    }
}

impl Kernels {
    /// The tower's result, row after row, unless the run was given up. Panics if `scratch` is smaller than the plan, or
    /// the plan is for a smaller picture.
    pub fn encode(&mut self, run: &TowerRun<'_>, scratch: &mut [f32]) -> Option<Vec<f32>> {
        let panel_rows = match self.level {
            Level::Avx512 => 32,
            Level::Avx2 => 16,
            Level::Scalar => 2,
        };
        let (tower, result) = (run.tower, run.tower.result());
        let context = &Context { run, scratch: Shared::new(scratch), panel_rows };
        let room = run.plan.range(result).map_or(0, |range| range.len());
        assert!(
            4 * context.panels(result) * panel_rows * tower.width(result) <= room,
            "the plan is too small"
        );
        for (step, workspace) in tower.steps.iter().zip(&run.plan.workspaces) {
            match step {
                TowerStep::Patches(step) => self.run_job(step, context),
                TowerStep::Positions(step) => self.run_job(step, context),
                TowerStep::LayerNorm(step) => self.run_job(step, context),
                TowerStep::Linear(step) => self.run_job(step, context),
                TowerStep::FullAttention(step) => self.full_attention(step, workspace.start / 4, context),
            }
        }
        let (width, first) = (tower.width(result), context.offset(result, 0, 0));
        // SAFETY: all tasks have ended.
        let panels = unsafe { context.scratch.part(first, room / 4) };
        let row = |row: usize| {
            let start = row / panel_rows * panel_rows * width + row % panel_rows;
            panels[start..].iter().step_by(panel_rows).take(width).copied()
        };
        (run.goes_on)().then(|| (0..context.rows(result)).flat_map(row).collect())
    }

    fn run_job(&mut self, job: &impl Job, context: &Context<'_>) {
        let level = self.level;
        self.pool.for_each(job.tasks(context), |task| {
            if (context.run.goes_on)() {
                level.run(Task(job, context, task));
            }
        });
    }
}
