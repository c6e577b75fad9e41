//! What an idle thread reads ahead: the weights that its next tasks are expected to read.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::ahead::{Step, TOUCH_BYTES, Walk};

/// Nothing waits for the end of a window here, so it can be larger than while computing.
const STREAMS: usize = 8;

const MOST_BLOBS: usize = 8;
const PARTS: usize = 3;

/// More would push the first blobs out of a second-level cache again.
const MOST_BYTES: usize = 1 << 20;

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
    walk: Walk<STREAMS>,
    /// The addresses that it has read of each part so far.
    warmed: Vec<Range<usize>>,
    is_stopped: bool,
}

impl Warming {
    /// At the start of a job. What was warmed counts for this one alone.
    pub fn stop(&mut self, hint: &Hint) {
        if std::mem::replace(&mut self.is_stopped, true) {
            self.warmed.clear();
        }
        self.version = hint.version.load(Ordering::Relaxed);
    }

    pub fn warmed(&self) -> &[Range<usize>] {
        &self.warmed
    }

    /// The next few of the `store`'s addresses.
    pub fn next_step(&mut self, hint: &Hint, store: &Range<usize>) -> Option<Step<STREAMS>> {
        let version = hint.version.load(Ordering::Acquire);
        if version != self.version {
            self.warmed.clear();
            (self.version, self.walk, self.is_stopped) = (version, Walk::default(), false);
            self.parts_left = 0..hint.count.load(Ordering::Relaxed) * PARTS;
        }
        while !self.is_stopped {
            if let (Some(step), Some(warmed)) = (self.walk.step(TOUCH_BYTES), self.warmed.last_mut()) {
                warmed.end = self.walk.passed();
                return Some(step);
            }
            let part = self.parts_left.next()?;
            let [start, length] =
                hint.parts[part % PARTS].each_ref().map(|word| word.load(Ordering::Relaxed));
            let start = hint.blobs[part / PARTS].load(Ordering::Relaxed) + start;
            let [start, end] = [start, start + length].map(|offset| store.start + offset.min(store.len()));
            self.walk = Walk::new(start..end);
            self.warmed.push(start..start);
        }
        None
    }
}
