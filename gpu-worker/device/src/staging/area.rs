//! The staging buffers, through which experts that no card has come to a stage, and the copies that fill them.

use anyhow::Result;
use terrace_board::Geometry;
use terrace_ids::{MOST_LOADS, MOST_PREFETCHES, Place};
use terrace_program::{Bank, StageProgram};

use crate::{Buffer, Transfer};

pub const STAGING_BUFFERS: usize = 4;

/// The size of a ring of staging buffers.
#[derive(Clone, Copy, Debug, Default)]
pub struct StagingArea {
    pub(super) buffer_experts: usize,
    /// The room for one expert.
    pub expert_bytes: usize,
}

impl StagingArea {
    /// The ring that a stage always has, for forecasts and short prompts.
    pub fn own(program: &StageProgram, geometry: &Geometry) -> Self {
        Self::new(&program.tables.banks[program.banks()], geometry, 8 << 20)
    }

    /// The ring in a workspace. It holds what a fast link moves during a long prompt's attention.
    pub fn borrowed(program: &StageProgram, geometry: &Geometry) -> Self {
        Self::new(&program.tables.banks[program.banks()], geometry, 44 << 20)
    }

    pub(super) fn new(banks: &[Bank], geometry: &Geometry, buffer_bytes: usize) -> Self {
        // A stage of dense layers has no bank, and a `host` stage mostly reads its experts in place.
        let largest = banks.iter().map(|bank| bank.layout.bytes).max().filter(|_| geometry.cpu_pairs > 0);
        largest.map_or_else(Self::default, |expert_bytes| {
            let [fewest, most] = [MOST_LOADS, STAGING_BUFFERS].map(|loads| geometry.experts.div_ceil(loads));
            Self { buffer_experts: (buffer_bytes / expert_bytes).clamp(fewest, most), expert_bytes }
        })
    }

    pub fn bytes(self) -> usize {
        STAGING_BUFFERS * self.buffer_experts * self.expert_bytes
    }

    pub fn most_prefetches(self) -> usize {
        (STAGING_BUFFERS * self.buffer_experts / 2).min(MOST_PREFETCHES)
    }
}

/// Copies into one staging buffer.
#[derive(Default)]
pub struct Fetch {
    pub buffer: usize,
    /// The device starts them once the buffer's last load is computed. It has read any source that is not
    /// registered before it drops the fetch.
    pub transfers: Vec<Transfer>,
    /// Blobs from the model file, which some of the transfers read.
    pub blobs: Vec<Vec<u8>>,
}

/// Where staged experts come from.
pub trait ExpertSource {
    /// Adds what brings an expert from the store, at this offset, to `target`.
    fn add_from_store(&self, fetch: &mut Fetch, offset: u64, target: Buffer) -> Result<()>;

    fn add_from_file(&self, fetch: &mut Fetch, bank: &Bank, expert: usize, target: Buffer) -> Result<()>;
}

/// A pass's staging buffers, and what fills them.
#[derive(Clone, Copy)]
pub struct Staging<'a> {
    pub area: StagingArea,
    pub memory: Buffer,
    pub source: &'a dyn ExpertSource,
}

impl Staging<'_> {
    /// The place among the buffers of the ring's n-th expert.
    pub(super) fn place(&self, nth: usize) -> Place {
        Place::Slot((nth * self.area.expert_bytes) as u64)
    }

    pub(super) fn target(&self, nth: usize, bank: &Bank) -> Buffer {
        self.memory.part(nth * self.area.expert_bytes, bank.layout.bytes)
    }

    /// A small pass *prefetches* some of the misses that a forecast names, and banks take turns in the ring's places.
    /// A forecast is made once the bank before last is computed, so its places are free.
    pub fn prefetch_nth(bank: &Bank, index: usize) -> usize {
        2 * index + bank.index % 2
    }

    /// Where a bank's prefetch of this index lands.
    pub fn prefetch_place(&self, bank: &Bank, index: usize) -> Place {
        self.place(Self::prefetch_nth(bank, index))
    }

    /// The copies for it, from this offset in the store.
    pub fn prefetch(&self, bank: &Bank, index: usize, offset: u64) -> Result<Vec<Transfer>> {
        let mut fetch = Fetch::default();
        self.source.add_from_store(&mut fetch, offset, self.target(Self::prefetch_nth(bank, index), bank))?;
        Ok(fetch.transfers)
    }
}
