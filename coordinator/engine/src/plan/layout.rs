//! What follows from the devices alone: the size of windows, and each worker's layers and cores.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use anyhow::{Result, ensure};
use terrace_board::Geometry;
use terrace_device::cpu_pairs;
use terrace_ids::{PAGE_TOKENS, SMALL_WINDOW_TOKENS, WorkerId};
use terrace_model::Spec;
use terrace_protocol::DeviceInfo;
use terrace_scheduler::Settings as Scheduling;

use super::cores::{self, Cores, Role};
use crate::{CacheSize, Machine, PcieFrac, Settings};

const MIN_OUTPUT_ROWS: usize = 32;
/// A chunk of this size uses nearly every expert, so a longer one moves no more of them.
const CARD_WINDOW_TOKENS: usize = 2048;
/// `--prefill auto` goes up to this on a lone stage. Several stages overlap shorter chunks, and a peer's mailboxes and
/// scratch memory grow with the window.
const LONE_CARD_WINDOW_TOKENS: usize = 8192;
/// A pool that lends its slots always has room for a chunk of about this size.
const SURE_CHUNK_TOKENS: usize = 512;
/// A stage keeps scratch memory for windows of up to this many tokens, so a short turn displaces no expert.
const CARD_OWN_TOKENS: usize = 192;
const HOST_WINDOW_TOKENS: usize = 512;
/// An automatic cache on a `host` peer, where there is no VRAM to fill.
const HOST_PEER_CACHE: CacheSize = CacheSize::Percent(25.0);

/// A worker's device.
#[derive(Clone, Debug, Default)]
pub struct Opened {
    /// `None` is the CPU.
    pub card: Option<u32>,
    pub info: DeviceInfo,
}

/// What one worker gets.
#[derive(Clone, Debug)]
pub struct Assignment {
    pub device: Opened,
    /// Empty unless it is a stage.
    pub layers: Range<usize>,
    /// The banks of those layers.
    pub banks: Range<usize>,
    /// `Auto` only on a card, but for tests.
    pub cache: CacheSize,
    pub cores: Cores,
    /// Another worker or a display needs the same card, or another worker the same cores.
    pub shares_hardware: bool,
    /// Forecasts do not help where workers take turns: the others evict the cpu-worker's caches and need its idle time.
    pub may_forecast: bool,
}

#[derive(Clone, Debug)]
pub struct Layout {
    pub geometry: Geometry,
    pub context_tokens: usize,
    pub kv_pages: usize,
    /// The pages from this one on have their keys and values in RAM.
    pub resident_pages: usize,
    /// Only `--prefill auto` makes larger chunks than this, and only where they pay.
    pub usual_chunk_tokens: usize,
    /// The largest picture.
    pub picture_tokens: usize,
    /// Zero unless the model is recurrent or has sliding windows.
    pub state_slots: usize,
    /// For each stage, the share of its misses that it reads in place. `None` balances link and CPU.
    pub pull_shares: Vec<Option<f32>>,
    pub parts: BTreeMap<WorkerId, Assignment>,
}

impl Layout {
    /// Has no KV cache yet: `with_context` sizes that.
    pub(super) fn new(
        settings: &Settings,
        spec: &Spec,
        machine: &Machine,
        devices: &BTreeMap<WorkerId, Opened>,
    ) -> Result<Self> {
        let stages: Vec<_> =
            (0..settings.devices.len()).map(|stage| &devices[&WorkerId::Stage(stage)]).collect();
        let bounds = split(settings, spec, &stages)?;
        let pull_shares: Vec<_> = stages.iter().map(|stage| pull_share(settings, stage)).collect();
        let cpu_rests = settings.expert_cache == CacheSize::Percent(100.0)
            || pull_shares.iter().all(|&share| share == Some(1.0));
        let role = |(&worker, device): (&WorkerId, &Opened)| match device.card {
            Some(_) => Role::Card,
            None if worker == WorkerId::Cpu && cpu_rests => Role::Idle,
            None => Role::Pool,
        };
        let roles: Vec<_> = devices.iter().map(role).collect();
        let part = |((&worker, device), cores): ((&WorkerId, &Opened), Cores)| {
            let sharers =
                devices.values().filter(|other| other.card.is_some() && other.card == device.card).count();
            let layers =
                if let WorkerId::Stage(stage) = worker { bounds[stage]..bounds[stage + 1] } else { 0..0 };
            let takes_turns = cores.oversubscribed || sharers > 1;
            let assignment = Assignment {
                device: device.clone(),
                banks: spec.program.banks_in(layers.clone()),
                layers,
                cache: cache(settings, worker, device),
                cores,
                shares_hardware: takes_turns || device.info.drives_display,
                may_forecast: !takes_turns,
            };
            (worker, assignment)
        };
        let geometry = geometry(settings, spec, machine, stages.iter().any(|stage| stage.card.is_some()));
        let usual_chunk_tokens =
            settings.prefill.tokens().unwrap_or(CARD_WINDOW_TOKENS.min(geometry.window_tokens));
        Ok(Self {
            geometry,
            context_tokens: 0,
            kv_pages: 0,
            resident_pages: 0,
            usual_chunk_tokens,
            picture_tokens: settings.image_max_tokens,
            state_slots: state_slots(settings, spec, usual_chunk_tokens),
            pull_shares,
            parts: devices.iter().zip(cores::share(machine, &roles, settings)).map(part).collect(),
        })
    }

