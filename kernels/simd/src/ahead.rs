//! Keeps memory busy while a thread computes: for each byte that it multiplies, it asks for one that it needs later.
//!
//! A core gets more from memory in several streams than in one. So the bytes are cut into *windows*, and each window
//! into streams that advance together.

use std::ops::Range;

use crate::prefetch::{LINE_BYTES, prefetch, touch_mapped};

/// Of a stream in a window. Hardware prefetchers follow one stream in each page.
const STREAM_BYTES: usize = 4096;

/// A window is also the least distance between asking and reading, and memory is idle for as long at the end of a job.
const STREAMS: usize = 4;

/// Between two looks for work: about a third of a microsecond of one core's reading.
pub(crate) const TOUCH_BYTES: usize = 2048;

/// A few bytes of each of `N` streams.
#[derive(Clone, Copy)]
pub(crate) struct Step<const N: usize = STREAMS> {
    start: usize,
    stride: usize,
    bytes: usize,
}

impl<const N: usize> Step<N> {
    /// Covers `bytes`, and no more.
    #[inline(always)]
    pub fn over(bytes: &[u8]) -> Self {
        let stride = bytes.len() / N;
        Self { start: bytes.as_ptr().expose_provenance(), stride, bytes: stride }
    }

    /// Asks for the `index`-th slice of `bytes`. Slices take turns at the streams.
    #[inline(always)]
    pub fn prefetch(self, index: usize, bytes: usize) {
        let at = self.start + index % N * self.stride + index / N * bytes;
        prefetch(std::ptr::with_exposed_provenance(at), bytes);
    }

    /// # Safety
    /// As for `touch_mapped`, of the range that the step is from.
    pub unsafe fn touch(self) {
        for offset in (0..self.bytes).step_by(LINE_BYTES) {
            for stream in 0..N {
                let at = self.start + stream * self.stride + offset;
                // SAFETY: by the caller's promise.
                unsafe { touch_mapped(std::ptr::with_exposed_provenance(at)) };
            }
        }
    }
}

/// Goes through a range of addresses in steps.
#[derive(Default)]
pub(crate) struct Walk<const N: usize = STREAMS> {
    /// From the end of the open window on.
    rest: Range<usize>,
    /// What is left of that window's first stream.
    stream: Range<usize>,
    stride: usize,
}

impl<const N: usize> Walk<N> {
    pub fn new(addresses: Range<usize>) -> Self {
        Self { rest: addresses, ..Self::default() }
    }

    /// Of `bytes` in all, or fewer at the end.
    #[inline(always)]
    pub fn step(&mut self, bytes: usize) -> Option<Step<N>> {
        if self.stream.is_empty() && !self.open_window(bytes) {
            return None;
        }
        let bytes = (bytes / N).min(self.stream.len());
        self.stream.start += bytes;
        Some(Step { start: self.stream.start - bytes, stride: self.stride, bytes })
    }

    /// Every byte before this address has been in a step.
    pub fn passed(&self) -> usize {
        self.rest.start - if self.stream.is_empty() { 0 } else { N * self.stride }
    }

    #[cold]
    fn open_window(&mut self, step_bytes: usize) -> bool {
        let bytes = (N * STREAM_BYTES).next_multiple_of(step_bytes).min(self.rest.len());
        self.stride = bytes / N;
        self.stream = self.rest.start..self.rest.start + self.stride;
        self.rest.start += bytes;
        self.stride > 0
    }
}

/// In place of a piece's number, once there is none left.
const ENDED: usize = usize::MAX;

/// How far a thread has asked, among the pieces of a share.
#[derive(Default)]
pub(crate) struct Cursor {
    next_piece: usize,
    walk: Walk,
}

/// The weights of a share's tasks, numbered in the order of their use.
pub(crate) type Pieces<'a> = &'a dyn Fn(usize) -> Option<&'a [u8]>;

pub(crate) struct Ahead<'a> {
    pub cursor: &'a mut Cursor,
    pub pieces: Pieces<'a>,
    /// Addresses that are in the thread's cache already.
    pub warmed: &'a [Range<usize>],
}

impl Ahead<'_> {
    /// Before a piece is read. If the cursor has not come to it, its first window is fetched at once.
    pub fn begin(&mut self, piece: usize) {
        if self.cursor.next_piece > piece {
            return;
        }
        self.cursor.next_piece = piece;
        if self.take_piece() == Some(0) {
            let walk = &mut self.cursor.walk;
            while let Some(step) = walk.step(TOUCH_BYTES) {
                // SAFETY: the piece is a slice.
                unsafe { step.touch() };
                if walk.stream.is_empty() {
                    break;
                }
            }
        }
    }

    /// What to ask for while `bytes` are multiplied.
    #[inline(always)]
    pub fn step(&mut self, bytes: usize) -> Option<Step> {
        while self.cursor.next_piece != ENDED {
            if let Some(step) = self.cursor.walk.step(bytes) {
                return Some(step);
            }
            self.take_piece();
        }
        None
    }

    /// Walks the cold part of the next piece, and returns how many bytes come before that.
    #[cold]
    fn take_piece(&mut self) -> Option<usize> {
        let Some(piece) = (self.pieces)(self.cursor.next_piece) else {
            self.cursor.next_piece = ENDED;
            return None;
        };
        let start = piece.as_ptr().expose_provenance();
        let warmed = self.warmed.iter().find(|warmed| warmed.contains(&start));
        let warm_bytes = warmed.map_or(0, |warmed| (warmed.end - start).min(piece.len()));
        *self.cursor = Cursor {
            next_piece: self.cursor.next_piece + 1,
            walk: Walk::new(start + warm_bytes..start + piece.len()),
        };
        Some(warm_bytes)
    }
}
