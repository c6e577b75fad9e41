//! Turns a group's bytes into words of integer weights, through the type's grid if it has one.

use std::marker::PhantomData;

use super::SEGMENT_GROUPS;
use crate::decode::{Blocks, Quantized};
use crate::lanes::{Four, Lanes, Signs, each_of_eight};

/// The grid entries that a segment needs. All look-ups are started before the first is read back, so that none waits for
/// its index. The signs are decoded early too, since their constants would take up registers later.
pub(super) struct Entries<Q, L> {
    /// For each group, and each four of its entries.
    found: [[[L; 2]; 2]; SEGMENT_GROUPS],
    signs: [L; SEGMENT_GROUPS],
    ty: PhantomData<Q>,
}

impl<Q: Quantized, L: Lanes> Entries<Q, L> {
    /// # Safety
    /// If the type has a grid, the kernel was started by `Level::run_with_grids`.
    #[inline(always)]
    pub unsafe fn new() -> Self {
        Self {
            found: [[[L::splat(0); 2]; 2]; SEGMENT_GROUPS],
            signs: [L::splat(0); SEGMENT_GROUPS],
            ty: PhantomData,
        }
    }

    /// Starts the look-ups of a block, and decodes its signs. For a type with a grid, that is a whole segment.
    #[inline(always)]
    pub fn note(&mut self, blocks: Blocks<L>) {
        let Some(grid) = Q::GRID else { return };
        let high_bits = (grid.entries() / 256).ilog2() as usize;
        each_of_eight!(|group| {
            if let Some(signs) = Q::signs(blocks, group) {
                self.signs[group] = signs;
            }
            for quad in 0..2 / grid.entry_words {
                let [low, high] = Q::indices(blocks, group, quad);
                // SAFETY: the mask keeps the indices within the grid, and `new`'s caller promised the rest.
                self.found[group][quad] = unsafe { L::find_entries(grid, low, high.byte_bits(0, high_bits)) };
            }
        });
    }

    #[inline(always)]
    pub fn unpacker<'a>(&'a self, blocks: Blocks<'a, L>, group: usize) -> Unpacker<'a, Q, L> {
        Unpacker { blocks, group, entries: self, found: [L::splat(0); 2] }
    }

    /// A group's words `word` and `word + 1` from the grid. `word` is even.
    #[inline(always)]
    fn look_up(&self, group: usize, word: usize) -> [L; 2] {
        let Some(grid) = Q::GRID else { return [L::splat(0); 2] };
        let quad_words = 4 * grid.entry_words;
        // SAFETY: `note` found these entries in this grid, or they are still entry 0.
        unsafe { L::entry_words(grid, &self.found[group][word / quad_words], word % quad_words / 2) }
    }
}

/// Gives a group's words, which must be asked for in order.
pub(super) struct Unpacker<'a, Q, L> {
    blocks: Blocks<'a, L>,
    group: usize,
    entries: &'a Entries<Q, L>,
    found: [L; 2],
}

impl<Q: Quantized, L: Lanes> Unpacker<'_, Q, L> {
    #[inline(always)]
    pub fn word(&mut self, word: usize) -> Four<L> {
        if word.is_multiple_of(2) {
            self.found = self.entries.look_up(self.group, word);
        }
        Four {
            bytes: Q::weights(self.blocks, self.group, word, self.found[word % 2]),
            signs: Q::signs(self.blocks, self.group)
                .and(Some(Signs::of_word(self.entries.signs[self.group], word))),
        }
    }
}
