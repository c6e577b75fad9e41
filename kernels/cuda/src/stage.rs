//! A stage's program as a card runs it: fused, with its scratch memory planned and its kernels known.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Context, Result};
use terrace_format::KvType;
use terrace_program::passes::{Group, ScratchPlan};
use terrace_program::steps::InputSource;
use terrace_program::{Batch, PassKind, StageProgram, Step, WindowLimits};

use crate::args::{LOGIT_BLOCK, MOST_PREFETCHES, WindowDescriptor};
use crate::fuse::{Op, fuse};
use crate::lists::{Lists, WindowShape};
use crate::lowering::{Lowering, value_bytes};
use crate::steps::tilings;
use crate::{Addresses, Arena, CardMemory, Command, PinnedStaging, Ptr, Unit};

pub struct LoweredStage {
    pub program: Arc<StageProgram>,
    limits: WindowLimits,
    kv: KvType,
    passes: Vec<LoweredPass>,
    /// What the launches need compiled.
    pub units: HashSet<Unit>,
}

struct LoweredPass {
    kind: PassKind,
    ops: Vec<Op>,
    plan: ScratchPlan,
}

impl LoweredStage {
    /// Needs no card.
    pub fn new(program: &Arc<StageProgram>, limits: WindowLimits, kv: KvType) -> Self {
        let mut stage =
            Self { program: Arc::clone(program), limits, kv, passes: Vec::new(), units: HashSet::new() };
        let tables = &program.tables;
        let nowhere = Addresses {
            weights: vec![0; tables.weights.len()],
            page_tables: vec![Ptr::NULL; tables.caches.len()],
            ..Addresses::default()
        };
        let (no_plan, mut units) = (ScratchPlan::default(), HashSet::new());
        for &(kind, ref steps) in &program.passes {
            let (ops, mut groups): (Vec<_>, Vec<_>) = fuse(program, steps)
                .into_iter()
                .map(|(op, steps)| (op, Group { steps, workspace_bytes: 0 }))
                .unzip();
            for shape in WindowShape::largest(&limits) {
                let mut lowering = stage.lowering(kind, &shape, &nowhere, &no_plan, 1);
                lowering.begin_window();
                for (op, group) in ops.iter().zip(&mut groups) {
                    lowering.workspace = Arena::at(0);
                    lowering.op(op);
                    group.workspace_bytes = group.workspace_bytes.max(lowering.workspace.used_bytes());
                }
                units.extend(lowering.commands.into_iter().filter_map(|command| match command {
                    Command::Launch(launch) => Some(launch.unit),
                    _ => None,
                }));
            }
            let plan =
                ScratchPlan::new(&groups, program.carried, |value| value_bytes(&tables[value], &limits));
            stage.passes.push(LoweredPass { kind, ops, plan });
        }
        Self { units, ..stage }
    }

    pub fn scratch_bytes(&self) -> usize {
        self.passes.iter().map(|pass| pass.plan.bytes).fold(0, usize::max)
    }

    /// The scratch memory may be less than this stage's, if its large windows borrow theirs.
    pub fn card_memory(&self, arena: &mut Arena, scratch_bytes: usize) -> CardMemory {
        CardMemory {
            scratch: arena.take(scratch_bytes),
            lists: arena.take(self.most_list_bytes()),
            counters: arena.take(1),
            table: arena.take(self.program.tables.experts()),
            uses: arena.take(self.program.tables.experts()),
            prefetches: arena.take(1),
            best: arena.take(self.limits.outputs),
        }
    }

