//! Takes bytes from a file to a device, through registered buffers and on several threads.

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

/// A queue with a registered buffer.
pub struct Lane {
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
        self.spread(uploads, |lane, &Upload { to, bytes, ref what }| {
            fill(what, lane.buffer(bytes))?;
            // SAFETY: the buffer holds as many bytes, and the caller vouches for `to`.
            unsafe { lane.copy([Transfer { to, from: lane.address(), bytes }].into_iter()) }
        })
    }

    /// Shares `items` out among the lanes, each on a thread of its own.
    pub fn spread<T: Sync>(
        &mut self,
        items: &[T],
        work: impl Fn(&mut Lane, &T) -> Result<()> + Sync,
    ) -> Result<()> {
        let remaining = Mutex::new(items.iter());
        let next = || remaining.lock().expect("a panic ends the process").next();
        let work = |lane: &mut Lane| std::iter::from_fn(next).try_for_each(|item| work(lane, item));
        std::thread::scope(|scope| {
            let threads: Vec<_> =
                self.lanes.iter_mut().take(items.len()).map(|lane| scope.spawn(|| work(lane))).collect();
            threads.into_iter().try_for_each(|thread| thread.join().expect("a panic ends the process"))
        })
    }

    pub fn first_lane(&mut self) -> &mut Lane {
        &mut self.lanes[0]
    }
}

impl Lane {
    /// Of the buffer.
    pub fn address(&self) -> Address {
        self.buffer.as_ptr() as Address
    }

    pub fn buffer(&mut self, bytes: usize) -> &mut [u8] {
        // SAFETY: the buffer is this lane's, and its last copy has finished.
        unsafe { self.buffer.slice_mut(0, bytes) }
    }

    /// Returns when all have arrived.
    ///
    /// # Safety
    /// As for `Queue::copy`. After an error the lane is not used again.
    pub unsafe fn copy(&mut self, mut transfers: impl Iterator<Item = Transfer>) -> Result<()> {
        // SAFETY: by the caller's promise.
        transfers.try_for_each(|transfer| unsafe { self.queue.copy(transfer) })?;
        ensure!(self.queue.finish(PATIENCE)?, "a copy on the device's link did not finish in {PATIENCE:?}");
        Ok(())
    }
}
