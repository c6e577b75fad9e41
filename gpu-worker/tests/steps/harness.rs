//! Loads a case onto a device, and runs passes of it there.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use terrace_board::{Board, Geometry, Memory, MemoryFile};
use terrace_device::{
    Buffer, Costs, Counters, CpuHelp, Device, ExpertMemory, ExpertSource, Fetch, PageTables, Pass,
    Prefetching, Queue, Rates, Scratch, Setup, Sizes, StageRunner, StagedExperts, Staging, StagingArea,
    Transfer,
};
use terrace_ids::{Helper, PAGE_TOKENS, Place, SMALL_WINDOW_TOKENS, TableEntry, WorkerId};
use terrace_program::passes::banks_of;
use terrace_program::steps::InputSource;
use terrace_program::{Bank, Batch, OutputRow, PassKind, Sequence, StageProgram, Step, Weight};
use terrace_scalar::cases::Case;

use crate::helper::{self, Orders};
use crate::targets::Target;

/// The most tokens past a prompt's end, as rejected drafts.
pub const MOST_DRAFTS: usize = 2;
/// Enough for two sequences to read one state each and write another, or to have four sliding pages each.
const STATES: usize = 8;
/// A larger window borrows its scratch memory.
const OWN_TOKENS: usize = 40;
/// So few that a large window's order is often cut down to them.
pub const CPU_PAIRS: usize = 50;
pub const COSTS: Costs = Costs { hit: 1.625, link: 5.125, prefetched: 0.0, cpu: 0.75, cpu_token: 0.25 };

/// Every third expert is in a slot, and the others are in RAM.
pub fn is_in_a_slot(expert: usize) -> bool {
    expert.is_multiple_of(3)
}

/// One token of a window: that of a prompt, at a position.
#[derive(Clone, Copy)]
pub struct Token {
    pub prompt: usize,
    pub position: usize,
    pub is_output: bool,
}

/// What a pass gave. The first three have an entry for each output, or for each token if the pass hands over.
pub struct Results {
    pub rows: Vec<Vec<f32>>,
    pub argmax: Vec<u32>,
    pub probabilities: Vec<f32>,
    pub uses: Vec<u32>,
    pub counters: Counters,
}

pub struct Harness<'a> {
    pub case: &'a Case,
    pub setup: Setup,
    pub orders: Orders,
    program: Arc<StageProgram>,
    runner: Box<dyn StageRunner>,
    experts: ExpertMemory,
    scratch: Scratch,
    staging: (StagingArea, Buffer),
    rates: Rates,
    /// As in `Pass` and `CpuHelp`.
    pub prefetching: Prefetching,
    pub fixed_share: Option<f32>,
    table: Vec<TableEntry>,
    pub window: u64,
    /// In the window so far.
    exchanges: usize,
}

struct Uploader {
    device: &'static dyn Device,
    queue: Box<dyn Queue>,
}

impl Uploader {
    fn upload(&mut self, bytes: &[u8]) -> Buffer {
        let target = self.device.allocate(bytes.len()).unwrap();
        // SAFETY: the target is new, and the source outlives the copy.
        unsafe {
            self.queue
                .copy(Transfer::new(target, Buffer::from_raw(bytes.as_ptr() as u64, bytes.len())))
                .unwrap()
        };
        assert!(self.queue.finish(Duration::from_secs(60)).unwrap());
        target
    }

    fn weights(&mut self, case: &Case) -> Vec<Buffer> {
        let weights = case.weights.trunk.iter().zip(&case.program.tables.weights);
        weights.map(|(data, &weight)| self.upload(&data.device_bytes(weight))).collect()
    }

    /// The caches start as NaN in every KV type. Their elements lie apart and in reverse, so only the page table finds them.
    fn caches(&mut self, program: &StageProgram, sizes: &Sizes) -> PageTables {
        let table = |id| {
            let (elements, bytes) = sizes.cache(program, id);
            let all = self.upload(&vec![0xff; elements * (bytes + 48)]);
            (0..elements).rev().map(|element| all.part(element * (bytes + 48), bytes)).collect()
        };
        program.caches().into_iter().map(table).collect()
    }

