//! What a device can do. The stage, the peer and the slots are written once, above these traits.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use anyhow::Result;
use terrace_proto::worker::{DeviceInfo, KvType, Report};
use terrace_proto::{Board, Order, WorkerId};
use terrace_scalar::{ExpertLayout, Formats, Pairing, Shape};

/// In the device's memory, or in host memory: they share one address space. What is allocated or
/// registered stays so until the process ends.
pub type Address = u64;

pub trait Device: Send + Sync {
    /// With the memory that is free at this moment.
    fn info(&self) -> Result<DeviceInfo>;

    /// Aligned to 256 bytes, with any contents.
    fn allocate(&self, bytes: usize) -> Result<Address>;

    /// Lets kernels use a range of host memory in place, and queues copy it without staging.
    fn register(&self, start: Address, bytes: usize) -> Result<()>;

    fn queue(&self) -> Result<Box<dyn Queue>>;

    /// What `stage` or `peer` will allocate.
    fn scratch_bytes(&self, setup: &Setup) -> usize;

    fn stage(&self, setup: &Setup) -> Result<Box<dyn StageRunner>>;

    fn peer(&self, setup: &Setup) -> Result<Box<dyn PeerRunner>>;
}

/// What a runner is sized and wired by.
#[derive(Clone)]
pub struct Setup {
    pub board: Arc<Board>,
    pub worker: WorkerId,
    /// The matrices of each of the trunk's products, and each layer's experts.
    pub projections: Vec<Vec<Shape>>,
    pub experts: Vec<ExpertLayout>,
    /// The most columns in a trunk matrix.
    pub widest_input: usize,
    /// The most rows in one `Ops::project`.
    pub widest_projection: usize,
    /// The most rows in an expert's gate.
    pub widest_expert: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub kv_type: KvType,
    pub context_tokens: usize,
    /// The rest is as in `LoadRequest`.
    pub shares_hardware: bool,
    pub threads: usize,
    pub cores: Vec<usize>,
    pub simd: String,
}

impl Setup {
    /// Panics on the peer.
    pub fn stage(&self) -> usize {
        let WorkerId::Stage(stage) = self.worker else { panic!("{} is not a stage", self.worker) };
        stage
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub to: Address,
    pub from: Address,
    pub bytes: usize,
}

/// Copies and signals that run in order, beside the kernels.
pub trait Queue: Send {
    /// # Safety
    /// Both ranges are valid, lie in one allocation or registration each, and are left to this queue
    /// until `finish` has returned true.
    unsafe fn copy(&mut self, transfer: Transfer) -> Result<()>;

    /// The device itself stores `value` in a registered word, after the copies so far.
    fn signal_in_stream(&mut self, word: &'static AtomicU32, value: u32) -> Result<()>;

    /// The same, by a function that runs on the host.
    fn signal_from_host(&mut self, word: &'static AtomicU32, value: u32) -> Result<()>;

    /// Waits for all of the above. False if `patience` ran out first.
    fn finish(&mut self, patience: Duration) -> Result<bool>;
}

/// Tiled.
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    pub shape: Shape,
    pub at: Address,
}

/// RMS normalization, then a product with f32 weights.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    pub weights: Address,
    pub epsilon: f32,
}

/// Heads and KV type are in `Setup`.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    /// Of each head, before it is rotated.
    pub q_norm: Option<Norm>,
    pub k_norm: Option<Norm>,
    /// The first `rotary` values of a head turn, pair `i` by `f32(position) * frequencies[i]`.
    pub rotary: usize,
    pub pairing: Pairing,
    pub frequencies: Address,
    pub scale: f32,
    /// This layer's pages. Each holds K and V of `PAGE_TOKENS` positions, arranged as the device likes.
    pub cache: Address,
}

/// Banks in the staging area, which a long prompt's missing experts stream through.
pub const BANKS: usize = 4;

/// The most batches in a layer.
pub const MAX_BATCHES: usize = terrace_cuda::args::MAX_BATCHES;

/// A batch of streamed experts: its number in the layer, from 1, and the bank that it was fetched to.
#[derive(Clone, Copy, Debug)]
pub struct Batch {
    pub number: u32,
    pub bank: usize,
}

/// The steps of a window, in stream order. They work on the runner's own buffers, a row for each token:
/// the *residual*, the *input* of the next product, what was last *projected*, and the experts' rows.
/// Addresses in their arguments come from `Device::allocate` and are as large as their use needs.
///
/// Once the window is aborted, steps post nothing more, and may compute garbage or nothing.
pub trait Ops {
    /// input = norm(residual), in the formats that the next product needs.
    fn norm(&mut self, norm: Norm, formats: Formats) -> Result<()>;

    /// projected = the products of up to three matrices with the input, end to end in each row.
    fn project(&mut self, matrices: &[Matrix]) -> Result<()>;

    /// Takes projected as [Q | K | V], stores K and V, and makes causal attention's result the input.
    fn attend(&mut self, attention: &Attention, formats: Formats) -> Result<()>;

    /// residual = fma(scale, matrix * input, residual).
    fn project_onto_residual(&mut self, matrix: Matrix, scale: f32) -> Result<()>;

