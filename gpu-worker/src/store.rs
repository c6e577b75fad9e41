//! This worker's view of the expert store. It registers (pins) the store with its device chunk by chunk in the
//! background, so that a restarted stage can serve meanwhile.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex};

use anyhow::Result;
use terrace_board::{Board, Memory};
use terrace_device::{Buffer, Device, Transfer};
use terrace_ids::WorkerId;

/// The store is registered in chunks of this size, since each call blocks the driver's others for some milliseconds.
const CHUNK_BYTES: usize = 128 << 20;

pub struct Store {
    memory: Buffer,
    registration: Mutex<Registration>,
    changed: Condvar,
}

#[derive(Clone, Copy, Default)]
struct Registration {
    /// The bytes registered so far, counted from the store's start.
    bytes: usize,
    has_ended: bool,
}

impl Store {
    /// Keeps the memory mapped for as long as the process lives, and starts registering it.
    pub fn attach(
        device: &Arc<dyn Device>,
        board: &Arc<Board>,
        worker: WorkerId,
        memory: Memory,
    ) -> Result<Arc<Self>> {
        let store = Arc::new(Self::new(memory));
        let (device, board, shared) = (Arc::clone(device), Arc::clone(board), Arc::clone(&store));
        let register = move || shared.register(|chunk| device.register(chunk), board.vitals(worker).progress);
        std::thread::Builder::new().name("register".into()).spawn(register)?;
        Ok(store)
    }

    fn new(memory: Memory) -> Self {
        Self {
            memory: Buffer::of(Box::leak(Box::new(memory))),
            registration: Mutex::default(),
            changed: Condvar::new(),
        }
    }

    /// Registers the store chunk by chunk. Each chunk counts as progress, since a window may be waiting for it. Memory
    /// that cannot be pinned is still copied, through the driver's own buffers, but the stage pulls no experts from it.
    fn register(&self, register: impl Fn(Buffer) -> Result<()>, progress: &AtomicU64) {
        let update = |change: &dyn Fn(&mut Registration)| {
            change(&mut self.registration.lock().expect("a panic ends the process"));
            self.changed.notify_all();
            progress.fetch_add(1, Ordering::Relaxed);
        };
        for chunk in self.memory.chunks(CHUNK_BYTES) {
            if let Err(error) = register(chunk) {
                let (pinned_mib, all_mib) = (self.registered().bytes() >> 20, self.memory.bytes() >> 20);
                tracing::warn!(
                    "only {pinned_mib} of the experts' {all_mib} MiB of RAM could be pinned ({error:#}); \
                     going on, with slower prompts and swaps"
                );
                break;
            }
            update(&|registration| registration.bytes += chunk.bytes());
        }
        update(&|registration| registration.has_ended = true);
    }

    pub fn bytes(&self) -> usize {
        self.memory.bytes()
    }

    /// The part of the store that is registered so far.
    pub fn registered(&self) -> Buffer {
        self.await_registered(0)
    }

    /// Waits for the first chunk, and returns it if it could be registered. The device sees one chunk as contiguous memory.
    pub fn first_registration(&self) -> Option<Buffer> {
        self.await_registered(1).chunks(CHUNK_BYTES).next()
    }

    /// Waits until `bytes` are registered or no more will be, and returns the part that is.
    pub fn await_registered(&self, bytes: usize) -> Buffer {
        let state = self.registration.lock().expect("a panic ends the process");
        let state = self.changed.wait_while(state, |state| state.bytes < bytes && !state.has_ended);
        self.memory.part(0, state.expect("a panic ends the process").bytes)
    }

    /// The transfers from the blob at `offset` to `target`; none spans two registrations. It waits for the blob to be
    /// registered, since that is quicker than copying unregistered memory.
    pub fn transfers(&self, offset: u64, target: Buffer) -> Result<impl Iterator<Item = Transfer> + use<>> {
        let blob = self.memory.get(offset, target.bytes())?;
        let (start, end) = (offset as usize, offset as usize + target.bytes());
        self.await_registered(end);
        Ok((start / CHUNK_BYTES..end.div_ceil(CHUNK_BYTES)).map(move |chunk| {
            let (from, until) = (start.max(chunk * CHUNK_BYTES), end.min((chunk + 1) * CHUNK_BYTES));
            Transfer::new(target.part(from - start, until - from), blob.part(from - start, until - from))
        }))
    }
}

#[cfg(test)]
mod tests {
    use anyhow::ensure;

    use super::*;

    #[test]
    fn what_cannot_be_pinned_is_still_copied_but_never_pulled() {
        let store = Store::new(Memory::private(3 * CHUNK_BYTES).unwrap());
        let pins_one_chunk = |chunk: Buffer| {
            ensure!(chunk.address() == store.memory.address(), "out of lockable memory");
            Ok(())
        };
        store.register(pins_one_chunk, &AtomicU64::new(0));
        assert_eq!(store.await_registered(store.bytes()).bytes(), CHUNK_BYTES);

        let target = store.memory.part(0, 3000);
        let sizes = |offset| {
            Vec::from_iter(store.transfers(offset as u64, target).unwrap().map(|each| each.from().bytes()))
        };
        assert_eq!([sizes(CHUNK_BYTES - 1000), sizes(2 * CHUNK_BYTES)], [vec![1000, 2000], vec![3000]]);
        assert!(store.transfers(3 * CHUNK_BYTES as u64 - 1000, target).is_err());
    }
}
