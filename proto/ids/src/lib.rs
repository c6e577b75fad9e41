//! Ids and constants that all of Terrace's processes share: workers, experts, pages and windows.

mod grid;
mod pool;

use std::fmt;

pub use grid::Grid;
pub use pool::CacheLayout;

/// Positions in a page of the KV cache.
pub const PAGE_TOKENS: usize = 128;

/// A state slot holds a recurrent state, and what each of up to this many drafts after it changes. So a window of a
/// recurrent model has no more drafts for one sequence.
pub const STATE_DRAFTS: usize = 7;

/// How many of a vocabulary's first tokens count as *common*: a quarter, in whole tiles of the output matrix. BPE
/// numbers its tokens roughly by frequency.
pub fn common_tokens(vocab: usize) -> usize {
    vocab.div_ceil(4).next_multiple_of(16).min(vocab)
}

/// An expert's size is a multiple of this, and so is every offset in the store and among slots.
pub const PLACE_ALIGN_BYTES: u64 = 1024;

/// Declares an integer with a type of its own. Messages and the board carry the bare integer.
macro_rules! id {
    ($(#[$doc:meta])* $name:ident($integer:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub $integer);

        impl From<$integer> for $name {
            fn from(number: $integer) -> Self {
                Self(number)
            }
        }

        impl From<$name> for usize {
            fn from(id: $name) -> Self {
                id.0 as usize
            }
        }
    };
}

id! {
    /// One of a model's routed experts: its bank times the experts in a bank, plus its number in the bank.
    ExpertId(u32)
}
id! {
    /// An expert slot among those of one size in one tier.
    SlotId(u32)
}
id! {
    /// A page of the KV cache on the stages.
    PageId(u32)
}
id! {
    /// A page of the parking memory, in the coordinator's RAM.
    HostPageId(u32)
}
id! {
    /// Rises from 1 and is never used again, even after a restart.
    WindowId(u64)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum WorkerId {
    Cpu,
    Peer,
    Stage(usize),
}

impl WorkerId {
    pub fn index(self) -> usize {
        match self {
            Self::Cpu => 0,
            Self::Peer => 1,
            Self::Stage(stage) => 2 + stage,
        }
    }

    pub fn from_index(index: usize) -> Self {
        match index {
            0 => Self::Cpu,
            1 => Self::Peer,
            _ => Self::Stage(index - 2),
        }
    }
}

impl fmt::Display for WorkerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.pad("cpu"),
            Self::Peer => f.pad("peer"),
            Self::Stage(0) => f.pad("primary"),
            Self::Stage(stage) => f.pad(&format!("stage{}", stage + 1)),
        }
    }
}

/// A worker that computes experts for the stages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Helper {
    Cpu,
    Peer,
}

impl Helper {
    pub const ALL: [Self; 2] = [Self::Cpu, Self::Peer];

    pub fn worker(self) -> WorkerId {
        WorkerId::from_index(self as usize)
    }
}

/// Where an expert's weights can be read. Offsets are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Place {
    /// In the model file: slow, but always there.
    File,
    /// In the store, the experts' shared memory.
    Ram(u64),
    /// In the pool of the stage that runs the expert's layer.
    Slot(u64),
    /// Among the peer's slots.
    Peer(u64),
}

const OFFSET_BITS: u32 = 30;

impl Place {
    /// One word: the tier in the top two bits, then the offset in units of `PLACE_ALIGN_BYTES`.
    pub fn word(self) -> u32 {
        let (tier, offset) = match self {
            Self::File => (0, 0),
            Self::Ram(offset) => (1, offset),
            Self::Slot(offset) => (2, offset),
            Self::Peer(offset) => (3, offset),
        };
        let units = offset / PLACE_ALIGN_BYTES;
        assert!(offset % PLACE_ALIGN_BYTES == 0 && units >> OFFSET_BITS == 0, "no word for {self:?}");
        tier << OFFSET_BITS | units as u32
    }

    pub fn from_word(word: u32) -> Self {
        let offset = u64::from(word & ((1 << OFFSET_BITS) - 1)) * PLACE_ALIGN_BYTES;
        match word >> OFFSET_BITS {
            0 => Self::File,
            1 => Self::Ram(offset),
            2 => Self::Slot(offset),
            _ => Self::Peer(offset),
        }
    }
}

/// On a card, a window of up to this many tokens runs as a graph, and some steps have kernels of their own for it.
pub const SMALL_WINDOW_TOKENS: usize = 16;

/// The most loads that a bank's experts are staged in, for a prompt.
pub const MOST_LOADS: usize = 128;

/// The most of a bank's experts that are copied to the stage on the strength of a forecast.
pub const MOST_PREFETCHES: usize = 8;

/// One expert in a stage's residency table. Places are `Place::word`s.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TableEntry {
    pub now: u32,
    /// Takes over if `round` is not 0 and its tier's `Board::landed` word for the bank has reached it.
    pub next: u32,
    pub round: u32,
}