    /// The KV cache holds one whole context, and a page more for each running request.
    pub(super) fn with_context(self, context_tokens: usize, settings: &Settings) -> Self {
        let kv_pages = context_tokens.div_ceil(PAGE_TOKENS) + settings.parallel;
        let resident_tokens = settings.kv_resident.tokens().filter(|&tokens| tokens < context_tokens);
        let resident_pages = resident_tokens.map_or(kv_pages, |tokens| tokens.div_ceil(PAGE_TOKENS));
        Self { context_tokens, kv_pages, resident_pages, ..self }
    }

    /// The sizes of window that a workspace can be borrowed for, in rising order: the largest, its half and so on, and
    /// between the larger of those one more.
    pub(super) fn chunk_tokens(&self) -> Vec<usize> {
        let Geometry { window_tokens, own_tokens, .. } = self.geometry;
        let halves = std::iter::successors(Some(window_tokens), |&tokens| Some(tokens.div_ceil(2)));
        let with_between =
            |tokens: usize| [Some(tokens), (tokens >= CARD_WINDOW_TOKENS).then_some(tokens / 4 * 3)];
        let falling = halves.flat_map(with_between).flatten();
        let mut sizes: Vec<_> = falling.take_while(|&tokens| tokens > own_tokens).collect();
        sizes.reverse();
        sizes
    }

    /// The chunk that a stage's pool has room for beside all pages.
    pub(super) fn sure_chunk_tokens(&self, stage: &Assignment) -> usize {
        let short = self.chunk_tokens().into_iter().find(|&tokens| tokens >= SURE_CHUNK_TOKENS);
        short.filter(|_| stage.cache == CacheSize::Auto).unwrap_or(self.usual_chunk_tokens)
    }

    pub(super) fn cards(&self) -> BTreeSet<u32> {
        self.parts.values().filter_map(|part| part.device.card).collect()
    }

    /// The stages and the peer on one card, or on `host` for `None`.
    pub(super) fn on(&self, card: Option<u32>) -> impl Iterator<Item = (WorkerId, &Assignment)> {
        let parts = self.parts.iter().map(|(&worker, part)| (worker, part));
        parts.filter(move |(worker, part)| *worker != WorkerId::Cpu && part.device.card == card)
    }

    /// What the card had free before any worker loaded.
    pub(super) fn free_bytes(&self, card: u32) -> u64 {
        self.on(Some(card)).map(|(_, part)| part.device.info.free_bytes).min().unwrap_or(0)
    }

    pub fn uses_a_card(&self) -> bool {
        self.parts.values().any(|part| part.device.card.is_some())
    }
}

/// Sorts workers as people are shown them: the stages in order, then the peer, then the cpu-worker.
pub fn listing_order(worker: WorkerId) -> impl Ord {
    (worker == WorkerId::Cpu, worker == WorkerId::Peer, worker)
}

/// By default, a `host` stage has no slots and reads every expert in place, so that there is one copy
/// of the experts and one thread pool.
fn pull_share(settings: &Settings, stage: &Opened) -> Option<f32> {
    match settings.pcie_frac {
        PcieFrac::Fixed(share) => Some(share),
        PcieFrac::Auto => (stage.card.is_none() && settings.expert_cache == CacheSize::Auto).then_some(1.0),
    }
}

fn state_slots(settings: &Settings, spec: &Spec, chunk_tokens: usize) -> usize {
    match spec.program.tables.sliding_pages() {
        0 if spec.program.is_recurrent() => Scheduling::state_slots_for(settings.parallel),
        0 => 0,
        // Several stages overlap two chunks.
        pages => Scheduling::sliding_slots_for(
            settings.parallel,
            pages,
            settings.devices.len().min(2) * chunk_tokens,
        ),
    }
}

fn cache(settings: &Settings, worker: WorkerId, device: &Opened) -> CacheSize {
    let (asked, on_host) = match worker {
        WorkerId::Cpu => (CacheSize::Auto, CacheSize::Slots(0)),
        WorkerId::Peer => (settings.peer_cache, HOST_PEER_CACHE),
        WorkerId::Stage(_) if settings.test.pool_spare.is_some() => (settings.expert_cache, CacheSize::Auto),
        WorkerId::Stage(_) => (settings.expert_cache, CacheSize::Slots(0)),
    };
    if asked == CacheSize::Auto && device.card.is_none() { on_host } else { asked }
}

