//! Asking for bytes before they are needed.

use std::arch::asm;
use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};

const LINE_BYTES: usize = 64;

/// How far a stream of weights is requested ahead of its use.
pub(crate) const AHEAD_BYTES: usize = 4096;

/// For a few lines at a time, between other work: CPUs drop the prefetches that they have no room for.
#[inline(always)]
pub(crate) fn prefetch(start: *const u8, bytes: usize) {
    for line in 0..bytes.div_ceil(LINE_BYTES) {
        // SAFETY: a prefetch never faults, whatever the address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(start.wrapping_add(line * LINE_BYTES).cast()) };
    }
}

/// Brings any number of bytes into the caches, by a load from each line.
pub(crate) fn touch(bytes: &[u8]) {
    // SAFETY: a slice is mapped.
    unsafe { touch_mapped(bytes) }
}

/// # Safety
/// The bytes are mapped for reading. Others may be writing them, since no value is kept.
pub(crate) unsafe fn touch_mapped(bytes: *const [u8]) {
    for offset in (0..bytes.len()).step_by(LINE_BYTES) {
        // SAFETY: by the caller's promise.
        unsafe {
            let at = bytes.cast::<u8>().add(offset);
            asm!("movzx {:e}, byte ptr [{}]", lateout(reg) _, in(reg) at, options(nostack, readonly, preserves_flags));
        }
    }
}
