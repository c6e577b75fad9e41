//! The CUDA device: `terrace-cuda`'s kernels behind the device traits.

mod issue;
mod peer;
mod queue;
mod stage;
mod tower;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use terrace_cuda::{Card, Kernels, LoweredStage, Nvrtc, Stream};
use terrace_device::{Buffer, Device, DeviceInfo, PeerRunner, Queue, Setup, StageRunner, TowerRunner};
use terrace_program::tower::Tower;
use terrace_program::{Bank, StageProgram};

pub use self::peer::peer_scratch_bytes;
pub use self::stage::{stage_scratch_bytes, window_scratch_bytes};
pub use self::tower::tower_scratch_bytes;

pub struct Cuda {
    card: Card,
    kernel_dir: PathBuf,
}

impl Cuda {
    /// Compiled kernels are kept under `cache_dir`.
    pub fn open(ordinal: u32, cache_dir: &Path) -> Result<Self> {
        let card = Card::open(ordinal)?;
        Nvrtc::for_card(card.capability)?;
        Ok(Self { card, kernel_dir: cache_dir.join("kernels") })
    }

    /// Chooses kernels and grids as for a card of this size, so that small test cases reach those for large work.
    pub fn with_multiprocessors(mut self, count: usize) -> Self {
        self.card.multiprocessors = count;
        self
    }
}

impl Device for Cuda {
    fn info(&self) -> Result<DeviceInfo> {
        let (free, total) = self.card.memory_bytes()?;
        let kind = format!("sm_{}", self.card.capability);
        Ok(DeviceInfo {
            name: self.card.name()?,
            kind,
            free_bytes: free as u64,
            total_bytes: total as u64,
            drives_display: self.card.drives_display()?,
        })
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        // SAFETY: the card frees nothing.
        Ok(unsafe { Buffer::from_raw(self.card.allocate(bytes)?, bytes) })
    }

    fn register(&self, memory: Buffer) -> Result<()> {
        self.card.register(memory.address(), memory.bytes())
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(queue::CopyStream(Stream::new(self.card)?)))
    }

    fn stage_scratch_bytes(&self, setup: &Setup, program: &Arc<StageProgram>) -> usize {
        stage_scratch_bytes(program, &setup.sizes)
    }

    fn window_scratch_bytes(&self, setup: &Setup, program: &Arc<StageProgram>, tokens: usize) -> usize {
        window_scratch_bytes(program, &setup.sizes, tokens)
    }

    fn peer_scratch_bytes(&self, setup: &Setup, banks: &[Bank]) -> usize {
        peer_scratch_bytes(banks, &setup.sizes.geometry)
    }

    fn stage(
        &self,
        setup: &Setup,
        program: &Arc<StageProgram>,
        weights: &[Buffer],
    ) -> Result<Box<dyn StageRunner>> {
        let lowered = LoweredStage::new(program, setup.sizes.limits(), setup.sizes.kv);
        let kernels = Kernels::load(self.card, &lowered.units, &self.kernel_dir)?;
        Ok(Box::new(stage::CudaStage::new(self.card, kernels, lowered, setup, weights)?))
    }

    fn peer(&self, setup: &Setup, banks: &[Bank]) -> Result<Box<dyn PeerRunner>> {
        Ok(Box::new(peer::CudaPeer::new(self.card, &self.kernel_dir, banks, setup.sizes.geometry)?))
    }

    fn tower(&self, _setup: &Setup, tower: &Tower) -> Result<Box<dyn TowerRunner>> {
        Ok(Box::new(tower::CudaTower::new(self.card, &self.kernel_dir, tower)?))
    }
}
