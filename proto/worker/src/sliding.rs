//! Which KV pages a layer with a sliding window needs. The scheduler lists them, and the stage picks them from that list.

use std::ops::Range;

use terrace_ids::PAGE_TOKENS;

/// The numbers of the pages that the tokens at these positions see or write, if a token sees up to `earlier_pages` before
/// its own. With none, no layer slides.
pub fn sliding_pages(positions: Range<usize>, earlier_pages: usize) -> Range<usize> {
    let first = (positions.start / PAGE_TOKENS).saturating_sub(earlier_pages);
    if earlier_pages > 0 { first..positions.end.div_ceil(PAGE_TOKENS) } else { 0..0 }
}
