//! Software prefetch. One core's demand loads keep too few lines in flight to fill its share of the bus.

use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};

const LINE_BYTES: usize = 64;

/// How far a stream of weights is requested ahead of its use.
pub(crate) const AHEAD_BYTES: usize = 4096;

/// Asks for `count` bytes from `offset` on. They need not all lie in `bytes`.
#[inline(always)]
pub(crate) fn prefetch(bytes: &[u8], offset: usize, count: usize) {
    for line in 0..count.div_ceil(LINE_BYTES) {
        // SAFETY: a prefetch never faults, whatever the address.
        unsafe {
            _mm_prefetch::<_MM_HINT_T1>(bytes.as_ptr().wrapping_add(offset + line * LINE_BYTES).cast())
        };
    }
}
