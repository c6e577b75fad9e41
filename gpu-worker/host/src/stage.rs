//! Runs a stage's passes on the CPU. Each step is complete when its kernel returns.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use terrace_board::Memory;
use terrace_device::{Buffer, Dispatch, Outcome, PageTables, Pass, Setup, Sizes, StageRunner, StagedExperts};
use terrace_ids::TableEntry;
use terrace_program::passes::{Group, ScratchPlan, leading_projections};
use terrace_program::steps::{HandOver, InputSource, Logits, Project};
use terrace_program::{PassKind, StageProgram, Step};
use terrace_sampler::NO_TOKEN;
use terrace_simd::{Kernels, MOST_HEAD_VALUES, Operands, value_bytes, workspace_bytes};

use crate::exchange::{Exchanges, Routing};

/// A step. A product takes the others of its input that follow it along.
struct Op {
    step: Step,
    projections: Vec<Project>,
}

struct PlannedPass {
    kind: PassKind,
    ops: Vec<Op>,
    plan: ScratchPlan,
}

/// For the windows of up to this many tokens.
fn plan_passes(program: &StageProgram, sizes: &Sizes, tokens: usize) -> Vec<PlannedPass> {
    let plan_pass = |(kind, steps): &(PassKind, Vec<Step>)| {
        let (mut rest, mut ops, mut groups) = (&steps[..], Vec::new(), Vec::new());
        while let Some(&step) = rest.first() {
            let projections = leading_projections(rest);
            let steps = rest.split_off(..projections.len().max(1)).expect("the steps are there");
            groups.push(Group { steps, workspace_bytes: 0 });
            ops.push(Op { step, projections });
        }
        let plan = ScratchPlan::new(&groups, program.carried, |value| {
            value_bytes(&program.tables[value], &sizes.limits_for(tokens))
        });
        PlannedPass { kind: *kind, ops, plan }
    };
    program.passes.iter().map(plan_pass).collect()
}

fn values_bytes(passes: &[PlannedPass]) -> usize {
    passes.iter().map(|pass| pass.plan.bytes).fold(0, usize::max)
}

/// The scratch memory of a window of up to this many tokens.
pub fn window_scratch_bytes(program: &StageProgram, sizes: &Sizes, tokens: usize) -> usize {
    values_bytes(&plan_passes(program, sizes, tokens))
}

/// The values of the windows that borrow nothing, and about the most that the kernels' own buffers grow to.
pub fn scratch_bytes(setup: &Setup, program: &StageProgram) -> usize {
    let workspaces =
        program.all_steps().map(|step| workspace_bytes(step, &setup.sizes.limits(), setup.threads));
    window_scratch_bytes(program, &setup.sizes, setup.sizes.own_tokens()) + workspaces.fold(0, usize::max)
}

pub struct HostStage {
    setup: Setup,
    program: Arc<StageProgram>,
    /// For the runner's own scratch memory, and for each size of borrowed one so far, by their tokens.
    passes: HashMap<usize, Vec<PlannedPass>>,
    memory: terrace_simd::StageMemory,
    scratch: Memory,
    /// By `InputSource`.
    inputs: [Vec<f32>; 3],
    kernels: Kernels,
    routing: Routing,
    best: Best,
}

/// For each output row of the last pass.
#[derive(Default)]
struct Best {
    argmax: Vec<u32>,
    probabilities: Vec<f32>,
}

impl HostStage {
    pub fn new(
        setup: &Setup,
        program: &Arc<StageProgram>,
        weights: &[Buffer],
        kernels: Kernels,
    ) -> Result<Self> {
        for step in program.all_steps() {
            if let Step::Attention(step) = step {
                let (size, most) = (step.shape.head_size, MOST_HEAD_VALUES);
                ensure!(
                    size <= most,
                    "attention heads have {size} values, and the host device takes up to {most}"
                );
            }
        }
        let (own_tokens, experts) = (setup.sizes.own_tokens(), program.tables.experts());
        let passes = plan_passes(program, &setup.sizes, own_tokens);
        Ok(Self {
            setup: setup.clone(),
            program: Arc::clone(program),
            memory: terrace_simd::StageMemory {
                kv: setup.sizes.kv,
                weights: weights.iter().map(|weight| weight.as_ptr().cast_const()).collect(),
                caches: Vec::new(),
            },
            scratch: Memory::private(values_bytes(&passes))
                .context("cannot map the host device's scratch memory")?,
            passes: HashMap::from([(own_tokens, passes)]),
            inputs: Default::default(),
            kernels,
            routing: Routing {
                table: vec![TableEntry::default(); experts],
                uses: vec![0; experts],
                dispatch: Dispatch::default(),
            },
            best: Best::default(),
        })
    }
}

impl StageRunner for HostStage {
    fn prepare(&mut self, caches: &PageTables) -> Result<()> {
        let addresses = |table: &Vec<Buffer>| table.iter().map(|element| element.as_ptr()).collect();
        self.memory.caches = caches.iter().map(addresses).collect();
        Ok(())
    }

    fn input(&mut self, source: InputSource, values: usize) -> &mut [f32] {
        let rows = &mut self.inputs[source as usize];
        rows.resize(values, 0.0);
        rows
    }

