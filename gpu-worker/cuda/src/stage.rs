//! Runs a stage's passes on a card: small ones as captured graphs, large ones launch by launch.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use terrace_board::MailboxAddresses;
use terrace_cuda::args::{self, Range, SMALL_WINDOW_TOKENS, WindowDescriptor};
use terrace_cuda::{Addresses, Arena, Card, Graph, Kernels, LoweredStage, Ptr, WindowShape, copy_ranges};
use terrace_device::{
    Buffer, COPY_PATIENCE, Costs, Counters, Outcome, PageTables, Pass, Prefetching, Scratch, Setup, Sizes,
    StageRunner, StagedExperts,
};
use terrace_ids::WorkerId;
use terrace_program::passes::banks_of;
use terrace_program::steps::InputSource;
use terrace_program::{PassKind, StageProgram};

use crate::issue::Issuer;

/// The link's rate is measured on this much.
const PULL_PROBE_BYTES: usize = 16 << 20;
/// The probe is repeated for this long, since a card that has been idle may have slowed its link to save power.
const PULL_PROBE_TIME: Duration = Duration::from_millis(100);
/// The first round may take all that time, while the driver loads the kernel.
const PULL_PROBE_ROUNDS: u32 = 3;

/// About the time from a small window's picks until the products read their weights, in which those come to L2.
const WARMING_TIME: Duration = Duration::from_micros(4);

/// Where the stream waits for helpers, each depth of proposals needs graphs of its own. They are made for up to this many
/// sequences.
const DEEP_GRAPH_TOKENS: usize = 2;

/// What a stage's runner allocates on its card: scratch memory and page tables. It needs no card.
pub fn stage_scratch_bytes(program: &Arc<StageProgram>, sizes: &Sizes) -> usize {
    let lowered = LoweredStage::new(program, sizes.limits(), sizes.kv);
    let elements: usize = program.caches().into_iter().map(|id| sizes.cache(program, id).0).sum();
    let scratch_bytes = window_scratch_bytes(program, sizes, sizes.own_tokens());
    Arena::measure(|arena| lowered.card_memory(arena, scratch_bytes)) + elements * size_of::<u64>()
}

/// The scratch memory of a window of up to this many tokens. It needs no card.
pub fn window_scratch_bytes(program: &Arc<StageProgram>, sizes: &Sizes, tokens: usize) -> usize {
    LoweredStage::new(program, sizes.limits_for(tokens), sizes.kv).scratch_bytes()
}

/// What a graph is captured for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct GraphKey {
    kind: PassKind,
    shape: WindowShape,
    /// A stream that waits has its done words' addresses built in, which depend on these. Otherwise they are 0.
    parity: u64,
    first_exchange: usize,
}

pub struct CudaStage {
    setup: Setup,
    multiprocessors: usize,
    /// For the largest window. It lays out the lists and the pinned memory of all.
    lowered: LoweredStage,
    /// For the runner's own scratch memory, and for each size of borrowed one so far, by their tokens.
    sized: HashMap<usize, LoweredStage>,
    own_scratch: Ptr<u8>,
    /// By `InputSource`.
    input_widths: [usize; 3],
    /// As in `WindowDescriptor`.
    warm_bytes: usize,
    at: Addresses,
    issuer: Issuer,
    graphs: HashMap<GraphKey, Graph>,
}

impl CudaStage {
    pub fn new(
        card: Card,
        kernels: Kernels,
        lowered: LoweredStage,
        setup: &Setup,
        weights: &[Buffer],
    ) -> Result<Self> {
        let (program, sizes) = (&lowered.program, &setup.sizes);
        let page_tables = Arena::on_card(card, |arena| {
            let mut tables = vec![Ptr::NULL; program.tables.caches.len()];
            program.caches().into_iter().for_each(|id| tables[id.0] = arena.take(sizes.cache(program, id).0));
            tables
        })?;
        let own = LoweredStage::new(program, sizes.limits_for(sizes.own_tokens()), sizes.kv);
        let at = Addresses {
            weights: weights.iter().map(|weight| weight.address()).collect(),
            page_tables,
            card: Arena::on_card(card, |arena| lowered.card_memory(arena, own.scratch_bytes()))?,
            pinned: Arena::pinned(card, |arena| lowered.pinned_staging(arena))?,
            landed: [setup.worker, WorkerId::Peer]
                .map(|tier| Ptr::at(setup.board.landed(tier).as_ptr() as u64)),
            progress: Ptr::at(setup.board.vitals(setup.worker).progress.as_ptr() as u64),
            watches_abort: setup.sizes.geometry.stages > 1,
        };
        Ok(Self {
            setup: setup.clone(),
            multiprocessors: card.multiprocessors,
            sized: HashMap::from([(sizes.own_tokens(), own)]),
            own_scratch: at.card.scratch,
            input_widths: InputSource::ALL.map(|source| program.input_width(source)),
            warm_bytes: (card.read_rate()? * WARMING_TIME.as_secs_f64()) as usize,
            lowered,
            issuer: Issuer::new(card, kernels, setup, &at)?,
            at,
            graphs: HashMap::new(),
        })
    }

