//! The CUDA kernels (in `device/`), how a program's steps become launches of them, and a thin layer over the driver
//! and NVRTC. Both libraries are loaded at run time, so this builds and links without CUDA.

mod arena;
pub mod args;
mod driver;
mod fuse;
mod lists;
mod lowering;
mod memory;
mod module;
mod nvrtc;
mod shared;
mod stage;
mod steps;
mod stream;
mod tower;
mod unit;

pub use arena::Arena;
pub use driver::{Card, driver_version};
pub use lists::WindowShape;
pub use lowering::Command;
pub use memory::{Addresses, CardMemory, PinnedStaging};
pub use module::Kernels;
pub use nvrtc::Nvrtc;
pub use shared::Ptr;
pub use stage::LoweredStage;
pub use steps::{ExpertBuffers, ExpertWork, Form, copy_ranges};
pub use stream::{Event, Graph, Stream};
pub use tower::LoweredTower;
pub use unit::{Launch, Unit};

#[cfg(test)]
mod tests;
