//! The `host` device: the CPU kernels behind the device traits, with slots and a copy queue of its own.

mod exchange;
mod peer;
mod queue;
mod stage;
mod tower;

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use terrace_board::Memory;
use terrace_device::{Buffer, Device, DeviceInfo, PeerRunner, Queue, Setup, StageRunner, TowerRunner};
use terrace_program::tower::Tower;
use terrace_program::{Bank, StageProgram};
use terrace_simd::{Kernels, Level, Threads};

pub use self::stage::window_scratch_bytes;
pub use self::tower::tower_scratch_bytes;

const ALIGNMENT_BYTES: usize = 256;

/// Small allocations share a mapping, so that they get huge pages too.
const MAPPING_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct Host {
    /// What is left of the last mapping.
    free: Mutex<Buffer>,
}

impl Device for Host {
    fn info(&self) -> Result<DeviceInfo> {
        Ok(DeviceInfo {
            name: "host".into(),
            kind: "host".into(),
            free_bytes: 0,
            total_bytes: 0,
            drives_display: false,
        })
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        let padded = bytes.max(1).next_multiple_of(ALIGNMENT_BYTES);
        let mut free = self.free.lock().expect("a panic ends the process");
        if free.bytes() < padded {
            let memory = Memory::private(padded.max(MAPPING_BYTES))
                .with_context(|| format!("cannot map {bytes} bytes of RAM"))?;
            *free = Buffer::of(Box::leak(Box::new(memory)));
        }
        let taken = free.part(0, bytes);
        *free = free.part(padded, free.bytes() - padded);
        Ok(taken)
    }

    fn register(&self, _memory: Buffer) -> Result<()> {
        Ok(())
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(queue::CopyThread::start()?))
    }

    fn stage_scratch_bytes(&self, setup: &Setup, program: &Arc<StageProgram>) -> usize {
        stage::scratch_bytes(setup, program)
    }

    fn window_scratch_bytes(&self, setup: &Setup, program: &Arc<StageProgram>, tokens: usize) -> usize {
        window_scratch_bytes(program, &setup.sizes, tokens)
    }

    /// The experts' hidden values.
    fn peer_scratch_bytes(&self, setup: &Setup, banks: &[Bank]) -> usize {
        let (geometry, width) =
            (setup.sizes.geometry, banks.iter().map(|bank| bank.layout.gate.rows).fold(0, usize::max));
        geometry.window_tokens * geometry.experts_used * width * size_of::<f32>()
    }

    fn stage(
        &self,
        setup: &Setup,
        program: &Arc<StageProgram>,
        weights: &[Buffer],
    ) -> Result<Box<dyn StageRunner>> {
        Ok(Box::new(stage::HostStage::new(setup, program, weights, kernels(setup)?)?))
    }

    fn peer(&self, setup: &Setup, _banks: &[Bank]) -> Result<Box<dyn PeerRunner>> {
        Ok(Box::new(peer::HostPeer {
            kernels: kernels(setup)?,
            experts_used: setup.sizes.geometry.experts_used,
        }))
    }

    fn tower(&self, setup: &Setup, _tower: &Tower) -> Result<Box<dyn TowerRunner>> {
        Ok(Box::new(tower::HostTower(kernels(setup)?)))
    }
}

fn kernels(setup: &Setup) -> Result<Kernels> {
    let threads =
        Threads { count: setup.threads, cores: setup.cores.clone(), oversubscribed: setup.shares_hardware };
    Kernels::new(Level::choose(&setup.simd)?, &threads).context("cannot start the host device's threads")
}
