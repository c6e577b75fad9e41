//! What an idle thread reads ahead: the weights that its next tasks are expected to read.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

const MOST_BLOBS: usize = 8;
const PARTS: usize = 3;

/// More would push the first blobs out of a second-level cache again.
const MOST_BYTES: usize = 1 << 20;

/// Between two looks for work: about a third of a microsecond of one core's reading.
const STEP_BYTES: usize = 2048;

/// It may change while it is read. A mixture of two hints only warms the wrong bytes.
#[derive(Default)]
pub(super) struct Hint {
    version: AtomicUsize,
    count: AtomicUsize,
    /// Offsets in the store.
    blobs: [AtomicUsize; MOST_BLOBS],
    /// The start and the length of the same ranges in each blob.
    parts: [[AtomicUsize; 2]; PARTS],
}

impl Hint {
    pub fn write(&self, blobs: &[usize], parts: [Range<usize>; PARTS]) {
        let share_bytes: usize = parts.iter().map(Range::len).sum();
        let count = blobs.len().min((MOST_BYTES / share_bytes.max(1)).clamp(1, MOST_BLOBS));
        self.count.store(count, Ordering::Relaxed);
        self.blobs.iter().zip(blobs).for_each(|(word, &blob)| word.store(blob, Ordering::Relaxed));
        for ([start, length], part) in self.parts.iter().zip(parts) {
            start.store(part.start, Ordering::Relaxed);
            length.store(part.len().min(MOST_BYTES / PARTS), Ordering::Relaxed);
        }
        // Pairs with the Acquire in `next_step`.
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

    /// The next few offsets in the store.
    pub fn next_step(&mut self, hint: &Hint) -> Option<Range<usize>> {
        let version = hint.version.load(Ordering::Acquire);
        if version != self.version {
            *self =
                Self { version, parts_left: 0..hint.count.load(Ordering::Relaxed) * PARTS, done_bytes: 0 };
        }
        let part = self.parts_left.clone().next()?;
        let [start, length] = hint.parts[part % PARTS].each_ref().map(|word| word.load(Ordering::Relaxed));
        let start = hint.blobs[part / PARTS].load(Ordering::Relaxed) + start;
        let step = start + self.done_bytes..start + length.min(self.done_bytes + STEP_BYTES);
        self.done_bytes += STEP_BYTES;
        if self.done_bytes >= length {
            (self.parts_left.start, self.done_bytes) = (part + 1, 0);
        }
        Some(step)
    }
}
