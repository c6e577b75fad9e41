//! Each type's decoder, written once for all levels. `terrace_format` describes the blocks.

use std::marker::PhantomData;

use terrace_format::{TILE_ROWS, TensorType};

use crate::grid::Grid;
use crate::lanes::{Coding, Floats, Lanes};

/// One block of each row of a tile, seen from the lanes that start at `first_row`.
#[derive(Clone, Copy)]
pub(crate) struct Blocks<'a, L> {
    bytes: &'a [u8],
    first_row: usize,
    lanes: PhantomData<L>,
}

impl<'a, L: Lanes> Blocks<'a, L> {
    #[inline(always)]
    pub fn new(bytes: &'a [u8], first_row: usize) -> Self {
        Self { bytes, first_row, lanes: PhantomData }
    }

    #[inline(always)]
    fn word(self, index: usize) -> L {
        L::load(&self.bytes[4 * (index * TILE_ROWS + self.first_row)..])
    }

    /// `count` bits from bit `lowest` of byte `byte`, which counts from the first word. They must lie in one word.
    #[inline(always)]
    fn field(self, byte: usize, lowest: usize, count: usize) -> L {
        let bit = 8 * byte + lowest;
        self.word(bit / 32).bits(bit % 32, count)
    }

    /// Four of the 32 nibbles that start at `first_word`, one in each byte. All low nibbles come before the high ones.
    #[inline(always)]
    fn nibbles(self, first_word: usize, word: usize) -> L {
        self.word(first_word + word % 4).byte_bits(word / 4 * 4, 4)
    }

    #[inline(always)]
    fn odd_byte(self) -> L {
        L::load_bytes(&self.bytes[self.bytes.len() - (TILE_ROWS - self.first_row)..])
    }

    /// A signed byte, counted from the first word.
    #[inline(always)]
    fn signed_byte(self, index: usize) -> L {
        (self.word(index / 4) << (24 - index % 4 * 8)).shift_signed(24)
    }

    #[inline(always)]
    fn odd_f16(self) -> L::Floats {
        L::Floats::load_f16(&self.bytes[self.bytes.len() - 2 * (TILE_ROWS - self.first_row)..])
    }
}

/// Spreads four bits over four bytes: bit `i` becomes the lowest bit of byte `i`.
#[inline(always)]
fn spread<L: Lanes>(four_bits: L) -> L {
    (four_bits * L::splat(0x0020_4081)).byte_bits(0, 1)
}

/// Spreads four fields of at most 4 bits over four bytes: byte `i` starts with field `i`, and its other bits mean nothing.
#[inline(always)]
fn spread_fields<L: Lanes>(fields: L, bits: usize) -> L {
    let halves = (fields | fields << (16 - 2 * bits)) & L::splat(((1 << (2 * bits)) - 1) * 0x0001_0001);
    halves | halves << (8 - bits)
}

/// The FP8 value in each lane's lowest byte, divided by 256.
#[inline(always)]
fn e4m3_over_256<L: Lanes>(byte: L) -> L::Floats {
    ((byte << 24).shift_signed(17) & L::splat(0xbf80)).low_f16()
}

/// What turns a group's integer weights into values, as in `docs/numerics.md`.
#[derive(Clone, Copy)]
pub(crate) struct Scales<L: Lanes> {
    pub scale: L::Floats,
    pub min: Option<L::Floats>,
    pub halves: Option<[L; 2]>,
    pub half_mins: Option<[L; 2]>,
    /// In place of `halves`, if the dot product would overflow 32 bits with them.
    pub large_halves: Option<[L::Floats; 2]>,
}

impl<L: Lanes> Scales<L> {
    #[inline(always)]
    fn of(scale: L::Floats) -> Self {
        Self { scale, min: None, halves: None, half_mins: None, large_halves: None }
    }
}

pub(crate) trait Quantized {
    const TYPE: TensorType;
    const CODING: Coding;

    const GRID: Option<&Grid> = None;

