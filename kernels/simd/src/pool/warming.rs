//! An idle thread's prefetching of the weights that its next tasks are expected to read.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::prefetch::prefetch;

const MOST_BLOBS: usize = 8;
const PARTS: usize = 3;

/// More would push the first blobs out of a second-level cache again.
const MOST_BYTES: usize = 1 << 20;

/// Between two looks for work: about a third of a microsecond of one core's reading.
const STEP_BYTES: usize = 2048;

/// It may change while it is read. A mixture of two hints only prefetches the wrong bytes.
#[derive(Default)]
pub(super) struct Hint {
    version: AtomicUsize,
    /// Addresses, up to the first zero.
    blobs: [AtomicUsize; MOST_BLOBS],
    /// The start and the length of the same ranges in each blob.
    parts: [[AtomicUsize; 2]; PARTS],
}

impl Hint {
    pub fn write(&self, blobs: &[usize], parts: [Range<usize>; PARTS]) {
        let share_bytes: usize = parts.iter().map(Range::len).sum();
        let mut blobs = blobs.iter().take((MOST_BYTES / share_bytes.max(1)).max(1));
        self.blobs.iter().for_each(|word| word.store(blobs.next().copied().unwrap_or(0), Ordering::Relaxed));
        for ([start, length], part) in self.parts.iter().zip(parts) {
            start.store(part.start, Ordering::Relaxed);
            length.store(part.len().min(MOST_BYTES / PARTS), Ordering::Relaxed);
        }
        // Pairs with the Acquire in `advance`.
        self.version.store(self.version.load(Ordering::Relaxed) + 1, Ordering::Release);
    }
}

/// How far a thread has come in its hint.
#[derive(Default)]
pub(super) struct Warming {
    version: usize,
    /// Numbered through all blobs.
    parts_left: Range<usize>,
    done_bytes: usize,
}

impl Warming {
    pub fn stop(&mut self, hint: &Hint) {
        *self = Self { version: hint.version.load(Ordering::Relaxed), ..Self::default() };
    }

    /// False if there was nothing to do.
    pub fn advance(&mut self, hint: &Hint) -> bool {
        let step = self.next_step(hint);
        step.inspect(|&(address, bytes)| prefetch(address as *const u8, bytes)).is_some()
    }

    fn next_step(&mut self, hint: &Hint) -> Option<(usize, usize)> {
        let version = hint.version.load(Ordering::Acquire);
        if version != self.version {
            *self = Self { version, parts_left: 0..MOST_BLOBS * PARTS, done_bytes: 0 };
        }
        let part = self.parts_left.clone().next()?;
        let blob = Some(hint.blobs[part / PARTS].load(Ordering::Relaxed)).filter(|&address| address != 0)?;
        let [start, length] = hint.parts[part % PARTS].each_ref().map(|word| word.load(Ordering::Relaxed));
        let step = (blob + start + self.done_bytes, length.saturating_sub(self.done_bytes).min(STEP_BYTES));
        self.done_bytes += STEP_BYTES;
        if self.done_bytes >= length {
            (self.parts_left.start, self.done_bytes) = (part + 1, 0);
        }
        Some(step)
    }
}
