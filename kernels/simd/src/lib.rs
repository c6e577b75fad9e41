//! The CPU kernels, on a pool of threads. Every [`Level`] and thread count gives the same bits.
//!
//! Matrix products and experts also match the reference in `terrace_scalar` bit for bit, and so the CUDA kernels.

mod ahead;
mod decode;
mod experts;
mod grid;
mod kernels;
mod lanes;
mod level;
pub mod measure;
mod multiply;
mod operands;
mod pool;
mod prefetch;
mod project;
mod rows;
mod shared;
mod steps;
mod tower;

pub use experts::ExpertJob;
pub use kernels::Kernels;
pub use level::{Level, LevelError};
pub use multiply::{Input, Weights};
pub use operands::{Operands, Pick, StageMemory, value_bytes};
pub use pool::{Pool, Threads};
pub use steps::{MOST_HEAD_VALUES, Ranking, workspace_bytes};
pub use tower::{TowerRun, tower_plan};
