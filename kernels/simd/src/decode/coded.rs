//! Types whose weights come from a codebook.

use terrace_scalar::{TensorType, codebooks};

use super::{Blocks, Quantized, Scales, spread};
use crate::lanes::{Coding, Floats, Lanes};

/// A codebook of 16 signed bytes, with `offset` added to each.
const fn raised(codebook: &[u32], offset: u8) -> [u8; 16] {
    let (mut bytes, mut index) = ([0; 16], 0);
    while index < bytes.len() {
        bytes[index] = codebook[index / 4].to_le_bytes()[index % 4].wrapping_add(offset);
        index += 1;
    }
    bytes
}

const IQ4_BYTES: [u8; 16] = raised(codebooks::IQ4_NL, 128);

/// Four magnitudes, negated by the four `signs`, with the coding's offset.
#[inline(always)]
fn with_signs<L: Lanes>(magnitudes: L, signs: L, coding: Coding) -> L {
    let ones = spread(signs);
    let negative = magnitudes & ((ones << 8) - ones);
    L::splat(u32::from(coding.offset) * 0x0101_0101) + magnitudes - negative - negative
}

/// The signs of a word, of the eight that seven bits and their parity make.
#[inline(always)]
fn even_signs<L: Lanes>(seven_bits: L, word: usize) -> L {
    if word.is_multiple_of(2) {
        return seven_bits.bits(0, 4);
    }
    let folded = seven_bits ^ seven_bits >> 4;
    let folded = folded ^ folded >> 2;
    seven_bits >> 4 | (folded ^ folded >> 1).bits(0, 1) << 3
}

/// A word of a grid whose entries have eight values.
#[inline(always)]
fn half_entry<L: Lanes>(grid: &[u32], entry: L, word: usize) -> L {
    (entry + entry + L::splat(word as u32 % 2)).gather(grid)
}

#[inline(always)]
fn odd<L: Lanes>(scale: L) -> L {
    scale + scale + L::splat(1)
}

#[inline(always)]
fn odd_scale<L: Lanes>(blocks: Blocks<L>, unit: f32, scale: L) -> Scales<L> {
    Scales::of(blocks.odd_f16() * L::Floats::splat(unit) * odd(scale).to_floats())
}

/// From the two fields of `bits` bits at the start of `both`.
#[inline(always)]
fn odd_half_scales<L: Lanes>(d: L::Floats, both: L, bits: usize) -> Scales<L> {
    let halves = [odd(both.bits(0, bits)), odd(both.bits(bits, bits))];
    Scales { halves: Some(halves), ..Scales::of(d * L::Floats::splat(0.125)) }
}

/// In eighths, with an offset of 9.
#[inline(always)]
fn ternary<L: Lanes>(entry: L, word: usize, shift_sign_bit: L) -> L {
    (half_entry(codebooks::IQ1_S, entry, word) << 3)
        + ((shift_sign_bit - L::splat(1)) & L::splat(0x0202_0202))
}

quantized! { MXFP4, bytes to 24 less 12,
    weights(blocks, _, word) { blocks.nibbles(0, word).look_up(const { &raised(codebooks::MXFP4, 12) }) }
    scales(blocks, _) {
        // The smallest scales are denormal, so they are made as a product of two that are not.
        let (exponent, bias) = (blocks.odd_byte(), L::splat(127 - 64));
        let half = exponent >> 1;
        Scales::of(((half + bias) << 23).as_floats() * ((exponent - half + bias) << 23).as_floats())
    }
}

quantized! { IQ4NL, bytes to 255 less 128,
    weights(blocks, _, word) { blocks.nibbles(0, word).look_up(&IQ4_BYTES) }
    scales(blocks, _) { Scales::of(blocks.odd_f16()) }
}