    pub fn pinned_staging(&self, arena: &mut Arena) -> PinnedStaging {
        let (experts, outputs) = (self.program.tables.experts(), self.limits.outputs);
        PinnedStaging {
            lists: arena.take(self.most_list_bytes()),
            inputs: InputSource::ALL
                .map(|source| arena.take(self.limits.tokens * self.program.input_width(source))),
            changed: arena.take(experts),
            changes: arena.take(experts),
            uses: arena.take(experts),
            routed: arena.take(1),
            staged: arena.take(experts),
            prefetches: arena.take(MOST_PREFETCHES),
            argmax: arena.take(outputs),
            probabilities: arena.take(outputs),
            maxima: arena.take(outputs * self.logit_blocks()),
            counters: arena.take(1),
            finished: arena.take(1),
        }
    }

    /// The length of a row of `PinnedStaging::maxima`.
    pub fn logit_blocks(&self) -> usize {
        let head = self.program.steps(PassKind::Main).and_then(<[Step]>::last);
        if let Some(Step::Logits(step)) = head {
            self.program.tables[step.input].width().div_ceil(LOGIT_BLOCK)
        } else {
            0
        }
    }

    fn lists(&self, arena: &mut Arena, kind: PassKind, shape: &WindowShape) -> Lists {
        let steps = self.program.steps(kind).unwrap_or_default();
        Lists::new(arena, shape, &tilings(steps, &self.program.tables, self.kv, shape), &self.limits)
    }

    fn most_list_bytes(&self) -> usize {
        let shapes = WindowShape::largest(&self.limits);
        let of_pass = |pass: &LoweredPass| {
            shapes.map(|shape| Arena::measure(|arena| self.lists(arena, pass.kind, &shape)))
        };
        self.passes.iter().flat_map(of_pass).fold(0, usize::max)
    }

    /// Writes a batch's lists, and the descriptor with their lengths, for the pass's first kernel to fetch.
    ///
    /// # Safety
    /// `pinned` was made by this stage, and the card is not using it. The batch fits the shape and the limits.
    pub unsafe fn write_batch(
        &self,
        pinned: &PinnedStaging,
        kind: PassKind,
        shape: &WindowShape,
        batch: &Batch<'_>,
        descriptor: WindowDescriptor,
    ) {
        let lists = self.lists(&mut Arena::at(pinned.lists.0), kind, shape);
        // SAFETY: by the caller's promise.
        unsafe { lists.write(shape, batch, kind.is_main(), descriptor) };
    }

    /// Hands a pass's commands to `issue` op by op, so that the card starts before the last is made.
    pub fn lower(
        &self,
        kind: PassKind,
        shape: &WindowShape,
        at: &Addresses,
        multiprocessors: usize,
        mut issue: impl FnMut(Command) -> Result<()>,
    ) -> Result<()> {
        let pass = self
            .passes
            .iter()
            .find(|pass| pass.kind == kind)
            .with_context(|| format!("the stage has no {kind:?} pass"))?;
        let mut lowering = self.lowering(kind, shape, at, &pass.plan, multiprocessors);
        lowering.begin_window();
        for (op, workspace) in pass.ops.iter().zip(&pass.plan.workspaces) {
            lowering.workspace = Arena::at(at.card.scratch.skip(workspace.start).0);
            lowering.op(op);
            assert!(
                lowering.workspace.used_bytes() <= workspace.len(),
                "an op outgrows its workspace in {shape:?}"
            );
            lowering.commands.drain(..).try_for_each(&mut issue)?;
        }
        lowering.end_window();
        lowering.commands.into_iter().try_for_each(issue)
    }

    fn lowering<'a>(
        &'a self,
        kind: PassKind,
        shape: &'a WindowShape,
        at: &'a Addresses,
        plan: &'a ScratchPlan,
        multiprocessors: usize,
    ) -> Lowering<'a> {
        Lowering {
            tables: &self.program.tables,
            limits: &self.limits,
            kv: self.kv,
            multiprocessors,
            kind,
            shape,
            at,
            lists: self.lists(&mut Arena::at(at.card.lists.0), kind, shape),
            plan,
            workspace: Arena::at(0),
            exchanges: 0,
            commands: Vec::new(),
        }
    }
}