    /// Each expert has the same offset among the slots and in the store. Where it is not said to be, there is NaN.
    fn experts(&mut self, case: &Case) -> (ExpertMemory, Vec<TableEntry>) {
        let (mut slots, mut store, mut table) = (Vec::new(), Vec::new(), Vec::new());
        for (bank, experts) in case.program.tables.banks.iter().zip(&case.weights.experts) {
            for (expert, data) in experts.iter().enumerate() {
                let (offset, in_slot) = (slots.len() as u64, is_in_a_slot(expert));
                let place = if in_slot { Place::Slot(offset) } else { Place::Ram(offset) };
                table.push(TableEntry { now: place.word(), ..TableEntry::default() });
                let (holder, other) =
                    if in_slot { (&mut slots, &mut store) } else { (&mut store, &mut slots) };
                holder.extend(data.device_bytes(Weight::Mlp(bank.layout)));
                other.resize(holder.len(), 0xff);
            }
        }
        if table.is_empty() {
            return Default::default();
        }
        let registered = Buffer::of(Box::leak(Box::new(Memory::private(store.len()).unwrap())));
        // SAFETY: the mapping is new.
        unsafe { (*registered.as_ptr()).copy_from_slice(&store) };
        self.device.register(registered).unwrap();
        (ExpertMemory { slots: self.upload(&slots), store: registered }, table)
    }
}

fn geometry(case: &Case) -> Geometry {
    let (tables, window_tokens) = (&case.program.tables, 2 * case.tokens() + MOST_DRAFTS);
    let (stages, width) = match *case.steps().last().unwrap() {
        Step::Logits(step) => (1, tables[step.input].width()),
        Step::HandOver(step) => (2, tables[step.input].width()),
        step => panic!("{} ends with {step:?}", case.name),
    };
    let routed =
        case.steps().iter().find_map(|step| if let Step::Experts(step) = step { Some(step) } else { None });
    Geometry {
        stages,
        peers: 0,
        banks: tables.banks.len(),
        exchanges: 2 * tables.banks.len(),
        hidden: routed.map_or(0, |step| step.bank.layout.gate.cols),
        residual_width: width,
        vocab: width,
        experts: routed.map_or(1, |step| step.bank.experts),
        experts_used: routed.map_or(1, |step| step.used),
        window_tokens,
        own_tokens: OWN_TOKENS,
        small_tokens: SMALL_WINDOW_TOKENS,
        cpu_pairs: CPU_PAIRS,
        float_inputs: 1,
        output_rows: window_tokens,
    }
}

struct FromStore(Buffer);

impl ExpertSource for FromStore {
    fn add_from_store(&self, fetch: &mut Fetch, offset: u64, target: Buffer) -> Result<()> {
        fetch.transfers.push(Transfer::new(target, self.0.get(offset, target.bytes())?));
        Ok(())
    }

    fn add_from_file(&self, _: &mut Fetch, _: &Bank, expert: usize, _: Buffer) -> Result<()> {
        panic!("expert {expert} is in RAM")
    }
}

impl<'a> Harness<'a> {
    pub fn new(case: &'a Case, target: Target) -> Self {
        let (device, geometry, context_tokens) =
            (target.device(), geometry(case), case.tokens() + MOST_DRAFTS);
        let [control, bulk] = ["control", "bulk"].map(|name| MemoryFile::new(name).unwrap());
        let board = Arc::new(Board::create(geometry, &control, &bulk).unwrap());
        let (shares_hardware, threads, simd) = match target {
            Target::Host { level, threads } => (true, threads, level.name()),
            Target::Card { is_crowded } => {
                for region in Box::leak(Box::new(Arc::clone(&board))).regions() {
                    device.register(Buffer::of(region)).unwrap();
                }
                (is_crowded, 0, "")
            }
        };
        let sizes = Sizes {
            geometry,
            kv: case.kv,
            context_tokens,
            pages: 2 * context_tokens.div_ceil(PAGE_TOKENS),
            // A card's large windows read copies of the others.
            resident_pages: context_tokens.div_ceil(PAGE_TOKENS),
            states: STATES,
        };
        let worker = WorkerId::Stage(0);
        let setup = Setup {
            board,
            worker,
            sizes,
            shares_hardware,
            forecasts: true,
            threads,
            cores: Vec::new(),
            simd: simd.into(),
        };

        let (program, mut uploader) =
            (Arc::new(case.program.clone()), Uploader { device, queue: device.queue().unwrap() });
        let mut runner = device.stage(&setup, &program, &uploader.weights(case)).unwrap();
        runner.prepare(&uploader.caches(&program, &sizes)).unwrap();
        let scratch_bytes = device.window_scratch_bytes(&setup, &program, geometry.window_tokens);
        let scratch =
            Scratch { tokens: geometry.window_tokens, memory: device.allocate(scratch_bytes).unwrap() };
        let ((experts, table), mut orders) = (uploader.experts(case), Orders::default());
        if !table.is_empty() {
            orders = helper::start(Arc::clone(&setup.board), program.tables.banks.clone(), experts.store);
        }
        let (area, rates) =
            (StagingArea::own(&program, &geometry), Rates::of_stage(&program, &geometry, 0.0));
        let staging = (area, device.allocate(area.bytes()).unwrap());
        Self {
            case,
            setup,
            orders,
            program,
            runner,
            experts,
            scratch,
            staging,
            rates,
            prefetching: Prefetching::default(),
            fixed_share: None,
            table,
            window: 0,
            exchanges: 0,
        }
    }

