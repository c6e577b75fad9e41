//! Takes bytes from the model file to a device, through registered buffers and on several threads.

use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Result, ensure};
use terrace_proto::Memory;

use crate::device::{Address, Device, Queue, Transfer};

const MOST_THREADS: usize = 8;
const PATIENCE: Duration = Duration::from_secs(30);

pub struct Uploader {
    lanes: Vec<Lane>,
}

struct Lane {
    queue: Box<dyn Queue>,
    buffer: &'static Memory,
}

/// Bytes for a place on the device.
pub struct Upload<T> {
    pub to: Address,
    pub bytes: usize,
    pub what: T,
}

impl Uploader {
    /// For uploads of at most `bytes` each.
    pub fn new(device: &dyn Device, bytes: usize) -> Result<Self> {
        let lane = |_| {
            let buffer = Box::leak(Box::new(Memory::private(bytes.next_multiple_of(4096))?));
            device.register(buffer.as_ptr() as Address, buffer.len())?;
            Ok(Lane { queue: device.queue()?, buffer })
        };
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
        Ok(Self { lanes: (0..threads).map(lane).collect::<Result<_>>()? })
    }

    /// Returns when all have arrived. `fill` writes an upload's bytes.
    ///
    /// # Safety
    /// The destinations are valid and disjoint, and nothing else uses them meanwhile.
    pub unsafe fn upload<T: Sync>(
        &mut self,
        uploads: &[Upload<T>],
        fill: impl Fn(&T, &mut [u8]) -> Result<()> + Sync,
    ) -> Result<()> {
        let remaining = Mutex::new(uploads.iter());
        let next = || remaining.lock().expect("a panic ends the process").next();
        let work = |lane: &mut Lane| {
            while let Some(&Upload { to, bytes, ref what }) = next() {
                // SAFETY: the buffer is this lane's, and its last copy has finished. The caller vouches for `to`.
                unsafe {
                    fill(what, lane.buffer.slice_mut(0, bytes))?;
                    lane.queue.copy(Transfer { to, from: lane.buffer.as_ptr() as Address, bytes })?;
                }
                ensure!(lane.queue.finish(PATIENCE)?, "a copy to the device did not finish in {PATIENCE:?}");
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> =
                self.lanes.iter_mut().take(uploads.len()).map(|lane| scope.spawn(|| work(lane))).collect();
            threads.into_iter().try_for_each(|thread| thread.join().expect("a panic ends the process"))
        })
    }
}
