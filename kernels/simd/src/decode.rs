//! Each type's decoder, written once for all levels. `terrace_scalar` describes the blocks.

use std::marker::PhantomData;

use terrace_scalar::{TILE_ROWS, TensorType};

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

/// What turns a group's integer weights into values, as in `docs/numerics.md`.
#[derive(Clone, Copy)]
pub(crate) struct Scales<L: Lanes> {
    pub scale: L::Floats,
    pub min: Option<L::Floats>,
    pub halves: Option<[L; 2]>,
}

impl<L: Lanes> Scales<L> {
    #[inline(always)]
    fn of(scale: L::Floats) -> Self {
        Self { scale, min: None, halves: None }
    }
}

pub(crate) trait Quantized {
    const TYPE: TensorType;
    const CODING: Coding;

    /// Weights `4 * word..4 * word + 4` of a group of the block, a byte each.
    fn weights<L: Lanes>(blocks: Blocks<L>, group: usize, word: usize) -> L;

    fn scales<L: Lanes>(blocks: Blocks<L>, group: usize) -> Scales<L>;
}

pub(crate) trait Float {
    const TYPE: TensorType;

    /// A value of the rows, counted from the first word.
    fn value<L: Lanes>(words: Blocks<L>, index: usize) -> L::Floats;
}

/// Declares a type's decoder from the bodies of `weights` and `scales`.
macro_rules! quantized {
    ($ty:ident, bytes to $largest:literal less $offset:literal,
     weights($($weights_parameter:pat),*) $weights:block
     scales($($scales_parameter:pat),*) $scales:block) => {
        pub(crate) struct $ty;

        impl Quantized for $ty {
            const TYPE: TensorType = TensorType::$ty;
            const CODING: Coding = Coding { largest_byte: $largest, offset: $offset };

            #[inline(always)]
            fn weights<L: Lanes>(blocks: Blocks<L>, group: usize, word: usize) -> L {
                let ($($weights_parameter),*) = (blocks, group, word);
                $weights
            }

            #[inline(always)]
            fn scales<L: Lanes>(blocks: Blocks<L>, group: usize) -> Scales<L> {
                let ($($scales_parameter),*) = (blocks, group);
                $scales
            }
        }
    };
}

quantized! { Q8_0, bytes to 255 less 128,
    weights(blocks, _, word) { blocks.word(word) ^ L::splat(0x8080_8080) }
    scales(blocks, _) { Scales::of(blocks.odd_f16()) }
}

quantized! { Q4K, bytes to 15 less 0,
    weights(blocks, group, word) { blocks.word(4 + group / 2 * 8 + word).byte_bits(group % 2 * 4, 4) }
    scales(blocks, group) { packed_scales(blocks, group) }
}

quantized! { Q5K, bytes to 31 less 0,
    weights(blocks, group, word) {
        let low = blocks.word(12 + group / 2 * 8 + word).byte_bits(group % 2 * 4, 4);
        low | blocks.word(4 + word).byte_bits(group, 1) << 4
    }
    scales(blocks, group) { packed_scales(blocks, group) }
}

quantized! { Q6K, bytes to 63 less 32,
    weights(blocks, group, word) {
        let (half, quarter) = (group / 4, group % 4);
        let low = blocks.word(half * 16 + quarter % 2 * 8 + word).byte_bits(quarter / 2 * 4, 4);
        low | blocks.word(32 + half * 8 + word).byte_bits(quarter * 2, 2) << 4
    }
    scales(blocks, group) {
        let halves = [blocks.signed_byte(192 + 2 * group), blocks.signed_byte(193 + 2 * group)];
        Scales { halves: Some(halves), ..Scales::of(blocks.odd_f16()) }
    }
}

/// The first four words of Q4_K and Q5_K.
#[inline(always)]
fn packed_scales<L: Lanes>(blocks: Blocks<L>, group: usize) -> Scales<L> {
    let [mut scales, mut mins] = [blocks.word(1), blocks.word(2)];
    if group >= 4 {
        scales = blocks.word(3).byte_bits(0, 4) | scales.byte_bits(6, 2) << 4;
        mins = blocks.word(3).byte_bits(4, 4) | mins.byte_bits(6, 2) << 4;
    }
    let (d, minus_dmin) = (blocks.word(0).low_f16(), (blocks.word(0) >> 16 ^ L::splat(0x8000)).low_f16());
    let min = minus_dmin * mins.bits(group % 4 * 8, 6).to_floats();
    Scales { min: Some(min), ..Scales::of(d * scales.bits(group % 4 * 8, 6).to_floats()) }
}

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
}