    pub fn next_window(&mut self) {
        (self.window, self.exchanges) = (self.window + 1, 0);
        assert!(self.setup.board.mailbox(0, self.window, Helper::Cpu).doorbell().arm(self.window));
    }

    /// A pass of the current window on some tokens of the first prompt, for a program with no caches.
    pub fn run_tokens(&mut self, kind: PassKind, positions: std::ops::Range<usize>) -> Results {
        let sequence = Sequence { position: 0, tokens: positions.len(), pages: &[0], ..Sequence::default() };
        let tokens = Vec::from_iter(positions.map(|position| Token { prompt: 0, position, is_output: true }));
        self.run(kind, vec![sequence], &tokens)
    }

    /// A pass of the current window. `tokens` are those of all the sequences.
    pub fn run(&mut self, kind: PassKind, sequences: Vec<Sequence<'_>>, tokens: &[Token]) -> Results {
        let Self { case, program, setup, table, rates, .. } = self;
        let geometry = setup.sizes.geometry;
        let hands_over = geometry.stages > 1;
        let outputs = tokens.iter().enumerate().filter(|(_, token)| token.is_output && !hands_over);
        let batch = Batch {
            sequences,
            rotary: tokens.iter().map(|token| case.prompts[token.prompt].rotary[token.position]).collect(),
            outputs: outputs.map(|(token, _)| OutputRow { token, logits: true }).collect(),
        };
        for source in InputSource::ALL {
            let width = program.input_width(source);
            let row = |token: &Token| {
                &case.prompts[token.prompt].inputs[source as usize][token.position * width..][..width]
            };
            let rows = Vec::from_iter(tokens.iter().flat_map(row).copied());
            self.runner.input(source, rows.len()).copy_from_slice(&rows);
        }

        let (banks, source) =
            (&program.tables.banks[banks_of(program.steps(kind).unwrap())], FromStore(self.experts.store));
        let staging = Staging { area: self.staging.0, memory: self.staging.1, source: &source };
        let (place, busy_ns) = (&|expert: usize| Place::from_word(table[expert].now), &|| 0);
        let cpu =
            CpuHelp { most_pairs: CPU_PAIRS, fixed_share: self.fixed_share, busy_ns, is_aborted: &|| false };
        let mut staged = (tokens.len() > SMALL_WINDOW_TOKENS)
            .then(|| StagedExperts::new(staging, cpu, rates, place, tokens.len() * geometry.experts_used));
        let entries = Vec::from_iter((0..).zip(table.iter().copied()));
        let pass = Pass {
            window: self.window,
            kind,
            first_exchange: self.exchanges,
            batch: &batch,
            table: &entries,
            experts: self.experts,
            scratch: (tokens.len() > OWN_TOKENS).then_some(self.scratch),
            staging,
            costs: COSTS,
            prefetching: self.prefetching,
            wait_for_copies: false,
            times_exchanges: true,
        };
        let (board, exchanges) = (Arc::clone(&setup.board), banks.len());
        let mailbox = board.mailbox(0, self.window, Helper::Cpu);
        let result =
            if hands_over { board.residual(0, self.window) } else { board.logits_target(self.window) };
        mailbox.open();
        // SAFETY: all memory is the device's and this test's alone, and the geometry has room for two whole prompts.
        let (outcome, rows) = unsafe {
            (*result).fill(f32::NAN);
            (self.runner.run(&pass, staged.as_mut(), &mut || {}).unwrap(), &*result)
        };
        mailbox.close();
        self.exchanges += exchanges;
        let count = if hands_over { tokens.len() } else { batch.outputs.len() };
        Results {
            rows: rows.chunks(geometry.vocab).take(count).map(<[f32]>::to_vec).collect(),
            argmax: outcome.argmax.to_vec(),
            probabilities: outcome.probabilities.to_vec(),
            uses: outcome.uses.to_vec(),
            counters: outcome.counters,
        }
    }
}