    fn graph_key(&self, kind: PassKind, tokens: usize, window: u64, first_exchange: usize) -> GraphKey {
        let shape = WindowShape::any_of(tokens, &self.setup.sizes.limits());
        if self.setup.shares_hardware {
            let shape = WindowShape { stream_waits: self.setup.sizes.geometry.helpers().len(), ..shape };
            GraphKey { kind, shape, parity: window % 2, first_exchange }
        } else {
            GraphKey { kind, shape, parity: 0, first_exchange: 0 }
        }
    }

    /// # Safety
    /// As for `Issuer::issue`.
    unsafe fn issue(
        &mut self,
        key: GraphKey,
        scratch: Option<Scratch>,
        mut staged: Option<&mut StagedExperts<'_>>,
    ) -> Result<()> {
        let Self { setup, issuer, lowered: largest, .. } = self;
        let (sizes, tokens) =
            (&setup.sizes, scratch.map_or(setup.sizes.own_tokens(), |scratch| scratch.tokens));
        let lower = || LoweredStage::new(&largest.program, sizes.limits_for(tokens), sizes.kv);
        let lowered = self.sized.entry(tokens).or_insert_with(lower);
        self.at.card.scratch = match scratch {
            Some(scratch) => Ptr::at(scratch.memory.get(0, lowered.scratch_bytes())?.address()),
            None => self.own_scratch,
        };
        lowered.lower(key.kind, &key.shape, &self.at, self.multiprocessors, |command| {
            // SAFETY: by the caller's promise.
            unsafe { issuer.issue(command, key.parity, key.first_exchange, staged.as_deref_mut()) }
        })
    }

    /// Puts a pass in pinned memory.
    ///
    /// # Safety
    /// The pass fits the shape and the setup, and the card has finished the one before.
    unsafe fn write(&self, pass: &Pass<'_>, shape: &WindowShape) {
        let (board, stage, pinned) = (&self.setup.board, self.setup.stage(), &self.at.pinned);
        let mut mailboxes = [MailboxAddresses::default(); 2];
        for (addresses, mailbox) in mailboxes.iter_mut().zip(board.mailboxes(stage, pass.window)) {
            *addresses = mailbox.addresses();
        }
        let Prefetching { most, hit, mixer, cpu, patience_ns } = pass.prefetching;
        let prefetching = args::Prefetching { most: most as u32, hit, mixer, cpu, patience_ns };
        let Costs { hit, link, prefetched, cpu, cpu_token } = pass.costs;
        let descriptor = WindowDescriptor {
            changes: pass.table.len() as u32,
            id: pass.window,
            stamp: self.issuer.passes,
            slots: pass.experts.slots.address(),
            staging: pass.staging.memory.address(),
            store: pass.experts.store.address(),
            pullable_bytes: pass.experts.store.bytes() as u64,
            copy_patience_ns: COPY_PATIENCE.as_nanos() as u64,
            costs: args::Costs { hit, link, prefetched, cpu, cpu_token },
            prefetching,
            staged_bytes: pass.staging.area.expert_bytes as u32,
            wait_for_copies: pass.wait_for_copies.into(),
            times_exchanges: pass.times_exchanges.into(),
            warm_bytes: self.warm_bytes as u32,
            first_exchange: pass.first_exchange as u32,
            mailboxes,
            logits: Ptr::at(board.logits_target(pass.window).addr() as u64),
            hand_over: Ptr::at(board.residual(stage, pass.window).addr() as u64),
            ..WindowDescriptor::default()
        };
        // SAFETY: `pinned_staging` sized each part for the largest pass, and the caller promises the rest.
        unsafe {
            pinned.changed.write_all(pass.table.iter().map(|&(expert, _)| expert));
            pinned.changes.write_all(pass.table.iter().map(|&(_, entry)| entry));
            self.lowered.write_batch(pinned, pass.kind, shape, pass.batch, descriptor);
        }
    }

    /// What the pass that has just finished left in pinned memory.
    fn outcome(&self, outputs: usize) -> Outcome<'_> {
        let pinned = &self.at.pinned;
        // SAFETY: `pinned_staging` sized these, and the card leaves them until the next `run`, which needs `&mut self`.
        unsafe {
            let args::Counters {
                hits,
                peer_hits,
                misses,
                cpu_pairs,
                cpu_experts,
                pulled_experts,
                prefetched_experts,
                file_reads,
                prefetches,
                helper_wait_ns,
                copy_wait_ns,
                timed_hits,
                timed_hits_ns,
                busy_ns: card_ns,
                exchanges_ns,
                ..
            } = pinned.counters.read_all(1)[0];
            Outcome {
                argmax: pinned.argmax.read_all(outputs),
                maxima: Some(pinned.maxima.read_all(outputs * self.lowered.logit_blocks())),
                probabilities: pinned.probabilities.read_all(outputs),
                uses: pinned.uses.read_all(self.lowered.program.tables.experts()),
                counters: Counters {
                    hits,
                    peer_hits,
                    misses,
                    cpu_pairs,
                    cpu_experts,
                    pulled_experts,
                    prefetched_experts,
                    file_reads,
                    prefetches,
                    helper_wait_ns,
                    copy_wait_ns,
                    timed_hits,
                    timed_hits_ns,
                    card_ns,
                    exchanges_ns,
                },
            }
        }
    }
}

