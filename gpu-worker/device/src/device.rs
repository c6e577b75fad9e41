//! The traits that each back end implements.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use anyhow::Result;
use terrace_board::Order;
use terrace_program::steps::InputSource;
use terrace_program::tower::Tower;
use terrace_program::{Bank, StageProgram};

use crate::{Buffer, Outcome, PageTables, Pass, Setup, StagedExperts, TowerRunner, Transfer};

pub struct DeviceInfo {
    pub name: String,
    /// "host", or a compute capability such as "sm_90". Devices of one kind give the same bits.
    pub kind: String,
    /// Of a card, at this moment. Zero for `host`.
    pub free_bytes: u64,
    pub total_bytes: u64,
    pub drives_display: bool,
}

pub trait Device: Send + Sync {
    fn info(&self) -> Result<DeviceInfo>;

    /// Aligned to 256 bytes, with any contents.
    fn allocate(&self, bytes: usize) -> Result<Buffer>;

    /// Pins host memory, so that kernels can use it in place and queues copy it directly.
    fn register(&self, memory: Buffer) -> Result<()>;

    fn queue(&self) -> Result<Box<dyn Queue>>;

    /// What [`Self::stage`] will allocate.
    fn stage_scratch_bytes(&self, setup: &Setup, program: &Arc<StageProgram>) -> usize;

    /// The size of a `Scratch` for this many tokens.
    fn window_scratch_bytes(&self, setup: &Setup, program: &Arc<StageProgram>, tokens: usize) -> usize;

    /// What [`Self::peer`] will allocate.
    fn peer_scratch_bytes(&self, setup: &Setup, banks: &[Bank]) -> usize;

    /// The weights go by `WeightId`. It does not read them, so they may still be uploading.
    fn stage(
        &self,
        setup: &Setup,
        program: &Arc<StageProgram>,
        weights: &[Buffer],
    ) -> Result<Box<dyn StageRunner>>;

    fn peer(&self, setup: &Setup, banks: &[Bank]) -> Result<Box<dyn PeerRunner>>;

    fn tower(&self, setup: &Setup, tower: &Tower) -> Result<Box<dyn TowerRunner>>;
}

/// Copies and signals that run in order, beside the kernels.
pub trait Queue: Send {
    /// # Safety
    /// Each buffer is this device's or in host memory, and within one registration or none. Until `finish` has returned
    /// true, nobody writes the source and nobody else uses the target.
    unsafe fn copy(&mut self, transfer: Transfer) -> Result<()>;

    /// The device itself stores `value` in a registered word, after the copies so far.
    fn signal_in_stream(&mut self, word: &'static AtomicU32, value: u32) -> Result<()>;

    /// The same, by a function that runs on the host.
    fn signal_from_host(&mut self, word: &'static AtomicU32, value: u32) -> Result<()>;

    /// Waits for all of the above. False if `patience` ran out first.
    fn finish(&mut self, patience: Duration) -> Result<bool>;
}

/// Carries out a stage's program.
pub trait StageRunner: Send {
    /// Takes the places of the pages and states, once, before the first pass. A card then captures its graphs.
    fn prepare(&mut self, caches: &PageTables) -> Result<()>;

    /// Room for the next pass's rows from a source, one for each of its tokens, with any contents. A card reads them in
    /// place. `values` must fit the largest window.
    fn input(&mut self, source: InputSource, values: usize) -> &mut [f32];

    /// `staged` is set above `Geometry::small_tokens`.
    ///
    /// Returns when the device is through with the pass, aborted or not. It calls `meanwhile` once: as soon as the
    /// device is at work, or first of all if the pass will keep this thread busy.
    ///
    /// # Safety
    /// - The weights, the caches and the pass's buffers are this device's, the weights are uploaded, and the board is
    ///   registered.
    /// - The batch fits the setup's sizes, and `input` was given its rows. The table's places lie in the pass's buffers.
    /// - Until the call returns, nobody writes those places, or the pages and states that the batch names. Nobody else
    ///   reads the pages and states that it writes, or uses its scratch memory and staging buffers.
    /// - The caller is the stage of the window's mailboxes, and has armed them. Nobody reads the window's logits or
    ///   residual on the board meanwhile.
    unsafe fn run(
        &mut self,
        pass: &Pass<'_>,
        staged: Option<&mut StagedExperts<'_>>,
        meanwhile: &mut dyn FnMut(),
    ) -> Result<Outcome<'_>>;

    /// Measures how fast kernels read host memory in place, in bytes a second; 0 if a pull would only take cores from
    /// the cpu-worker.
    ///
    /// # Safety
    /// The buffer is registered host memory that nobody writes meanwhile.
    unsafe fn pull_rate(&mut self, memory: Buffer) -> Result<f64>;
}

pub trait PeerRunner: Send {
    /// Fills the order's rows from the experts in `slots`, and returns the nanoseconds spent launching.
    ///
    /// # Safety
    /// `slots` is this device's, and nobody writes the order's places meanwhile. The order is from the registered board.
    unsafe fn run(&mut self, bank: &Bank, slots: Buffer, order: Order<'_>) -> Result<u64>;
}
