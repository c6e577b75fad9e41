//! What a device can do, and the policy that all devices share. The stage, the peer and the expert slots are written
//! once, above these traits. This crate knows neither back end.

mod buffer;
mod caches;
mod costs;
mod device;
mod dispatch;
mod pass;
mod rates;
mod setup;
mod staging;
mod tower;

pub use buffer::{Buffer, Transfer};
pub use caches::{PageTables, cache_layout, page_tables};
pub use costs::{Costs, CpuTime, Prefetching, StageWork};
pub use device::{Device, DeviceInfo, PeerRunner, Queue, StageRunner};
pub use dispatch::{Dispatch, ExpectedMisses, Owner, WorkList};
pub use pass::{COPY_PATIENCE, Counters, ExpertMemory, Outcome, Pass, Scratch};
pub use rates::Rates;
pub use setup::{GRAPH_BYTES, Setup, Sizes};
pub use staging::{
    CpuHelp, ExpertSource, Fetch, Load, STAGING_BUFFERS, Staged, StagedExperts, Staging, StagingArea,
    cpu_pairs,
};
pub use tower::{Encoding, TowerRunner};