quantized! { IQ4XS, bytes to 255 less 128,
    weights(blocks, group, word) { blocks.nibbles(2 + 4 * group, word).look_up(&IQ4_BYTES) }
    scales(blocks, group) {
        let scale = (blocks.field(4, 4 * group, 4) | blocks.field(2, 2 * group, 2) << 4) - L::splat(32);
        Scales::of(blocks.word(0).low_f16() * scale.to_floats())
    }
}

quantized! { IQ3XXS, bytes to 124 less 62,
    weights(blocks, group, word) {
        let magnitudes = blocks.field(8 * group, 8 * word, 8).gather(codebooks::IQ3_XXS);
        with_signs(magnitudes, even_signs(blocks.word(16 + group).bits(word / 2 * 7, 7), word), Self::CODING)
    }
    scales(blocks, group) { odd_scale(blocks, 0.25, blocks.word(16 + group) >> 28) }
}

quantized! { IQ3S, bytes to 30 less 15,
    weights(blocks, group, word) {
        let entry = blocks.field(8 * group, 8 * word, 8) | blocks.field(64 + group, word, 1) << 8;
        with_signs(entry.gather(codebooks::IQ3_S), blocks.word(18 + group).bits(4 * word, 4), Self::CODING)
    }
    scales(blocks, group) { odd_scale(blocks, 1.0, blocks.field(104, 4 * group, 4)) }
}

quantized! { IQ2XXS, bytes to 86 less 43,
    weights(blocks, group, word) {
        let magnitudes = half_entry(codebooks::IQ2_XXS, blocks.word(2 * group).bits(word / 2 * 8, 8), word);
        with_signs(magnitudes, even_signs(blocks.word(2 * group + 1).bits(word / 2 * 7, 7), word), Self::CODING)
    }
    scales(blocks, group) { odd_scale(blocks, 0.125, blocks.word(2 * group + 1) >> 28) }
}

quantized! { IQ2XS, bytes to 86 less 43,
    weights(blocks, group, word) {
        let both = blocks.field(8 * group, word / 2 * 16, 16);
        with_signs(half_entry(codebooks::IQ2_XS, both.bits(0, 9), word), even_signs(both >> 9, word), Self::CODING)
    }
    scales(blocks, group) { odd_half_scales(blocks.odd_f16(), blocks.field(64 + group, 0, 8), 4) }
}

quantized! { IQ2S, bytes to 86 less 43,
    weights(blocks, group, word) {
        let entry = blocks.word(group).bits(word / 2 * 8, 8) | blocks.field(64 + group, word / 2 * 2, 2) << 8;
        let signs = blocks.word(8 + group).bits(4 * word, 4);
        with_signs(half_entry(codebooks::IQ2_S, entry, word), signs, Self::CODING)
    }
    scales(blocks, group) { odd_half_scales(blocks.odd_f16(), blocks.field(72 + group, 0, 8), 4) }
}

quantized! { IQ1S, bytes to 18 less 9,
    weights(blocks, group, word) {
        let rest = blocks.field(32 + 2 * group, 0, 16);
        ternary(blocks.word(group).bits(word / 2 * 8, 8) | rest.bits(word / 2 * 3, 3) << 8, word, rest >> 15)
    }
    scales(blocks, group) { odd_scale(blocks, 0.125, blocks.field(32 + 2 * group, 12, 3)) }
}

quantized! { IQ1M, bytes to 18 less 9,
    weights(blocks, group, word) {
        let upper = blocks.field(32 + 2 * group, word / 2 * 4, 4);
        ternary(blocks.word(group).bits(word / 2 * 8, 8) | upper.bits(0, 3) << 8, word, upper >> 3)
    }
    scales(blocks, group) {
        let mut d = L::splat(0);
        for part in 0..4 {
            d = d | blocks.field(49 + 2 * part, 4, 4) << (4 * part);
        }
        odd_half_scales(d.low_f16(), blocks.field(48 + group / 2 * 2, group % 2 * 6, 6), 3)
    }
}
