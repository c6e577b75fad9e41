//! What a device can do, and the policy that all devices share. The stage, the peer and the expert slots are written
//! once, above these traits. This crate knows neither back end.

mod buffer;
mod caches;
mod device;
mod dispatch;
mod pass;
mod setup;
mod staging;
mod tower;

pub use buffer::{Buffer, Transfer};
pub use caches::{PageTables, cache_layout, page_tables};
pub use device::{Device, DeviceInfo, PeerRunner, Queue, StageRunner};
pub use dispatch::{Dispatch, Owner, PullRates, WorkList, expected_misses};
pub use pass::{COPY_PATIENCE, Counters, ExpertMemory, Outcome, Pass, Scratch};
pub use setup::{GRAPH_BYTES, Setup, Sizes};
pub use staging::{ExpertSource, Fetch, STAGING_BUFFERS, StagedExperts, StagingArea};
pub use tower::{Encoding, TowerRunner};