    /// Four of a group's indices into the grid: their low bytes, and their high bytes. A group has four entries of 8
    /// weights, or eight of 4, in two `quad`s. The caller masks off the bits that exceed the grid's size.
    #[inline(always)]
    fn indices<L: Lanes>(_blocks: Blocks<L>, _group: usize, _quad: usize) -> [L; 2] {
        [L::splat(0); 2]
    }

    /// Weights `4 * word..4 * word + 4` of a group of the block, a byte each. `found` is their word of the grid.
    fn weights<L: Lanes>(blocks: Blocks<L>, group: usize, word: usize, found: L) -> L;

    /// A sign bit for each of a group's weights, if `weights` gives only their magnitudes.
    #[inline(always)]
    fn signs<L: Lanes>(_blocks: Blocks<L>, _group: usize) -> Option<L> {
        None
    }

    fn scales<L: Lanes>(blocks: Blocks<L>, group: usize) -> Scales<L>;
}

pub(crate) trait Float {
    const TYPE: TensorType;

    /// Weight `index` of each row, counted from the first word.
    fn value<L: Lanes>(words: Blocks<L>, index: usize) -> L::Floats;
}

/// Declares a type's decoder from the bodies of its functions. `bytes to L less O` is its [`Coding`]: `weights` gives
/// bytes up to `L`, and a weight is its byte minus `O`.
macro_rules! quantized {
    ($ty:ident, bytes to $largest:literal less $offset:literal,
     $(indices($($indices_parameter:pat),*) into $grid:path, $entry_weights:literal weights each $indices:block)?
     weights($($weights_parameter:pat),*) $weights:block
     $(signs($($signs_parameter:pat),*) $signs:block)?
     scales($($scales_parameter:pat),*) $scales:block) => {
        #[allow(clippy::upper_case_acronyms)]
        pub(crate) struct $ty;

        impl Quantized for $ty {
            const TYPE: TensorType = TensorType::$ty;
            const CODING: Coding = Coding { largest_byte: $largest, offset: $offset };

            $(
                const GRID: Option<&Grid> = Some(&Grid::new($grid, $entry_weights));

                #[inline(always)]
                fn indices<L: Lanes>(blocks: Blocks<L>, group: usize, quad: usize) -> [L; 2] {
                    let ($($indices_parameter,)* ..) = (blocks, group, quad);
                    $indices
                }
            )?

            #[inline(always)]
            fn weights<L: Lanes>(blocks: Blocks<L>, group: usize, word: usize, found: L) -> L {
                let ($($weights_parameter,)* ..) = (blocks, group, word, found);
                $weights
            }

            $(
                #[inline(always)]
                fn signs<L: Lanes>(blocks: Blocks<L>, group: usize) -> Option<L> {
                    let ($($signs_parameter),*) = (blocks, group);
                    Some($signs)
                }
            )?

            #[inline(always)]
            fn scales<L: Lanes>(blocks: Blocks<L>, group: usize) -> Scales<L> {
                let ($($scales_parameter),*) = (blocks, group);
                $scales
            }
        }
    };
}

mod coded;
mod linear;

pub(crate) use {coded::*, linear::*};

macro_rules! floats {
    ($($ty:ident($words:ident, $index:ident) = $value:expr;)*) => {$(
        pub(crate) struct $ty;

        impl Float for $ty {
            const TYPE: TensorType = TensorType::$ty;

            #[inline(always)]
            fn value<L: Lanes>($words: Blocks<L>, $index: usize) -> L::Floats {
                $value
            }
        }
    )*};
}

floats! {
    F32(words, index) = words.word(index).as_floats();
    F16(words, index) = (words.word(index / 2) >> (index % 2 * 16)).low_f16();
    BF16(words, index) = (words.word(index / 2) >> (index % 2 * 16) << 16).as_floats();
    F8E4M3(words, index) = e4m3_over_256(words.word(index / 4) >> (index % 4 * 8)) * L::Floats::splat(256.0);
}
