//! Software prefetch. One core's demand loads keep too few lines in flight to fill its share of the bus.

use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};

const LINE_BYTES: usize = 64;

/// How far a stream of weights is requested ahead of its use.
pub(crate) const AHEAD_BYTES: usize = 4096;

/// Asks for some bytes to be brought into the second-level cache.
#[inline(always)]
pub(crate) fn prefetch(start: *const u8, bytes: usize) {
    for line in 0..bytes.div_ceil(LINE_BYTES) {
        // SAFETY: a prefetch never faults, whatever the address.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(start.wrapping_add(line * LINE_BYTES).cast()) };
    }
}