    /// Whether `route` wants the next layer's router applied to this input too, with its logits behind
    /// this layer's, to tell the cpu-worker which misses to expect.
    fn forecasts(&self) -> bool {
        false
    }

    /// Takes projected as the router's logits. Picks each token's experts, with the softmax over the
    /// picks as their weights; reads each picked expert's `Entry` once; posts the helpers' orders; and
    /// moves `Vitals::progress`.
    fn route(&mut self, layer: usize, layout: &ExpertLayout) -> Result<()>;

    /// Starts copies into a staging bank, once the last `experts` that read the bank is through. Sources
    /// that are not registered have been read when it returns.
    fn fetch(&mut self, bank: usize, transfers: &[Transfer]) -> Result<()>;

    /// Computes the rows of the hits and the pulled misses, or else of one fetched batch.
    fn experts(&mut self, layout: &ExpertLayout, batch: Option<Batch>) -> Result<()>;

    /// Waits for the helpers. residual = fma(scale, the weighted sum of the rows in rank order, residual).
    fn combine(&mut self, layer: usize, scale: f32) -> Result<()>;

    /// The last stage's last step: logits = matrix * norm(residual) / divisor, for `Pass::outputs`.
    fn head(&mut self, norm: Norm, matrix: Matrix, divisor: f32) -> Result<()>;

    /// Any other stage's last step: writes the residual to `Board::residual`.
    fn hand_over(&mut self) -> Result<()>;
}

/// One expert in a stage's residency table. Places are `Place::word`s.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Entry {
    pub now: u32,
    /// Takes over if `round` is not 0 and its tier's `Board::landed` word for the layer has reached it.
    pub next: u32,
    pub round: u32,
    /// If not 0, `now` is a `Place::Slot` in the staging area, filled by this batch. It counts as a miss.
    pub batch: u32,
}

/// How long a router waits for a copy before it makes the expert a miss.
pub const COPY_PATIENCE: Duration = Duration::from_secs(1);

/// Where the offsets in places count from.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bases {
    pub slots: Address,
    pub staging: Address,
    pub store: Address,
    /// How much of the store is registered. Only blobs inside it may be pulled.
    pub pullable_bytes: u64,
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Copy, Debug)]
pub struct Run<'a> {
    pub position: usize,
    pub tokens: usize,
    pub pages: &'a [u32],
}

#[derive(Clone, Copy, Debug)]
pub struct OutputRow {
    /// Its index in the window.
    pub token: usize,
    /// Copy the row's logits to `Board::logits_target`.
    pub logits: bool,
}

/// A window, checked and ready for the device. Its mailboxes are armed and open.
pub struct Pass<'a> {
    pub window: u64,
    pub runs: &'a [Run<'a>],
    /// The incoming residual, a row for each token of the runs.
    pub residual: &'a [f32],
    pub outputs: &'a [OutputRow],
    /// Changes to the runner's copy of the table, whose entries start as zeros. Each index comes once.
    pub table: &'a [(u32, Entry)],
    pub bases: Bases,
    /// The pass fetches experts, so its steps are its own and no recording fits.
    pub streams: bool,
    pub cpu_is_awake: bool,
    /// Of `m` distinct pullable misses, `pull_count(m, share)` are pulled.
    pub pull_share: f32,
    pub wait_for_copies: bool,
}

/// The split that lets the link and the CPU finish soonest, if `share` is the link's part of their speed.
pub fn pull_count(misses: u32, share: f32) -> u32 {
    let fewer = (misses as f32 * share) as u32;
    let one_more_is_sooner = (fewer + 1) as f32 * (1.0 - share) < (misses - fewer) as f32 * share;
    fewer + u32::from(one_more_is_sooner)
}

pub struct Outcome<'a> {
    /// As in `Finished`.
    pub argmax: &'a [u32],
    /// Tokens routed to each expert, for all layers of the model; only this stage's are meaningful.
    pub uses: &'a [u32],
    /// With the runner's part filled: the counts of experts (`file_reads` is the cpu-worker's jobs
    /// with `Place::File`) and the three waits.
    pub report: Report,
}

/// Issues a window's steps.
pub type Forward<'a> = dyn FnMut(&mut dyn Ops) -> Result<()> + 'a;

pub trait StageRunner: Send {
    /// Lets the device record `forward`, the steps of every pass that does not stream.
    fn record(&mut self, forward: &mut Forward<'_>) -> Result<()>;

    /// Returns when the device is through with the pass, aborted or not.
    fn run(&mut self, pass: &Pass<'_>, forward: &mut Forward<'_>) -> Result<Outcome<'_>>;

    /// Measures how fast kernels read this registered range in place, in bytes a second; 0 if a pull
    /// would only take cores from the cpu-worker.
    fn pull_rate(&mut self, start: Address, bytes: usize) -> Result<f64>;
}

pub trait PeerRunner: Send {
    /// Fills the order's rows from the `Place::Peer` blobs, and returns the nanoseconds spent launching.
    fn run(&mut self, layout: &ExpertLayout, slots: Address, order: Order<'_>) -> Result<u64>;
}