impl StageRunner for CudaStage {
    /// Captures a graph of each pass for each small window.
    fn prepare(&mut self, caches: &PageTables) -> Result<()> {
        for id in self.lowered.program.caches() {
            let addresses: Vec<u64> = caches[id.0].iter().map(|element| element.address()).collect();
            let (table, bytes) = (self.at.page_tables[id.0], size_of_val(&addresses[..]));
            ensure!(
                addresses.len() == self.setup.sizes.cache(&self.lowered.program, id).0,
                "a page table's length"
            );
            // SAFETY: the table is unused and as long. The driver reads unregistered memory before the call returns.
            unsafe { self.issuer.stream.copy(table.0, addresses.as_ptr() as u64, bytes)? };
        }
        self.issuer.stream.synchronize()?;
        let (program, geometry) = (Arc::clone(&self.lowered.program), self.setup.sizes.geometry);
        let main_exchanges = banks_of(program.steps(PassKind::Main).unwrap_or_default()).len();
        for &(kind, ref steps) in &program.passes {
            let earlier_exchanges = if kind.is_main() { 0 } else { main_exchanges };
            let proposes = !kind.is_main() && !banks_of(steps).is_empty();
            for tokens in 1..=SMALL_WINDOW_TOKENS.min(geometry.small_tokens) {
                let depths = if proposes && tokens <= DEEP_GRAPH_TOKENS {
                    geometry.exchanges - geometry.banks + 1
                } else {
                    1
                };
                for (first_exchange, window) in
                    (earlier_exchanges..).take(depths).flat_map(|at| [(at, 0), (at, 1)])
                {
                    let key = self.graph_key(kind, tokens, window, first_exchange);
                    let is_used = match kind {
                        PassKind::Forecasting => self.setup.may_forecast(tokens),
                        kind => kind != PassKind::KvOnly,
                    };
                    if is_used && !self.graphs.contains_key(&key) {
                        self.issuer.stream.begin_capture()?;
                        // SAFETY: the commands are only captured. `run` replays them.
                        unsafe { self.issue(key, None, None)? };
                        self.graphs.insert(key, self.issuer.stream.end_capture()?);
                    }
                }
            }
        }
        self.issuer.stream.synchronize()
    }

    fn input(&mut self, source: InputSource, values: usize) -> &mut [f32] {
        assert!(values <= self.setup.sizes.limits().tokens * self.input_widths[source as usize]);
        // SAFETY: `pinned_staging` made it that long, and the card reads it only within `run`, which needs `&mut self`.
        unsafe {
            std::slice::from_raw_parts_mut(self.at.pinned.inputs[source as usize].0 as *mut f32, values)
        }
    }

    unsafe fn run(
        &mut self,
        pass: &Pass<'_>,
        staged: Option<&mut StagedExperts<'_>>,
        meanwhile: &mut dyn FnMut(),
    ) -> Result<Outcome<'_>> {
        self.issuer.passes += 1;
        let key = self.graph_key(pass.kind, pass.batch.tokens(), pass.window, pass.first_exchange);
        let (sequences, outputs) = (pass.batch.sequences.len(), pass.batch.outputs.len());
        // SAFETY: by the caller's promise, and the last `run` waited for the card.
        unsafe {
            if let Some(graph) = self.graphs.get(&key).filter(|_| staged.is_none()) {
                self.write(pass, &key.shape);
                self.issuer.stream.replay(graph)?;
                meanwhile();
            } else {
                meanwhile();
                let shape = WindowShape { sequences, outputs, stages_experts: staged.is_some(), ..key.shape };
                self.write(pass, &shape);
                self.issue(GraphKey { shape, ..key }, pass.scratch, staged)?;
            }
            self.issuer.finish(&pass.staging, &self.lowered.program.tables.banks)?;
        }
        Ok(self.outcome(outputs))
    }

    unsafe fn pull_rate(&mut self, memory: Buffer) -> Result<f64> {
        let Issuer { stream, kernels, .. } = &mut self.issuer;
        let scratch_bytes = self.sized[&self.setup.sizes.own_tokens()].scratch_bytes();
        let bytes = memory.bytes().min(PULL_PROBE_BYTES).min(scratch_bytes) / 16 * 16;
        let ranges = [
            Range::of(self.own_scratch, Ptr::at(memory.address()), bytes),
            Range::default(),
            Range::default(),
        ];
        let (mut best, first_began) = (0.0, Instant::now());
        for _ in
            (0..).take_while(|&round| round < PULL_PROBE_ROUNDS || first_began.elapsed() < PULL_PROBE_TIME)
        {
            let began = Instant::now();
            // SAFETY: the scratch memory is that large and idle, and the caller vouches for the source.
            unsafe { stream.launch(kernels, copy_ranges(ranges))? };
            stream.synchronize()?;
            best = f64::max(best, bytes as f64 / began.elapsed().as_secs_f64());
        }
        Ok(best)
    }
}
