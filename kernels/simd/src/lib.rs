//! The CPU kernels, on a pool of threads. Every [`Level`] and thread count gives the same bits.
//!
//! Products and experts give those of `terrace_scalar`, and so of the CUDA kernels.

mod ahead;
mod attention;
mod cell;
mod decode;
mod delta_net;
mod experts;
mod indexer;
mod lanes;
mod level;
pub mod measure;
mod multiply;
mod piece;
mod pool;
mod prefetch;
mod project;
mod recall;
mod rotary;
mod rows;
mod shared;
mod states;
mod streams;

pub use attention::{Attention, Heads, Run};
pub use cell::Cell;
pub use delta_net::DeltaNet;
pub use experts::ExpertJob;
pub use indexer::{Choice, Indexer};
pub use level::{Level, LevelError};
pub use multiply::{Input, Weights};
pub use piece::PIECE_TOKENS;
pub use pool::{Pool, Threads};
pub use recall::Recall;
pub use rotary::Rotary;
pub use rows::{Norm, Pick, Prepared, sigmoid};
pub use states::Convolution;
pub use streams::{Join, Residual};

/// A pool of threads and the level that they compute at. Each operation returns when it is complete.
pub struct Kernels {
    level: Level,
    pool: Pool,
    experts: experts::Buffers,
    attention: attention::Buffers,
    convolved: Vec<f32>,
}

impl Kernels {
    /// Panics if this CPU lacks `level`.
    pub fn new(level: Level, threads: &Threads) -> std::io::Result<Self> {
        assert!(level.is_supported(), "this CPU cannot run {level} kernels");
        let pool = Pool::new(threads)?;
        Ok(Self {
            level,
            pool,
            experts: Default::default(),
            attention: Default::default(),
            convolved: Vec::new(),
        })
    }

    pub fn pool(&mut self) -> &mut Pool {
        &mut self.pool
    }
}