    unsafe fn run(
        &mut self,
        pass: &Pass<'_>,
        mut staged: Option<&mut StagedExperts<'_>>,
        meanwhile: &mut dyn FnMut(),
    ) -> Result<Outcome<'_>> {
        meanwhile();
        let Self { setup, program, passes, memory, scratch, inputs, kernels, routing, best } = self;
        let tokens = pass.scratch.map_or(setup.sizes.own_tokens(), |borrowed| borrowed.tokens);
        let passes = passes.entry(tokens).or_insert_with(|| plan_passes(program, &setup.sizes, tokens));
        let scratch = match pass.scratch {
            Some(borrowed) => borrowed.memory.get(0, values_bytes(passes))?.as_ptr(),
            None => std::ptr::slice_from_raw_parts_mut(scratch.as_ptr(), scratch.len()),
        };
        let planned =
            passes.iter().find(|each| each.kind == pass.kind).context("the stage has no such pass")?;
        kernels.pool().pin_caller();
        best.argmax.clear();
        best.probabilities.clear();
        // SAFETY: the runner's own scratch memory is its alone, and the caller promises the rest.
        let (scratch, mut exchanges) =
            unsafe { (&mut *scratch, Exchanges::new(setup, &program.tables.banks, pass, routing)) };
        for op in &planned.ops {
            if exchanges.is_aborted() {
                break;
            }
            // SAFETY: by the caller's promise.
            let operands =
                &unsafe { Operands::new(&program.tables, memory, pass.batch, &planned.plan, scratch) };
            match &op.step {
                Step::Input(step) => kernels.copy_in(&inputs[step.source as usize], step.out, operands),
                Step::Norm(step) => kernels.norm(step, operands),
                Step::Project(_) => kernels.project(&op.projections, operands),
                Step::Quantize(step) => kernels.quantize(step, operands),
                Step::FeedForward(step) => kernels.feed_forward(step, operands),
                Step::AddResidual(step) => kernels.add_residual(step, operands),
                Step::HyperDown(step) => kernels.hyper_down(step, operands),
                Step::HyperMix(step) => kernels.hyper_mix(step, operands),
                Step::MtpInput(step) => kernels.mtp_input(step, operands),
                Step::Attention(step) => kernels.attention(step, operands),
                Step::Indexer(step) => kernels.indexer(step, operands),
                Step::GatedDeltaNet(step) => kernels.gated_delta_net(step, operands),
                Step::NgramMix(step) => kernels.ngram_mix(step, operands),
                Step::Route(step) => kernels.route(step, operands),
                Step::Experts(step) => exchanges.experts(kernels, step, operands, staged.as_deref_mut())?,
                Step::Combine(step) => exchanges.combine(kernels, step, operands),
                Step::Gather(step) => kernels.gather(step, operands),
                // SAFETY: by the caller's promise.
                Step::Logits(step) => unsafe { logits(kernels, step, operands, setup, pass, best) },
                // SAFETY: by the caller's promise.
                Step::HandOver(step) => unsafe { hand_over(step, operands, setup, pass) },
            }
        }
        let counters = exchanges.counters;
        Ok(Outcome {
            argmax: &best.argmax,
            maxima: None,
            probabilities: &best.probabilities,
            uses: &routing.uses,
            counters,
        })
    }

    unsafe fn pull_rate(&mut self, memory: Buffer) -> Result<f64> {
        if self.setup.shares_hardware || memory.bytes() == 0 {
            return Ok(0.0);
        }
        // SAFETY: by the caller's promise.
        let bytes = unsafe { &*memory.as_ptr() };
        // The first reading fills the page tables.
        self.kernels.read_through(bytes);
        let began = Instant::now();
        self.kernels.read_through(bytes);
        Ok(bytes.len() as f64 / began.elapsed().as_secs_f64())
    }
}

/// # Safety
/// Nobody else uses the window's logits on the board.
unsafe fn logits(
    kernels: &Kernels,
    step: &Logits,
    operands: &Operands<'_>,
    setup: &Setup,
    pass: &Pass<'_>,
    best: &mut Best,
) {
    let (vocab, rows) = (operands.width(step.input), operands.floats_mut(step.input));
    for (index, (row, output)) in rows.chunks_exact_mut(vocab).zip(&pass.batch.outputs).enumerate() {
        let argmax = kernels.finish_logits(row, step);
        best.argmax.push(argmax.unwrap_or(NO_TOKEN));
        if !pass.kind.is_main() {
            best.probabilities
                .push(argmax.map_or(0.0, |argmax| kernels.probability(row, row[argmax as usize])));
        } else if output.logits {
            // SAFETY: by the caller's promise.
            let target = unsafe { &mut *setup.board.logits_target(pass.window) };
            target[index * vocab..][..vocab].copy_from_slice(row);
        }
    }
}

/// # Safety
/// Nobody else uses the window's residual on the board.
unsafe fn hand_over(step: &HandOver, operands: &Operands<'_>, setup: &Setup, pass: &Pass<'_>) {
    // SAFETY: by the caller's promise.
    let (rows, target) =
        (operands.floats(step.input), unsafe { &mut *setup.board.residual(setup.stage(), pass.window) });
    target[..rows.len()].copy_from_slice(rows);
}
