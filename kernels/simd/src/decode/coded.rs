//! Types whose weights come from a codebook.

use terrace_format::{TensorType, codebooks};

use super::{Blocks, Quantized, Scales, e4m3_over_256, spread, spread_fields};
use crate::grid::Grid;
use crate::lanes::{Coding, Floats, Lanes, NO_BYTE};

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

/// Adds an eighth sign bit to each byte of seven, so that the byte's parity is even.
#[inline(always)]
fn made_even<L: Lanes>(sevens: L) -> L {
    const PARITIES: [u8; 16] = [0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0];
    sevens | (sevens ^ sevens >> 4).byte_bits(0, 4).look_up(&PARITIES)
}

/// A group's signs, from four fields of seven bits.
#[inline(always)]
fn packed_signs<L: Lanes>(fields: L) -> L {
    let halves = fields.bits(0, 14) | fields.bits(14, 14) << 16;
    made_even(halves + (halves & L::splat(0x3f80_3f80)))
}

#[inline(always)]
fn odd<L: Lanes>(scale: L) -> L {
    scale + scale + L::splat(1)
}

#[inline(always)]
fn odd_scale<L: Lanes>(blocks: Blocks<L>, unit: f32, scale: L) -> Scales<L> {
    Scales::of(blocks.odd_f16() * L::Floats::splat(unit) * odd(scale).to_floats())
}

/// The scales of a group's two halves, from the two lowest fields of `bits` bits in `both`.
#[inline(always)]
fn odd_half_scales<L: Lanes>(d: L::Floats, both: L, bits: usize) -> Scales<L> {
    let halves = [odd(both.bits(0, bits)), odd(both.bits(bits, bits))];
    Scales { halves: Some(halves), ..Scales::of(d * L::Floats::splat(0.125)) }
}

/// Four IQ1 weights from their grid values, in eighths, plus 9 to keep them unsigned.
#[inline(always)]
fn ternary<L: Lanes>(found: L, shift_sign_bit: L) -> L {
    (found << 3) + ((shift_sign_bit - L::splat(1)) & L::splat(0x0202_0202))
}

quantized! { MXFP4, bytes to 24 less 12,
    weights(blocks, _, word) { blocks.nibbles(0, word).look_up(const { &raised(codebooks::MXFP4, 12) }) }
    scales(blocks, _) {
        // The smallest scales are denormal, so each scale is built as the product of two normal floats.
        let (exponent, bias) = (blocks.odd_byte(), L::splat(127 - 64));
        let half = exponent >> 1;
        Scales::of(((half + bias) << 23).as_floats() * ((exponent - half + bias) << 23).as_floats())
    }
}

/// One of an NVFP4 block's four scales, in units of 2^-9.
#[inline(always)]
fn nvfp4_scale<L: Lanes>(blocks: Blocks<L>, index: usize) -> L::Floats {
    let byte = blocks.word(0).byte(index);
    let unless_nan = (L::splat(0) - (byte ^ L::splat(127))) >> 25;
    e4m3_over_256(byte & unless_nan) * L::Floats::splat(256.0 * 512.0)
}

quantized! { NVFP4, bytes to 24 less 12,
    weights(blocks, group, word) {
        let nibbles = blocks.word(1 + 4 * group + word / 4 * 2 + word % 2).byte_bits(word / 2 % 2 * 4, 4);
        nibbles.look_up(const { &raised(codebooks::MXFP4, 12) })
    }
    scales(blocks, group) {
        let large_halves = Some([nvfp4_scale(blocks, 2 * group), nvfp4_scale(blocks, 2 * group + 1)]);
        Scales { large_halves, ..Scales::of(L::Floats::splat(1.0 / 1024.0)) }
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
    indices(blocks, group, quad) into codebooks::IQ3_XXS, 4 weights each { [blocks.word(2 * group + quad), L::splat(0)] }
    weights(_, _, _, found) { found }
    signs(blocks, group) { packed_signs(blocks.word(16 + group)) }
    scales(blocks, group) { odd_scale(blocks, 0.25, blocks.word(16 + group) >> 28) }
}

quantized! { IQ3S, bytes to 30 less 15,
    indices(blocks, group, quad) into codebooks::IQ3_S, 4 weights each {
        [blocks.word(2 * group + quad), spread(blocks.field(64 + group, 4 * quad, 4))]
    }
    weights(_, _, _, found) { found }
    signs(blocks, group) { blocks.word(18 + group) }
    scales(blocks, group) { odd_scale(blocks, 1.0, blocks.field(104, 4 * group, 4)) }
}

quantized! { IQ2XXS, bytes to 86 less 43,
    indices(blocks, group) into codebooks::IQ2_XXS, 8 weights each { [blocks.word(2 * group), L::splat(0)] }
    weights(_, _, _, found) { found }
    signs(blocks, group) { packed_signs(blocks.word(2 * group + 1)) }
    scales(blocks, group) { odd_scale(blocks, 0.125, blocks.word(2 * group + 1) >> 28) }
}

/// The low bytes of an IQ2_XS group's four 16-bit fields, or from `first` = 1 their high bytes.
#[inline(always)]
fn every_other_byte<L: Lanes>(blocks: Blocks<L>, group: usize, first: u8) -> L {
    blocks.word(2 * group).shuffle([first, first + 2, NO_BYTE, NO_BYTE])
        | blocks.word(2 * group + 1).shuffle([NO_BYTE, NO_BYTE, first, first + 2])
}

quantized! { IQ2XS, bytes to 86 less 43,
    indices(blocks, group) into codebooks::IQ2_XS, 8 weights each {
        [every_other_byte(blocks, group, 0), every_other_byte(blocks, group, 1)]
    }
    weights(_, _, _, found) { found }
    signs(blocks, group) { made_even(every_other_byte(blocks, group, 1).byte_bits(1, 7)) }
    scales(blocks, group) { odd_half_scales(blocks.odd_f16(), blocks.field(64 + group, 0, 8), 4) }
}

quantized! { IQ2S, bytes to 86 less 43,
    indices(blocks, group) into codebooks::IQ2_S, 8 weights each {
        [blocks.word(group), spread_fields(blocks.field(64 + group, 0, 8), 2)]
    }
    weights(_, _, _, found) { found }
    signs(blocks, group) { blocks.word(8 + group) }
    scales(blocks, group) { odd_half_scales(blocks.odd_f16(), blocks.field(72 + group, 0, 8), 4) }
}

quantized! { IQ1S, bytes to 18 less 9,
    indices(blocks, group) into codebooks::IQ1_S, 8 weights each {
        [blocks.word(group), spread_fields(blocks.field(32 + 2 * group, 0, 12), 3)]
    }
    weights(blocks, group, _, found) { ternary(found, blocks.field(32 + 2 * group, 15, 1)) }
    scales(blocks, group) { odd_scale(blocks, 0.125, blocks.field(32 + 2 * group, 12, 3)) }
}

quantized! { IQ1M, bytes to 18 less 9,
    indices(blocks, group) into codebooks::IQ1_S, 8 weights each {
        [blocks.word(group), spread_fields(blocks.field(32 + 2 * group, 0, 16), 4)]
    }
    weights(blocks, group, word, found) {
        ternary(found, blocks.field(32 + 2 * group, 0, 16).bits(word / 2 * 4 + 3, 1))
    }
    scales(blocks, group) {
        let mut d = L::splat(0);
        for part in 0..4 {
            d = d | blocks.field(49 + 2 * part, 4, 4) << (4 * part);
        }
        odd_half_scales(d.low_f16(), blocks.field(48 + group / 2 * 2, group % 2 * 6, 6), 3)
    }
}