fn geometry(settings: &Settings, spec: &Spec, machine: &Machine, on_card: bool) -> Geometry {
    let is_lone = settings.devices.len() == 1 && settings.peer_device.is_none();
    let (window_tokens, own_tokens) = match (on_card, is_lone) {
        (true, true) => (LONE_CARD_WINDOW_TOKENS, CARD_OWN_TOKENS),
        (true, false) => (CARD_WINDOW_TOKENS, CARD_OWN_TOKENS),
        (false, _) => (HOST_WINDOW_TOKENS, usize::MAX),
    };
    let window_tokens = settings.prefill.tokens().unwrap_or(window_tokens);
    let banks = spec.program.tables.banks.len();
    let has_floats = spec.program.tables.banks.iter().any(|bank| bank.layout.input_formats().floats);
    let geometry = Geometry {
        stages: settings.devices.len(),
        peers: usize::from(settings.peer_device.is_some()),
        banks,
        // A window passes each bank once, but the draft layer's once for each proposal.
        exchanges: banks + (banks - spec.program.main_banks().len()) * settings.spec.saturating_sub(2),
        hidden: spec.hidden,
        residual_width: spec.program.tables[spec.program.residual].width(),
        vocab: spec.vocab,
        experts: spec.experts,
        experts_used: spec.experts_used,
        window_tokens,
        own_tokens: settings.test.stream_above.unwrap_or(own_tokens).min(window_tokens),
        small_tokens: window_tokens,
        cpu_pairs: 0,
        float_inputs: has_floats.into(),
        output_rows: (settings.parallel * settings.spec).max(MIN_OUTPUT_ROWS).min(window_tokens),
    };
    if !on_card && settings.test.stream_above.is_none() {
        return geometry;
    }
    let small_tokens = geometry.own_tokens.min(SMALL_WINDOW_TOKENS);
    Geometry {
        small_tokens,
        cpu_pairs: cpu_pairs(&geometry, &spec.program.tables.banks, machine.cores.len()),
        ..geometry
    }
}

/// The first layer of each stage, and then the number of layers. A draft layer stays with the last main one.
fn split(settings: &Settings, spec: &Spec, stages: &[&Opened]) -> Result<Vec<usize>> {
    let (program, layers) = (&spec.program, spec.program.main_layers());
    ensure!(
        stages.len() <= layers,
        "--device names {} stages, but the model has only {layers} layers",
        stages.len()
    );
    let inner = if settings.layer_split.is_empty() {
        // The draft layer does not count, since --mtp must not move the split.
        let layer_bytes = (0..layers).map(|layer| {
            let banks = program.tables.banks[program.banks_in(layer..layer + 1)].iter();
            program.weight_bytes(program.layer(layer))
                + banks.map(|bank| bank.experts * bank.layout.bytes).sum::<usize>()
        });
        split_by_weight(&layer_bytes.map(|bytes| bytes as f64).collect::<Vec<_>>(), &memory_weights(stages))
    } else {
        settings.layer_split.clone()
    };
    ensure!(
        [&[0], &inner[..], &[layers]].concat().is_sorted_by(|a, b| a < b),
        "--layer-split is {inner:?}, but must rise, from at least 1 to at most {}",
        layers - 1
    );
    Ok([&[0], &inner[..], &[program.layers()]].concat())
}

/// Each stage's share of the layers. It goes by a card's total memory and not its free memory, so that every start
/// splits alike: where the stages are of different kinds, the answer's bits depend on the split.
fn memory_weights(stages: &[&Opened]) -> Vec<f64> {
    let sharers = |card| stages.iter().filter(|stage| stage.card == card).count() as f64;
    let of_card = |stage: &&Opened| stage.card.map(|_| stage.info.total_bytes as f64 / sharers(stage.card));
    let of_host = stages.iter().filter_map(of_card).reduce(f64::min).unwrap_or(1.0);
    stages.iter().map(|stage| of_card(stage).unwrap_or(of_host)).collect()
}

/// The first layer of each stage after the first, with bytes in proportion to `weights` and a layer at least for each.
pub(super) fn split_by_weight(layer_bytes: &[f64], weights: &[f64]) -> Vec<usize> {
    let bytes_per_weight = layer_bytes.iter().sum::<f64>() / weights.iter().sum::<f64>();
    let mut first = 0;
    let first_layer = |stage: usize| {
        let target = weights[..stage].iter().sum::<f64>() * bytes_per_weight;
        let miss = |layer: &usize| (layer_bytes[..*layer].iter().sum::<f64>() - target).abs();
        let possible = first + 1..=layer_bytes.len() - (weights.len() - stage);
        first = possible.min_by(|a, b| miss(a).total_cmp(&miss(b))).expect("there is a layer for each stage");
        first
    };
    (1..weights.len()).map(first_layer).collect()
}
